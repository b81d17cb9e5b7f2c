"""The sizes with which kernels arrange their loops on a target. None of them changes a result."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class TileShape(NamedTuple):
    """Whose totals stay in registers."""

    panels: int
    tokens: int
    in_pairs: bool = False  # whether it uses `accumulate_pairs`


@dataclass(frozen=True)
class Schedule:
    unrolled_tokens: int = 1  # up to here, each token count has a kernel of its own; above it they share one
    interleaved_tokens: int = 1  # whose sums advance in turn, to hide each other's latency
    # By the length of a block of activations: for many tokens, where loads would otherwise limit the products.
    tiles: Mapping[int, TileShape] = field(default_factory=dict)
    float_tokens: int = 1  # in a batch, each of which keeps four vectors of sums in registers
    prefetch_distance: int = 3072  # bytes ahead of the weights in use
    register_table_size: int = 0  # the most bytes of codebook that `look_up` is worth using for
    signs_beside_levels: bool = False  # whether `translate` applies a codebook's signs, in place of masks
