"""The shape of a layer's heads, and the layout of its float16 cache.

The cache is a list of tiles of 64 positions, each with a part for every key head. A part has the keys as
`[dimension, position]`, then the values as `[position, dimension]`. So scores and outputs both have one result in each
lane, and nothing is summed across lanes.
"""

from typing import NamedTuple

from lanewise.compiler import Index, Pointer

TILE = 64
MAX_HEAD_SIZE = 512  # which bounds what attention keeps on the stack


class Heads(NamedTuple):
    queries: int
    keys: int  # each of which serves a group of query heads, and has a value head
    size: int

    @property
    def group(self) -> int:
        return self.queries // self.keys

    @property
    def row(self) -> int:
        """Floats in a token's queries, keys and values, which lie in that order."""
        return (self.queries + 2 * self.keys) * self.size

    @property
    def padded_size(self) -> int:
        """Of a cached value: whole vectors on any target."""
        return -(-self.size // 16) * 16

    @property
    def keys_size(self) -> int:
        return 2 * TILE * self.size

    @property
    def part_size(self) -> int:
        return self.keys_size + 2 * TILE * self.padded_size

    @property
    def tile_size(self) -> int:
        return self.keys * self.part_size

    def part(self, cache: Pointer, tile: Index, key_head: Index) -> Pointer:
        return cache + (tile * self.tile_size + key_head * self.part_size)
