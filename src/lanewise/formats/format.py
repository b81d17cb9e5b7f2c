"""How a block format is declared: where each of its numbers lies among a block's bits.

Every format decodes to one form, `weight = d * d_factor * scale * value - dmin * min`. A declaration slices and
reshapes arrays of *bit positions*, whose last axis runs from a number's lowest bit to its highest. Packing, unpacking
and decoding are all derived from it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Bits = NDArray[np.intp]
BLOCK = 256  # weights in a block


def fields(*sizes: int) -> list[Bits]:
    """The bit positions, [bytes, 8], of consecutive fields with these sizes in bytes."""
    return np.split(np.arange(8 * sum(sizes)).reshape(-1, 8), np.cumsum(sizes)[:-1])


def join(*parts: Bits) -> Bits:
    """Numbers whose bits lie in several places, the lowest part first."""
    return np.concatenate(parts, axis=-1)


@dataclass(frozen=True, eq=False)
class Integers:
    """One integer for each sub-block: `step * code + offset`."""

    bits: Bits
    step: int = 1
    offset: int = 0


@dataclass(frozen=True, eq=False)
class Codes:
    """A 4-bit code for each weight, which is its value."""

    bits: Bits

    @property
    def values(self) -> Mapping[int, int]:
        return {code: code for code in range(16)}

    @property
    def parts(self) -> list[Bits]:
        return [self.bits]


@dataclass(frozen=True, eq=False)
class Codebook:
    """An index into a grid for each 4 or 8 weights. The grid gives each weight a level, which stands for a magnitude.

    `signs` has a row for each 8 weights. Where it has only 7 bits, the eighth makes the number of minus signs even.
    """

    grid_name: str
    magnitudes: tuple[int, ...]
    indices: Bits
    signs: Bits

    @property
    def entry_size(self) -> int:
        return BLOCK // len(self.indices)

    @cached_property
    def levels(self) -> NDArray[np.uint8]:
        """[entries, entry_size]. Needed only to compile."""
        import gguf

        grid = getattr(gguf.quants, self.grid_name)
        grid.init_grid()
        levels: NDArray[np.uint8] = np.searchsorted(self.magnitudes, grid.grid[0, 0]).astype(np.uint8)
        assert levels.shape == (1 << self.indices.shape[1], self.entry_size), "the grid does not fit the indices"
        assert np.array_equal(np.take(self.magnitudes, levels), grid.grid[0, 0]), "the grid has other magnitudes"
        assert len(np.unique(levels, axis=0)) == len(levels), "equal entries could not be told apart when unpacking"
        return levels

    @property
    def values(self) -> Mapping[int, int]:
        """A signed level's code mirrors about 7.5, so that inverting its four bits negates it."""
        return {
            (8 + level) ^ flip: -size if flip else size
            for level, size in enumerate(self.magnitudes)
            for flip in (0, 15)
        }

    @property
    def parts(self) -> list[Bits]:
        return [self.indices, self.signs]


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    d: Bits = field(repr=False)
    scales: Integers = field(repr=False)
    weights: Codes | Codebook = field(repr=False)
    d_factor: float = field(default=1.0, repr=False)
    dmin: Bits | None = field(default=None, repr=False)
    mins: Integers | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        parts = [*self.halves, *(integers.bits for integers in self.integers), *self.weights.parts]
        used = np.sort(np.concatenate([part.ravel() for part in parts]))
        assert np.array_equal(used, np.arange(8 * self.block_bytes)), f"{self.name} must use each bit exactly once"

    @property
    def halves(self) -> list[Bits]:
        """The float16 fields."""
        return [self.d] if self.dmin is None else [self.d, self.dmin]

    @property
    def integers(self) -> list[Integers]:
        return [self.scales] if self.mins is None else [self.scales, self.mins]

    @cached_property
    def block_bytes(self) -> int:
        parts = [*self.halves, *(integers.bits for integers in self.integers), *self.weights.parts]
        return sum(part.size for part in parts) // 8

    @property
    def sub_block(self) -> int:
        """Weights that share a scale."""
        return BLOCK // len(self.scales.bits)
