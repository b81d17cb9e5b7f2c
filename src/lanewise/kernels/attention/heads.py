"""The shape of a layer's heads, and the layout of its KV cache.

A *page* holds 64 positions, for every layer in a group, with a *part* for each of a layer's KV heads. A part has the
keys as `[dimension, position]`, then the values as `[position, dimension]`. So scores and outputs both have one result
in each lane, and nothing is summed across lanes. With latent attention a value is the end of its key, so a part has
only the keys.

In 8 bits, the two bytes of each float16 hold two numbers that are summed in turn: neighbouring dimensions of a key, or
neighbouring positions of a value. The part then ends with a bfloat16 scale for each key, and one for each value.
"""

from typing import NamedTuple

from lanewise.compiler import WORD, Index, Pointer, Struct, Value, maximum, minimum
from lanewise.kernels.tokens import Token

PAGE = 64
SCALES_SIZE = 2 * PAGE  # of a part's keys, or of its values
MAX_HEAD_SIZE = 576  # which bounds what attention keeps on the stack


class Heads(NamedTuple):
    queries: int
    keys: int  # KV heads, each of which serves a group of query heads (GQA)
    size: int
    latent: int = 0  # how many of a key's last dimensions serve as its value: a multiple of 16
    is_int8: bool = False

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
    def element_size(self) -> int:
        return 1 if self.is_int8 else 2

    @property
    def keys_size(self) -> int:
        return self.element_size * PAGE * self.size

    @property
    def scales_offset(self) -> int:
        return self.keys_size + (0 if self.latent else self.element_size * PAGE * self.padded_size)

    @property
    def part_size(self) -> int:
        return self.scales_offset + (2 * SCALES_SIZE if self.is_int8 else 0)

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
