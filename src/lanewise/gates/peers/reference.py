"""ggml's own plain C arithmetic, as a second oracle."""

import numpy as np
from numpy.typing import NDArray

from lanewise.files.tensor_types import TENSOR_TYPES, TYPE_IDS
from lanewise.gates.peers.library import Library
from lanewise.gates.weights import Weights

_CONVERTERS = {"F16": "ggml_fp16_to_fp32_row", "BF16": "ggml_bf16_to_fp32_row"}


def _spelling(format: str) -> str:
    return format.lower().replace("_k", "_K")


def activation_format(format: str) -> str:
    return "Q8_K" if TENSOR_TYPES[TYPE_IDS[format]].block == 256 else "Q8_1" if format in ("Q4_1", "Q5_1") else "Q8_0"


def dequantize(ggml: Library, weights: Weights, out: NDArray[np.float32] | None = None) -> NDArray[np.float32]:
    raw = np.ascontiguousarray(weights.raw)
    if weights.format == "F32":
        return raw.view(np.float32)
    out = np.empty((weights.rows, weights.cols), np.float32) if out is None else out
    function = _CONVERTERS.get(weights.format, f"dequantize_row_{_spelling(weights.format)}")
    ggml.call(function, raw.ctypes.data, out.ctypes.data, out.size)
    return out


def linear(ggml: Library, x: NDArray[np.float32], weights: Weights) -> NDArray[np.float32]:
    """`x @ w.T` for a block format, a row and a token at a time."""
    ggml.call("ggml_cpu_init")
    activations, raw, x = activation_format(weights.format), np.ascontiguousarray(weights.raw), np.ascontiguousarray(x)
    type = TENSOR_TYPES[TYPE_IDS[activations]]
    rounded = np.zeros((len(x), weights.cols // type.block * type.block_bytes), np.uint8)
    ggml.call(f"quantize_row_{_spelling(activations)}_ref", x.ctypes.data, rounded.ctypes.data, x.size)

    name = f"ggml_vec_dot_{_spelling(weights.format)}_{_spelling(activations)}"
    name += "_generic" if ggml.has(f"{name}_generic") else ""  # with no SIMD form, the plain one has the bare name
    out = np.empty((len(x), weights.rows), np.float32)
    for token, row in np.ndindex(out.shape):
        result = out[token, row:].ctypes.data
        ggml.call(name, weights.cols, result, 0, raw[row].ctypes.data, 0, rounded[token].ctypes.data, 0, 1)
    return out
