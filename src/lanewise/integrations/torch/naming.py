"""Where a file's tensors go in a transformers model, and how llama.cpp's changes to them are undone.

Both come from transformers, which has conversion mappings for the architectures of its packed path, and a name table
and tensor processors for the older ones.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import modeling_gguf_pytorch_utils as older
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.integrations.gguf.utils import get_gguf_conversion_mapping, is_gguf_arch_supported

from lanewise.integrations.torch.config import LIKE_LLAMA


class Older:
    def __init__(self, architecture: str, model: Any) -> None:
        config = model.config
        kind = "llama" if architecture in LIKE_LLAMA else architecture
        # GPT-2's processor only transposes, for layers that are packed as the file has them.
        processor: Any = older.TENSOR_PROCESSORS.get("" if kind == "gpt2" else kind, older.TensorProcessor)
        self._processor = processor(config.to_dict() | {"hidden_size": config.hidden_size})
        table = "t5" if architecture == "t5encoder" else architecture
        self._names: dict[str, str] = older.get_gguf_hf_weights_map(model, self._processor, table)
        for name, _ in model.named_parameters():  # the table knows routers only by their older names
            if name.endswith(".router.weight"):
                self._names[f"blk.{name.split('.')[2]}.ffn_gate_inp.weight"] = name

    def target(self, name: str) -> str | None:
        return self._names.get(name) or self._names.get(name.removesuffix(".weight"))

    def floats(self, name: str, values: NDArray[np.float32]) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(self._processor.process(values, name).weights))

    def order(self, name: str, shape: tuple[int, ...]) -> tuple[NDArray[Any] | None, Tensor | None]:
        """Of a matrix's rows, and of its inputs. Processors move only rows, which a matrix of row numbers shows."""
        numbers = np.broadcast_to(np.arange(shape[0], dtype=np.int32)[:, None], shape)
        moved = self._processor.process(numbers, name).weights
        return None if moved is numbers else moved.reshape(shape)[:, 0].copy(), None


class Newer:
    def __init__(self, architecture: str, model: Any) -> None:
        mapping = get_gguf_conversion_mapping(architecture, model.config)
        self._renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
        self._converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]

    def _find(self, name: str) -> tuple[str, list[Any]]:
        target, pattern = rename_source_key(name, self._renamings, self._converters)
        return target, next((each.operations for each in self._converters if pattern in each.source_patterns), [])

    def _convert(self, name: str, tensor: Tensor) -> Tensor:
        for operation in self._find(name)[1]:
            (tensor,) = operation.convert({name: tensor}, source_patterns=[name], target_patterns=[name]).values()
        return tensor

    def target(self, name: str) -> str | None:
        return self._find(name)[0]

    def floats(self, name: str, values: NDArray[np.float32]) -> Tensor:
        return self._convert(name, torch.from_numpy(values))

    def order(self, name: str, shape: tuple[int, ...]) -> tuple[NDArray[Any] | None, Tensor | None]:
        """Columns share blocks, so where they are to be moved, the inputs are moved instead."""
        if not (operations := self._find(name)[1]):
            return None, None
        if (columns := getattr(operations[0], "input_permutation", None)) is not None:
            return None, columns
        return self._convert(name, torch.arange(shape[0])[:, None])[:, 0].numpy(), None


def find_naming(architecture: str, model: Any) -> Older | Newer:
    return (Newer if is_gguf_arch_supported(architecture) else Older)(architecture, model)
