"""Where everything lies in one block of a panel.

A panel is `lanes` rows. Its block is a run of vectors in which each lane holds 32 bits of one row, cut into streams.
The float16 scales are kept apart, so that every vector stays aligned.

Weights are taken in groups of 16. A group is four vectors of bytes, and byte k of vector j is weight 4k + j: a lane's
four bytes then come from four different codebook entries, as byte lookups give them. Activations have the same order.
"""

from functools import cache

import numpy as np

from lanewise.compiler import Target
from lanewise.formats import BLOCK, Bits, Codebook, Format
from lanewise.kernels.panels.stream import Stream

GROUP = 16
GROUPS_IN_STEP = 4  # kernels loop over a block in steps
STEPS = BLOCK // GROUP // GROUPS_IN_STEP
LAYOUTS = ("compact", "expanded")


def lane_order(weights: Bits) -> Bits:
    """[weights, ...] to [vectors, 4, ...]."""
    return weights.reshape(-1, 4, 4, *weights.shape[1:]).swapaxes(1, 2).reshape(-1, 4, *weights.shape[1:])


class Layout:
    """Streams' bit positions refer to the format's block, except those of `codes` where a codebook is expanded."""

    def __init__(self, format: Format, expanded: bool) -> None:
        self.format, self.expanded = format, expanded
        self.streams: list[Stream] = []
        # Scales, then mins, two to a lane: as 16-bit multiplies want them.
        self.integers = self._add(np.vstack([part.bits.reshape(-1, 2, part.bits.shape[1]) for part in format.integers]))
        weights = format.weights
        if not isinstance(weights, Codebook):
            self.codes = self._add(lane_order(weights.bits))
        elif expanded:
            self.codes = self._add(np.full((BLOCK // 4, 4, 4), -1))
        else:
            self._add_codebook(weights)

    def __repr__(self) -> str:
        return f"Layout({self.format!r}, expanded={self.expanded})"

    def _add(self, bits: Bits) -> Stream:
        self.streams.append(Stream(self.vectors, bits))
        return self.streams[-1]

    def _add_codebook(self, codebook: Codebook) -> None:
        indices = codebook.indices.reshape(-1, 4, codebook.indices.shape[1])
        self.low_indices = self._add(indices[..., :8])
        self.high_indices = self._add(indices[..., 8:]) if indices.shape[2] > 8 else None
        # A step has two vectors of signs, one for each of a group's two vectors of nibbles. The sign of a nibble is
        # within that same nibble, at the bit of its group. A sign that parity implies would be in the last four bits.
        signs = np.pad(codebook.signs, [(0, 0), (0, 8 - codebook.signs.shape[1])], constant_values=-1)
        words = signs.reshape(STEPS, GROUPS_IN_STEP, 2, 2, 2, 2).transpose(4, 0, 2, 3, 5, 1).reshape(2, STEPS, 2, 16)
        self.signs = [self._add(plane[..., plane[0, 0] >= 0]) for plane in words]

    @property
    def has_indices(self) -> bool:
        return isinstance(self.format.weights, Codebook) and not self.expanded

    @property
    def vectors(self) -> int:
        return sum(stream.bits.size for stream in self.streams) // 32

    def block_size(self, target: Target) -> int:
        return self.vectors * target.width

    def halves_size(self, target: Target) -> int:
        return len(self.format.halves) * 2 * target.lanes


@cache
def find_layout(format: Format, name: str) -> Layout:
    if name not in LAYOUTS:
        raise ValueError(f"unknown layout {name!r}: the layouts are {', '.join(LAYOUTS)}")
    if name == "expanded" and not isinstance(format.weights, Codebook):
        return find_layout(format, "compact")
    return Layout(format, name == "expanded")
