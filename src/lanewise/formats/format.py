"""How a format is declared: where each of its numbers lies among a block's bits.

Every block format decodes to one form, `weight = d * scale * value - dmin * min`. A declaration slices and reshapes
arrays of *bit positions*, whose last axis runs from a number's lowest bit to its highest. Packing, unpacking and
decoding are all derived from it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Bits = NDArray[np.intp]
FloatKind = Literal["F32", "F16", "BF16", "F8_E4M3", "UE4M3", "E8M0"]
FLOAT_BITS: dict[FloatKind, int] = {"F32": 32, "F16": 16, "BF16": 16, "F8_E4M3": 8, "UE4M3": 8, "E8M0": 8}


def fields(*sizes: int) -> list[Bits]:
    """The bit positions, [bytes, 8], of consecutive fields with these sizes in bytes."""
    return np.split(np.arange(8 * sum(sizes)).reshape(-1, 8), np.cumsum(sizes)[:-1])


def join(*parts: Bits) -> Bits:
    """Numbers whose bits lie in several places, the lowest part first."""
    return np.concatenate(parts, axis=-1)


def planes(field: Bits, run: int, width: int) -> Bits:
    """Numbers of `width` bits. Each `run` of bytes has as many in its lowest bits, the next above them, and so on."""
    return field.reshape(-1, run, 8 // width, width).swapaxes(1, 2).reshape(-1, width)


@dataclass(frozen=True, eq=False)
class Floats:
    """One float for the block, or for each equal part of it, times `factor`, which is plus or minus a power of two."""

    field: Bits
    factor: float = 1.0
    kind: FloatKind = "F16"

    @property
    def bits(self) -> Bits:
        return self.field.reshape(-1, FLOAT_BITS[self.kind])


@dataclass(frozen=True, eq=False)
class Integers:
    """One integer for each sub-block: `step * code + offset`, where a `signed` code is in two's complement."""

    bits: Bits
    step: int = 1
    offset: int = 0
    signed: bool = False


@dataclass(frozen=True, eq=False)
class Codes:
    """A code for each weight, whose value is `table[code]`."""

    bits: Bits
    table: Sequence[int]

    @property
    def count(self) -> int:
        return len(self.bits)

    @property
    def values(self) -> Mapping[int, int]:
        assert len(self.table) == 1 << self.bits.shape[1], "every code needs a value"
        return dict(enumerate(self.table))

    @property
    def parts(self) -> list[Bits]:
        return [self.bits]


@dataclass(frozen=True, eq=False)
class Trits:
    """Bytes that are fractions of 256 in base 3: each digit is a weight, -1, 0 or 1.

    A run of bytes has a first digit for as many weights as it has bytes, then a second, and so on.
    """

    runs: Sequence[tuple[Bits, int]]  # each run's bytes, and how many digits they have

    @property
    def count(self) -> int:
        return sum(len(run) * digits for run, digits in self.runs)

    @property
    def values(self) -> Mapping[int, int]:
        return {digit: digit - 1 for digit in range(3)}

    @property
    def parts(self) -> list[Bits]:
        return [run for run, _ in self.runs]


@dataclass(frozen=True, eq=False)
class Codebook:
    """An index into a grid for each 4 or 8 weights. The grid gives each weight a level, and a sign bit picks the
    level's value from `plus` or from `minus`, which by default is `plus` negated.

    `signs` has a row for each 8 weights, of 8 bits, or of 7 where the eighth makes the number of minus signs even.
    Or it has rows of one bit, each shared by an equal part of the block.
    """

    grid_name: str
    plus: tuple[int, ...]
    indices: Bits
    signs: Bits
    minus: tuple[int, ...] = ()
    count: int = 256

    @property
    def entry_size(self) -> int:
        return self.count // len(self.indices)

    @cached_property
    def levels(self) -> NDArray[np.uint8]:
        """[entries, entry_size]. Needed only to compile."""
        import gguf

        grid = getattr(gguf.quants, self.grid_name)
        grid.init_grid()
        levels: NDArray[np.uint8] = np.searchsorted(grid.grid_map, grid.grid[0, 0]).astype(np.uint8)
        assert levels.shape == (1 << self.indices.shape[1], self.entry_size), "the grid does not fit the indices"
        assert len(grid.grid_map) == len(self.plus), "the grid has another number of levels"
        assert len(np.unique(levels, axis=0)) == len(levels), "equal entries could not be told apart when unpacking"
        return levels

    @property
    def values(self) -> Mapping[int, int]:
        """A level's code is `8 + level`, with all four bits inverted where its sign bit is set."""
        minus = self.minus or [-value for value in self.plus]
        return {7 - level: value for level, value in enumerate(minus)} | dict(enumerate(self.plus, 8))

    @property
    def parts(self) -> list[Bits]:
        return [self.indices, self.signs]


@dataclass(frozen=True, eq=False)
class BlockFormat:
    """Without `scales` or `mins`, those are 1. Without `dmin`, there is no second term."""

    name: str
    weights: Codes | Trits | Codebook = field(repr=False)
    d: Floats = field(repr=False)
    scales: Integers | None = field(default=None, repr=False)
    dmin: Floats | None = field(default=None, repr=False)
    mins: Integers | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        used = np.sort(np.concatenate([part.ravel() for part in self._parts]))
        assert np.array_equal(used, np.arange(8 * self.block_bytes)), f"{self.name} must use each bit exactly once"

    @property
    def _parts(self) -> list[Bits]:
        return [*(part.bits for part in self.floats), *(part.bits for part in self.integers), *self.weights.parts]

    @property
    def floats(self) -> list[Floats]:
        return [part for part in (self.d, self.dmin) if part]

    @property
    def integers(self) -> list[Integers]:
        return [part for part in (self.scales, self.mins) if part]

    @cached_property
    def block(self) -> int:
        """Weights in a block."""
        return self.weights.count

    @cached_property
    def block_bytes(self) -> int:
        return sum(part.size for part in self._parts) // 8

    @property
    def sub_block(self) -> int:
        """Weights that are summed under one scale: 16 or 32."""
        return min(32, self.block // len((self.scales or self.d).bits))

    @property
    def activation_block(self) -> int:
        return 256 if self.block == 256 else 32


@dataclass(frozen=True, eq=False)
class FloatFormat:
    """Each weight is a float."""

    name: FloatKind
    block = 1

    @property
    def block_bytes(self) -> int:
        return FLOAT_BITS[self.name] // 8


Format = BlockFormat | FloatFormat
