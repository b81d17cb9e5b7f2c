"""Weights to check and time the kernels on."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lanewise.formats import BLOCK, Bits, find_format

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
        return int(self.raw.shape[1]) // find_format(self.format).block_bytes * BLOCK


def set_bits(blocks: NDArray[np.uint8], bits: Bits, numbers: NDArray[np.integer] | int) -> None:
    """Writes numbers, `[..., *bits.shape[:-1]]`, at their bit positions in blocks `[..., block_bytes]`."""
    values = np.broadcast_to(numbers, blocks.shape[:-1] + bits.shape[:-1])
    for index in np.ndindex(bits.shape):
        byte, shift = divmod(int(bits[index]), 8)
        bit = (values[(..., *index[:-1])] >> index[-1] & 1).astype(np.uint8)
        blocks[..., byte] = blocks[..., byte] & (0xFF ^ 1 << shift) | bit << shift


def random_weights(format: str, rows: int, cols: int, rng: np.random.Generator) -> Weights:
    """Every code, index and sign is random. The float scales are finite, of both signs, and some are subnormal."""
    found = find_format(format)
    if cols < 1 or cols % BLOCK:
        raise ValueError(f"{cols} columns are not a whole number of {format} blocks of {BLOCK}")
    blocks = rng.integers(0, 256, (rows, cols // BLOCK, found.block_bytes), np.uint8)
    for half in found.halves:
        scales = rng.normal(0, 1e-3, blocks.shape[:2]).astype(np.float16)
        set_bits(blocks, half.ravel(), scales.view(np.uint16))
    return Weights(blocks.reshape(rows, blocks.shape[1] * found.block_bytes), format)
