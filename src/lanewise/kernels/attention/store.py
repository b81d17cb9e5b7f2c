"""Makes a pass's queries ready, and puts its keys and values in the cache."""

from typing import NamedTuple

from lanewise.compiler import (
    F32,
    Float,
    Kernel,
    Pointer,
    Target,
    Value,
    loop,
    minimum,
    pieces,
    scratch,
    when,
)
from lanewise.kernels.attention.halves import store_halves
from lanewise.kernels.attention.heads import PAGE, CacheSlot, Heads
from lanewise.kernels.attention.int8 import store_int8
from lanewise.kernels.attention.rotary import rotate
from lanewise.kernels.elementary import sigmoid
from lanewise.kernels.rows import copy_row, normalize_row
from lanewise.kernels.tokens import Token


class Preparation(NamedTuple):
    """How a row of projections becomes queries and keys."""

    rotated: int  # the first dimensions of a head
    interleaved: bool
    normalized: bool
    gated: bool  # whether each query is followed by a gate for its output
    projected: int = 2  # 2 for keys and values, 1 if values start as keys do, and 0 if another layer stores both
    normalizes_values: bool = False
    period: int = 0  # if it is not 0, each run of this many positions has a scale of its own for its queries

    def query_stride(self, heads: Heads) -> int:
        return heads.size * (2 if self.gated else 1)

    def row(self, heads: Heads) -> int:
        """Floats in a token's queries, keys and values, which lie in that order."""
        return heads.queries * self.query_stride(heads) + self.projected * heads.keys * heads.size


@Kernel
def store_heads(
    target: Target,
    heads: Heads,
    how: Preparation,
    *,
    begin: Value,
    end: Value,
    tokens: Pointer,
    count: Value,
    rows: Pointer,
    rotations: Pointer,
    query_scales: Pointer,
    query_norm: Pointer,
    key_norm: Pointer,
    value_norm: Pointer,
    epsilon: Float,
    queries: Pointer,
    rest: Pointer,
) -> None:
    """An item is a KV head and a token, by head: so threads write to different parts. `rest` is a `CacheSlot`."""
    size, cache, key, normed = heads.size, CacheSlot.load(rest), scratch(4 * heads.size), scratch(4 * heads.size)
    store = store_int8 if heads.is_int8 else store_halves

    def find(item: Value) -> tuple[Pointer, Value]:
        token = Token.load(tokens, item % count)
        return cache.part(heads, token, token.position // PAGE, item // count), token.position % PAGE

    def prefetch(part: Pointer, place: Value) -> None:
        """A key has each of its dimensions in another line, and the weights have pushed them all out of the cache."""
        for line in loop(heads.keys_size // (2 * PAGE)):
            (part + 2 * (line * PAGE + place)).prefetch()

    for item in loop(begin, end):
        key_head, index = item // count, item % count
        row = rows + index * 4 * how.row(heads)
        keys = row + 4 * heads.queries * how.query_stride(heads)
        part, place = find(item)
        if how.projected:
            with when(item.equals(begin)):
                prefetch(part, place)
            following, its_place = find(minimum(item + 1, end - 1))
            with when(following.address.differs(part.address)):
                prefetch(following, its_place)

        def prepare(head: Pointer, norm: Pointer, scale: Value | float, out: Pointer) -> None:
            if how.normalized:
                normalize_row(size, head, norm, epsilon, out)
            else:
                copy_row(size, head, out)
            rotate(how.rotated, how.interleaved, out, rotations + index * 4 * how.rotated, scale)
            for first, length in pieces(size - how.rotated, target.lanes):
                unrotated = out + 4 * (first + how.rotated)
                unrotated.store(unrotated.load(F32[length]) * scale)

        run = Token.load(tokens, index).position // how.period if how.period else 0
        query_scale = (query_scales + 4 * run).load(F32)
        for head in loop(key_head * heads.group, (key_head + 1) * heads.group):
            out = queries + (index * heads.queries + head) * 4 * size
            prepare(row + head * 4 * how.query_stride(heads), query_norm, query_scale, out)
        if how.projected:
            prepare(keys + key_head * 4 * size, key_norm, 1, key)
            value = keys + ((how.projected - 1) * heads.keys + key_head) * 4 * size
            if how.normalizes_values:
                normalize_row(size, value, value_norm, epsilon, normed)
            store(target, heads, key, normed if how.normalizes_values else value, part, place)


@Kernel
def gate_heads(
    target: Target, heads: Heads, how: Preparation, *, begin: Value, end: Value, x: Pointer, rows: Pointer, out: Pointer
) -> None:
    """Multiplies attention's outputs by the sigmoids of their gates. An item is a token and a head."""
    for item in loop(begin, end):
        index, head = item // heads.queries, item % heads.queries
        gate = rows + 4 * (index * how.row(heads) + head * how.query_stride(heads) + heads.size)
        for first, length in pieces(heads.size, target.lanes):
            place = 4 * (item * heads.size + first)
            (out + place).store((x + place).load(F32[length]) * sigmoid((gate + 4 * first).load(F32[length])))
