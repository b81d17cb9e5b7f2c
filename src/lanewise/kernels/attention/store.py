"""Makes a pass's queries ready, and puts its keys and values in the cache."""

from lanewise.compiler import F32, U16, Array, Float, Kernel, Pointer, Target, Value, loop, pieces, scratch, select
from lanewise.kernels.attention.heads import PAGE, CacheSlot, Heads
from lanewise.kernels.attention.rotary import rotate
from lanewise.kernels.elementary import HALF_INFINITY, HALF_NAN, to_half
from lanewise.kernels.rows import copy_row, normalize_row
from lanewise.kernels.tokens import Token


@Kernel
def store_heads(
    target: Target,
    heads: Heads,
    interleaved: bool,
    normalized: bool,
    *,
    begin: Value,
    end: Value,
    tokens: Pointer,
    count: Value,
    rows: Pointer,
    rotations: Pointer,
    query_scale: Float,
    query_norm: Pointer,
    key_norm: Pointer,
    epsilon: Float,
    queries: Pointer,
    rest: Pointer,
) -> None:
    """An item is a KV head and a token, by head: so threads write to different parts. `rest` is a `CacheSlot`.

    Attention gives masked positions a weight of zero, which would not hide a value that is not finite. So such a value
    is stored as zero, and its key as NaN, which reaches just the queries that see this position.
    """
    size, cache, key = heads.size, CacheSlot.load(rest), scratch(4 * heads.size)
    for item in loop(begin, end):
        key_head, index = item // count, item % count
        token, row = Token.load(tokens, index), rows + index * 4 * heads.row

        def prepare(head: Pointer, norm: Pointer, scale: Value | float, out: Pointer) -> None:
            if normalized:
                normalize_row(size, head, norm, epsilon, out)
            else:
                copy_row(size, head, out)
            rotate(size, interleaved, out, rotations + index * 4 * size, scale)

        for head in loop(key_head * heads.group, (key_head + 1) * heads.group):
            out = queries + (index * heads.queries + head) * 4 * size
            prepare(row + head * 4 * size, query_norm, query_scale, out)
        prepare(row + (heads.queries + key_head) * 4 * size, key_norm, 1, key)
        value = row + (heads.queries + heads.keys + key_head) * 4 * size

        part, place = cache.part(heads, token, token.position // PAGE, key_head), token.position % PAGE
        staged, values = Array(U16, size), part + heads.keys_size + place * 2 * heads.padded_size
        for first, length in pieces(size, target.lanes):
            k, v = (to_half((side + 4 * first).load(F32[length])) for side in (key, value))
            finite = ((k & 0x7FFF) < HALF_INFINITY) & ((v & 0x7FFF) < HALF_INFINITY)
            staged.after(first).start.store(select(finite, k, HALF_NAN).to(U16))
            (values + 2 * first).store(select(finite, v, 0).to(U16))
        for first, length in pieces(size, 8):
            for offset in range(length):
                (part + 2 * (first * PAGE + place) + 2 * offset * PAGE).store(staged.after(first)[offset])
