"""Weights to check and time the kernels on."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lanewise.formats import Bits, FloatFormat, FloatKind, find_format
from lanewise.formats.format import FLOAT_BITS

SAMPLE = Path(__file__).parent / "sample" / "smollm2-layer-11.gguf"


class Weights(NamedTuple):
    """A matrix as a file has it."""

    raw: NDArray[np.uint8]
    format: str

    @property
    def rows(self) -> int:
        return len(self.raw)

    @property
    def cols(self) -> int:
        format = find_format(self.format)
        return int(self.raw.shape[1]) // format.block_bytes * format.block


def set_bits(blocks: NDArray[np.uint8], bits: Bits, numbers: NDArray[np.integer] | int) -> None:
    """Writes numbers, `[..., *bits.shape[:-1]]`, at their bit positions in blocks `[..., block_bytes]`."""
    values = np.broadcast_to(numbers, blocks.shape[:-1] + bits.shape[:-1])
    for index in np.ndindex(bits.shape):
        byte, shift = divmod(int(bits[index]), 8)
        bit = (values[(..., *index[:-1])] >> index[-1] & 1).astype(np.uint8)
        blocks[..., byte] = blocks[..., byte] & (0xFF ^ 1 << shift) | bit << shift


def random_floats(
    kind: FloatKind, shape: tuple[int, ...], spread: float, rng: np.random.Generator
) -> NDArray[np.uint32]:
    """The bits of finite floats. Those of 16 bits or more are normally distributed, with this `spread`."""
    numbers = rng.normal(0, spread, shape).astype(np.float32)
    match kind:
        case "F32" | "BF16":
            return numbers.view(np.uint32) >> np.uint32(32 - FLOAT_BITS[kind])
        case "F16":
            return numbers.astype(np.float16).view(np.uint16).astype(np.uint32)
        case "E8M0":
            return rng.integers(116, 124, shape, np.uint32)
        case _:
            return np.asarray(rng.integers(0, 48, shape) | 0x80 * ((numbers < 0) & (kind == "F8_E4M3")), np.uint32)


def random_weights(format: str, rows: int, cols: int, rng: np.random.Generator) -> Weights:
    """Every code, index and sign is random. The float scales are finite, of both signs, and some are subnormal."""
    found = find_format(format)
    if cols < 1 or cols % found.block:
        raise ValueError(f"{cols} columns are not a whole number of {format} blocks of {found.block}")
    if isinstance(found, FloatFormat):
        floats = random_floats(found.name, (rows, cols), 0.05, rng).astype(f"<u{found.block_bytes}")
        return Weights(floats.view(np.uint8), format)
    blocks = rng.integers(0, 256, (rows, cols // found.block, found.block_bytes), np.uint8)
    for part in found.floats:
        set_bits(blocks, part.bits, random_floats(part.kind, (*blocks.shape[:2], len(part.bits)), 1e-3, rng))
    return Weights(blocks.reshape(rows, blocks.shape[1] * found.block_bytes), format)
