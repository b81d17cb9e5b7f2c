"""Where everything lies in a panel, which is `lanes` rows of a matrix.

For a block format, each block of a panel is a run of vectors in which a lane holds 32 bits of one row, cut into
streams. Its float scales are kept *aside*, after all the panels, so that every vector stays aligned. A mapped
matrix has the compact layout only on the stack, a block at a time. `sources.py` says where each block is.

Weights are taken in groups of 16. A group is four vectors of bytes, and byte k of vector j is weight 4k + j: a lane's
four bytes then come from four different codebook entries, as byte lookups give them. Activations have the same order.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from lanewise.compiler import Target
from lanewise.formats import Bits, BlockFormat, Codebook, Codes, FloatFormat, Format, Trits
from lanewise.kernels.panels.stream import Stream

GROUP = 16
STEP = 64  # kernels loop over a block in steps of this many weights
LAYOUTS = ("compact", "expanded", "mapped")


def lane_order(weights: Bits) -> Bits:
    """[weights, ...] to [vectors, 4, ...]."""
    return weights.reshape(-1, 4, 4, *weights.shape[1:]).swapaxes(1, 2).reshape(-1, 4, *weights.shape[1:])


def has_narrow_levels(codebook: Codebook) -> bool:
    """Whether they fit in two bits. Expanded, such levels lie four to a byte, and the signs are still kept apart."""
    return len(codebook.plus) <= 4


class BlockLayout:
    """Streams' bit positions refer to the format's block, except those that expanding a codebook gives."""

    def __init__(self, format: BlockFormat, name: str) -> None:
        self.format, self.name, self.expanded, self.mapped = format, name, name == "expanded", name == "mapped"
        self.steps, self.groups_in_step = max(1, format.block // STEP), min(format.block, STEP) // GROUP
        self.streams: list[Stream] = []
        self._bits_in_lane = 0

        weights = format.weights
        self.high_codes: Stream | None = None
        self.signs: list[Stream] = []
        if isinstance(weights, Codes):
            self._add_codes(lane_order(weights.bits))
        elif isinstance(weights, Trits):
            self.trits = [self._add(lane_order(run) if len(run) >= GROUP else run[None]) for run in weights.parts]
        elif not self.expanded:
            self._add_indices(weights)
            self._add_signs(weights.signs)
        elif has_narrow_levels(weights):
            self.levels = self._add(np.full((format.block // GROUP, 4, 8), -1))
            self._add_signs(weights.signs)
        else:
            self.codes = self._add(np.full((format.block // 4, 4, 4), -1))

        # Scales and mins go two to a lane, as 16-bit multiplies want them.
        self.integers = [self._add(part.bits.reshape(-1, 2, part.bits.shape[1])) for part in format.integers]
        fills_a_gap = self._bits_in_lane % 32 == 16 == format.d.bits.size
        self.d = self._add(format.d.bits.reshape(1, 2, 8)) if fills_a_gap else None
        self.aside = [number for part in format.floats[fills_a_gap:] for number in part.bits]
        self.vectors = -(-self._bits_in_lane // 32)

    def __repr__(self) -> str:
        return f"{self.format.name} {self.name}"

    def _add(self, bits: Bits) -> Stream:
        """Streams of bytes must come first, and fill whole vectors."""
        self.streams.append(Stream(self._bits_in_lane // bits.shape[1], bits))
        self._bits_in_lane += bits.size
        return self.streams[-1]

    def _add_codes(self, bits: Bits) -> None:
        """A mapped block is not stored, so bits that one shift brings into place need no packing: they get bytes."""
        in_place = int((bits % 8 == bits[:, :1] % 8).all(axis=(0, 1)).sum()) if self.mapped else 0
        if not in_place:
            self.codes = self._add(bits)
            return
        self.codes = self._add(np.pad(bits[..., :in_place], [(0, 0), (0, 0), (0, 8 - in_place)], constant_values=-1))
        self.high_codes = self._add(bits[..., in_place:]) if in_place < bits.shape[2] else None

    def _add_indices(self, codebook: Codebook) -> None:
        indices = codebook.indices.reshape(-1, 4, codebook.indices.shape[1])
        self.low_indices = self._add(indices[..., :8])
        self.high_indices = self._add(indices[..., 8:]) if indices.shape[2] > 8 else None

    def _add_signs(self, signs: Bits) -> None:
        if signs.shape[1] == 1:
            # Each half of a lane has a step's shared signs: for its 8 weights of each group, or for a half of the step.
            self.signs = [self._add(signs.reshape(self.steps, -1, 2).swapaxes(1, 2))]
            return
        signs = np.pad(signs, [(0, 0), (0, 8 - signs.shape[1])], constant_values=-1)
        if self.mapped:  # byte k of a group has the signs of weights 4k to 4k + 3, so they move four at a time
            self.signs = [self._add(signs.reshape(-1, 4, 4))]
            return
        # A step has two vectors of signs, one for each of a group's two vectors of nibbles. The sign of a nibble is
        # within that same nibble, at the bit of its group. A sign that parity implies would be in the last four bits.
        words = signs.reshape(self.steps, 4, 2, 2, 2, 2).transpose(4, 0, 2, 3, 5, 1).reshape(2, self.steps, 2, 16)
        self.signs = [self._add(plane[..., plane[0, 0] >= 0]) for plane in words]

    @property
    def has_indices(self) -> bool:
        return isinstance(self.format.weights, Codebook) and not self.expanded

    @property
    def lane_bits(self) -> Bits:
        """[words, 32]: the format's bits that a lane holds, or -1. After the vectors, a word for each float aside."""
        held = np.full((self.vectors + len(self.aside), 32), -1)
        for stream in self.streams:
            held.flat[stream.places] = stream.bits
        for word, number in zip(held[self.vectors :], self.aside, strict=True):
            word[: len(number)] = number
        return held

    def block_size(self, target: Target) -> int:
        return self.vectors * target.width

    def aside_size(self, target: Target) -> int:
        return sum(map(len, self.aside)) // 8 * target.lanes


@dataclass(frozen=True)
class FloatLayout:
    """A block is one column: a float for each lane."""

    format: FloatFormat
    mapped: bool
    expanded = False

    def __repr__(self) -> str:
        return f"{self.format.name} {'mapped' if self.mapped else 'compact'}"

    def block_size(self, target: Target) -> int:
        return self.format.block_bytes * target.lanes

    def aside_size(self, target: Target) -> int:
        return 0


Layout = BlockLayout | FloatLayout


def check_layout(name: str) -> None:
    if name not in LAYOUTS:
        raise ValueError(f"unknown layout {name!r}: the layouts are {', '.join(LAYOUTS)}")


def find_layout(format: Format, name: str) -> Layout:
    check_layout(name)
    if isinstance(format, FloatFormat):
        return FloatLayout(format, name == "mapped")
    return block_layout(format, "compact" if name == "expanded" and not isinstance(format.weights, Codebook) else name)


@cache
def block_layout(format: BlockFormat, name: str, /) -> BlockLayout:
    return BlockLayout(format, name)
