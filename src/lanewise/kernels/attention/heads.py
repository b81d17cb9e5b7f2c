"""The shape of a layer's heads, and the layout of its float16 KV cache.

A *page* holds 64 positions, for every layer in a group, with a *part* for each of a layer's KV heads. A part has the
keys as `[dimension, position]`, then the values as `[position, dimension]`. So scores and outputs both have one result
in each lane, and nothing is summed across lanes. With latent attention a value is the end of its key, so a part has
only the keys.
"""

from typing import NamedTuple

from lanewise.compiler import WORD, Index, Pointer, Struct, Value, maximum, minimum
from lanewise.kernels.tokens import Token

PAGE = 64
MAX_HEAD_SIZE = 576  # which bounds what attention keeps on the stack


class Heads(NamedTuple):
    queries: int
    keys: int  # KV heads, each of which serves a group of query heads (GQA)
    size: int
    latent: int = 0  # how many of a key's last dimensions serve as its value: a multiple of 16

    @property
    def group(self) -> int:
        return self.queries // self.keys

    @property
    def value_size(self) -> int:
        return self.latent or self.size

    @property
    def padded_size(self) -> int:
        """Of a cached value: whole vectors on any target."""
        return -(-self.value_size // 16) * 16

    @property
    def keys_size(self) -> int:
        return 2 * PAGE * self.size

    @property
    def part_size(self) -> int:
        return self.keys_size + (0 if self.latent else 2 * PAGE * self.padded_size)

    @property
    def size_in_page(self) -> int:
        return self.keys * self.part_size


def visible(token: Token, window: Value) -> tuple[Value, Value]:
    """The first position that a token sees, and the last. A `window` counts its own among those on each side."""
    return maximum(token.position - window + 1, 0), minimum(token.position + window - 1, token.last)


class CacheSlot(Struct):
    """Where a layer's keys and values are. A page table has a row for each page, and a column for each group."""

    group: Value
    groups: Value
    offset: Value  # in a page

    def part(self, heads: Heads, token: Token, page: Index, key_head: Index) -> Pointer:
        start = (token.page_table + WORD * (page * self.groups + self.group)).load_pointer()
        return start + (self.offset + key_head * heads.part_size)
