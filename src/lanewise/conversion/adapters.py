"""Merges a LoRA adapter into a file's matrices."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from lanewise.conversion.converted import Converted
from lanewise.conversion.tensors import AS_SAVED, cut_delta_inputs
from lanewise.engine.layers.latent import LatentSizes
from lanewise.engine.loading.adapters import check_fit, in_its_order, in_its_terms
from lanewise.engine.loading.checkpoint import Checkpoint, split_gate_from_up
from lanewise.engine.loading.filling import PLAIN_FLOATS, as_floats
from lanewise.engine.loading.settings import Settings
from lanewise.engine.models.architecture import Architecture, Tensors
from lanewise.engine.rounding import rounding_to_nearest
from lanewise.files.adapters import LowRank, adapter_files, read_adapter
from lanewise.files.errors import ModelFileError
from lanewise.files.mapping import read
from lanewise.files.stored import Derived, Stored
from lanewise.ops.matrix import Matrix

_ROWS_AT_ONCE = 1024
_EMBEDDINGS, _OUTPUT = "token_embd.weight", "output.weight"


def merge_adapter(converted: Converted, original: Checkpoint, source: str | os.PathLike[str]) -> Tensors:
    """The file's tensors. `original` is what they were converted from."""
    files, name = adapter_files(source), converted.metadata["general.architecture"].value
    tensors = dict(converted.tensors)
    architecture = replace(original.architecture, name=name, rearrange=partial(_cut, original.architecture, tensors))
    file = original._replace(architecture=architecture, tensors=tensors, is_gguf=True)
    try:
        adapter = read_adapter(files)
        terms = in_its_terms(file, adapter, is_merged=True)
        terms = dict(pair for each in terms.items() for pair in _by_matrix(file, *each))
        _separate(tensors, {f"{name}.weight" for name in terms}, file.settings.get("attention.causal", True))
        for name, term in terms.items():
            check_fit(file, name, term)
            term = term if adapter.architecture else in_its_order(file, name, term)
            tensors[f"{name}.weight"] = _merged(tensors[f"{name}.weight"], term, tensors.get(f"{name}.scale"))
    except ModelFileError as error:
        raise ModelFileError(f"cannot merge the adapter {source}: {error}") from None
    return tensors


def _cut(architecture: Architecture, in_file: Tensors, b_of: Tensors, settings: Settings) -> None:
    """Each B, as the file has the matrix that it is for."""
    if architecture.name == "qwen3next" and not any(name.endswith(".ssm_in.weight") for name in in_file):
        cut_delta_inputs(b_of, settings)
    elif architecture.name not in (*AS_SAVED, "deepseek2"):
        architecture.rearrange(b_of, settings)


def _by_matrix(file: Checkpoint, name: str, term: LowRank) -> Iterator[tuple[str, LowRank]]:
    """The term as it is, or the two that it falls into."""
    if name.endswith(".attn_kv_b") and f"{name}.weight".replace("kv_b", "k_b") in file.tensors:
        yield from _for_latents(LatentSizes.of(Settings(file.settings)), name, term)
    else:
        for own, b in split_gate_from_up(f"{name}.weight", term.b):
            yield own.removesuffix(".weight"), term._replace(b=b)


def _for_latents(sizes: LatentSizes, name: str, term: LowRank) -> Iterator[tuple[str, LowRank]]:
    """Each head's for its keys, which are transposed, and for its values."""
    rank = term.b.shape[-1]
    rows = sizes.plain + sizes.value
    raw = term.b.require_shape(sizes.heads * rows, rank).parts[0].reshape(sizes.heads, rows, -1)
    b = Stored.of(term.b.name, term.b.format, (sizes.heads, rows, rank), raw)
    a = term.a._replace(shape=(sizes.heads, *term.a.shape), parts=[term.a.parts[0]] * sizes.heads)
    yield name.replace("kv_b", "k_b"), term._replace(a=b.rows(0, sizes.plain).transposed(), b=a.transposed())
    yield name.replace("kv_b", "v_b"), term._replace(a=a, b=b.rows(sizes.plain, rows))


def _separate(tensors: Tensors, adapted: set[str], has_logits: bool) -> None:
    """Parts what is one tensor in the file, where the adapter treats it as two."""
    if has_logits and adapted & {_EMBEDDINGS, _OUTPUT}:
        tensors.setdefault(_OUTPUT, tensors[_EMBEDDINGS])
    for name in [name for name in tensors if name.endswith(".ffn_gate_up_exps.weight")]:
        halves = dict(split_gate_from_up(name, tensors[name]))  # loading would make a fused one whole, to cut it
        if adapted & halves.keys():
            del tensors[name]
            tensors |= halves


def _merged(matrix: Stored, term: LowRank, scales: Stored | None) -> Stored:
    """`scales` multiply the matrix when it runs, and not the adapter's term."""
    if term.a.shape[:-1] != (*matrix.shape[:-2], term.b.shape[-1]):
        raise ModelFileError(f"its tensors {term.a.name!r} and {term.b.name!r} do not fit each other")

    @rounding_to_nearest()
    def make(index: int) -> NDArray[np.float32]:
        weights, a, b = (_floats(each, index) for each in (matrix, term.a, term.b))
        scale = term.scale / (float(_floats(scales, 0)[0, index]) if scales else 1)
        scaled = a.astype(np.float64) * scale  # in float32, the sums' last bits would depend on the CPU
        for start in range(0, len(weights), _ROWS_AT_ONCE):
            weights[start : start + _ROWS_AT_ONCE] += b[start : start + _ROWS_AT_ONCE] @ scaled
        return weights

    return Stored(matrix.name, "F32", matrix.shape, Derived(len(matrix.parts), make, matrix.origin))


def _floats(tensor: Stored, index: int) -> NDArray[np.float32]:
    if tensor.format in PLAIN_FLOATS:
        return as_floats(tensor.parts[index], tensor.format)
    return Matrix(read(tensor.parts[index]), tensor.format).dequantize()
