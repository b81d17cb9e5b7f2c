"""The right answers, in float64 or in big integers. It shares no code with the kernels or the formats' declarations."""

import gguf
import numpy as np
from numpy.typing import NDArray

from lanewise.files.tensor_types import TENSOR_TYPES, TYPE_IDS
from lanewise.gates.weights import Weights

Floats = NDArray[np.float64]


def dequantize(weights: Weights) -> NDArray[np.float32]:
    """The gguf package's, but for the three formats that it lacks."""
    raw, format = np.ascontiguousarray(weights.raw), weights.format
    if format in ("Q1_0", "Q2_0"):
        blocks, bits = raw.reshape(-1, 18), int(format[1])
        codes = blocks[:, 2:, None] >> np.arange(0, 8, bits) & (1 << bits) - 1
        values = 2 * codes - 1 if bits == 1 else codes - 1
        scaled = values.reshape(len(blocks), -1) * blocks[:, :2].copy().view("<f2").astype(np.float64)
    elif format == "F8_E4M3":
        exponent, fraction = (raw >> 3 & 15).astype(int), (raw & 7) / 8
        size = np.where(exponent == 0, fraction * 2.0**-6, (1 + fraction) * 2.0 ** (exponent - 7))
        scaled = np.where(raw & 127 == 127, np.nan, np.where(raw > 127, -size, size))
    else:
        scaled = gguf.dequantize(raw, gguf.GGMLQuantizationType[format])
    return np.asarray(scaled, np.float32).reshape(len(raw), -1)


def round_to_int8(x: NDArray[np.float32], format: str) -> Floats:
    """What the rounded activations stand for."""
    blocks = x.reshape(len(x), -1, 256 if TENSOR_TYPES[TYPE_IDS[format]].block == 256 else 32)
    with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
        inverse = np.float32(127) / np.abs(blocks).max(axis=-1, keepdims=True)
        rounded = np.rint(blocks * inverse) * (np.float32(1) / inverse).astype(np.float64)
    return np.where(np.isinf(inverse), 0, rounded).reshape(x.shape)


def _fixed_product(x: NDArray[np.float32], weights: Weights) -> Floats:
    """Each of a Q4_K weight's two terms is exact in float32, though their difference is not."""
    terms = []
    for other_scale in (slice(2, 4), slice(0, 2)):
        blocks = weights.raw.reshape(weights.rows, -1, 144).copy()
        blocks[..., other_scale] = 0
        terms.append(dequantize(Weights(blocks.reshape(weights.rows, -1), "Q4_K")).astype(np.float64) * 2**24)
    exact = np.vectorize(int, otypes=[object])
    sums = exact(np.rint(x.astype(np.float64) * 1024)) @ (exact(terms[0]) + exact(terms[1])).T
    return np.asarray(sums >> 24, np.int64).astype(np.float32).astype(np.float64) / 1024


def linear(x: NDArray[np.float32], weights: Weights, precision: str) -> Floats:
    """For `fixed` the exact result, and otherwise float64 on the activations as that precision rounds them."""
    if precision == "fixed":
        return _fixed_product(x, weights)
    rounded = round_to_int8(x, weights.format) if precision == "int8" else x.astype(np.float64)
    return np.asarray(rounded @ dequantize(weights).astype(np.float64).T)


def gated(gate: Floats, up: Floats) -> Floats:
    with np.errstate(over="ignore"):
        return np.asarray(gate / (1 + np.exp(-gate)) * up)


def relative_error(found: NDArray[np.floating], expected: NDArray[np.floating]) -> float:
    """Relative L2. NaN, which passes no comparison, if anything found is not finite."""
    difference, size = (np.linalg.norm(np.asarray(a, np.float64)) for a in (found - expected.astype(float), expected))
    return float(difference / max(float(size), 1e-300)) if np.isfinite(difference) else float("nan")
