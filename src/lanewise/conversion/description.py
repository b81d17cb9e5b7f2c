"""The `general` keys, which say what a model is."""

from collections import Counter
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any

import gguf

from lanewise.files.stored import Stored

_FILE_TYPES = {
    "F32": gguf.LlamaFileType.ALL_F32,
    "F16": gguf.LlamaFileType.MOSTLY_F16,
    "BF16": gguf.LlamaFileType.MOSTLY_BF16,
    "MXFP4": 38,  # which the package has no name for
}


def description(architecture: str, folder: Path, tensors: Mapping[str, Stored]) -> dict[str, Any]:
    weights = Counter[str]()
    for tensor in tensors.values():
        weights[tensor.format] += prod(tensor.shape)
    return {
        "general.architecture": architecture,
        "general.type": "model",
        "general.name": _name(folder.resolve()),
        "general.size_label": _size_label(tensors, weights.total()),
        "general.file_type": int(_FILE_TYPES[max(weights, key=weights.__getitem__)]),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }


def _name(folder: Path) -> str:
    """The hub's cache has a model in models--OWNER--NAME/snapshots/COMMIT."""
    return folder.parent.parent.name.split("--")[-1] if folder.parent.name == "snapshots" else folder.name


def _size_label(tensors: Mapping[str, Stored], total: int) -> str:
    stacks = [tensor.shape for name, tensor in tensors.items() if name.endswith("_exps.weight")]
    shared = total - sum(map(prod, stacks))
    in_an_expert = sum(prod(shape[1:]) for shape in stacks)
    return gguf.size_label(total, shared, in_an_expert, stacks[0][0] if stacks else 0)
