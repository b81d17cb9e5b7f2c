"""Makes a pass's queries ready, and puts its keys and values in the cache."""

from lanewise.compiler import F32, U16, Array, Float, Kernel, Pointer, Target, Value, loop, pieces, select
from lanewise.kernels.attention.heads import TILE, Heads
from lanewise.kernels.attention.rotary import rotate
from lanewise.kernels.elementary import HALF_INFINITY, HALF_NAN, to_half
from lanewise.kernels.rows import normalize_row
from lanewise.kernels.tokens import Token


@Kernel
def store_heads(
    target: Target,
    heads: Heads,
    neighbours: bool,
    normalized: bool,
    *,
    begin: Value,
    end: Value,
    tokens: Pointer,
    count: Value,
    layer: Value,
    rows: Pointer,
    rotations: Pointer,
    query_scale: Float,
    query_norm: Pointer,
    key_norm: Pointer,
    epsilon: Float,
) -> None:
    """An item is a key head and a token, by head: so threads write to different parts of the cache.

    Attention gives masked positions a weight of zero, which would not hide a value that is not finite. So such a value
    is stored as zero, and its key as NaN, which reaches just the queries that see this position.
    """
    size = heads.size
    for item in loop(begin, end):
        key_head, index = item // count, item % count
        token, row = Token.load(tokens, index), rows + index * 4 * heads.row

        def prepare(head: Pointer, norm: Pointer, scale: Value | float) -> None:
            if normalized:
                normalize_row(size, head, norm, epsilon, head)
            rotate(size, neighbours, head, rotations + index * 4 * size, scale)

        for member in loop(heads.group):
            prepare(row + (key_head * heads.group + member) * 4 * size, query_norm, query_scale)
        key = row + (heads.queries + key_head) * 4 * size
        prepare(key, key_norm, 1)

        part, place = heads.part(token.state(layer), token.position // TILE, key_head), token.position % TILE
        staged, values = Array(U16, size), part + heads.keys_size + place * 2 * heads.padded_size
        for first, length in pieces(size, target.lanes):
            k, v = (to_half((key + 4 * (side * heads.keys * size + first)).load(F32[length])) for side in range(2))
            finite = ((k & 0x7FFF) < HALF_INFINITY) & ((v & 0x7FFF) < HALF_INFINITY)
            staged.after(first).start.store(select(finite, k, HALF_NAN).to(U16))
            (values + 2 * first).store(select(finite, v, 0).to(U16))
        for first, length in pieces(size, 8):
            for offset in range(length):
                (part + 2 * (first * TILE + place) + 2 * offset * TILE).store(staged.after(first)[offset])
