"""The microkernel: panels of any format times int8 activations, for any target and token count."""

from lanewise.compiler import F32, I16, I32, Array, Index, Kernel, Pointer, Target, Value, constant, each, loop
from lanewise.kernels.output import store_rows
from lanewise.kernels.panels.layout import GROUP, GROUPS_IN_STEP, STEPS, Layout
from lanewise.kernels.panels.reader import Reader
from lanewise.kernels.quantize import RECORD_SIZE, SCALE, SUMS

MAX_TOKENS = 64  # in one call
K = dict(unroll=False)


@Kernel
def multiply(
    target: Target,
    layout: Layout,
    unrolled: int | None,
    *,
    begin: Value,
    end: Value,
    body: Pointer,
    halves: Pointer,
    blocks: Value,
    records: Pointer,
    tokens: Value,
    out: Pointer,
    out_stride: Value,
    first_row: Value,
    rows: Value,
) -> None:
    """An item is a panel. Row `first_row + i` goes to `out[token, i]`, for i up to `rows`.

    `unrolled` is the token count, or None for the kernel that takes any count up to MAX_TOKENS.
    """
    count: Index = unrolled or tokens
    results = Array(target.vector(F32), unrolled or MAX_TOKENS)
    totals = Array(target.vector(I32), unrolled or MAX_TOKENS)
    reader = Reader(target, layout, body, halves, begin * blocks, end * blocks)
    for token in each(count):
        results[token], totals[token] = 0, 0
    for panel in loop(begin, end):
        for block in loop(blocks):
            reader.advance()
            _multiply_block(reader, records + block * (count * RECORD_SIZE), count, totals, results)
        for token in each(count):
            store_rows(results[token], out + token * out_stride, panel * target.lanes - first_row, rows)
            results[token] = 0


def _multiply_block(reader: Reader, records: Pointer, count: Index, totals: Array, results: Array) -> None:
    """Adds a block to each token's result. `totals` is zero before and after."""
    target, format = reader.target, reader.format
    groups, top = format.sub_block // GROUP, max(format.unsigned.values())
    scale_pairs, *min_pairs = reader.integers()
    scales = Array.of([target.scale_operand(pair, which) for pair in scale_pairs for which in range(2)])

    for step in range(STEPS) if K["unroll"] else loop(STEPS):
        reader.prefetch(step)
        for first in range(0, GROUPS_IN_STEP, groups):
            codes = [vector for group in range(first, first + groups) for vector in reader.weights(step, group)]
            scale = scales[step * (GROUPS_IN_STEP // groups) + first // groups]
            values = records + (step * GROUPS_IN_STEP + first) * GROUP
            for token in each(count):
                totals[token] = target.scaled_dot(totals[token], scale, codes, top, values + token * RECORD_SIZE)

    d, *dmin = reader.floats()
    for token in each(count):
        record = records + token * RECORD_SIZE
        sums, scale = record + SUMS[format.sub_block], target.broadcast(record + SCALE, F32)
        total = totals[token] * format.step
        if format.lowest:
            total = _weigh_sums(target, total, [pair * format.lowest for pair in scale_pairs], sums)
        result = target.fma(total.to(F32), d * scale, results[token])
        if dmin:
            offsets = _weigh_sums(target, constant(total.type, 0), min_pairs[0], sums)
            result = target.fma(-offsets.to(F32), dmin[0] * scale, result)
        results[token], totals[token] = result, 0


def _weigh_sums(target: Target, total: Value, pairs: list[Value], sums: Pointer) -> Value:
    """Adds each sub-block's integer times the sum of its activations."""
    for index, pair in enumerate(pairs):
        total = target.multiply_words(total, pair, target.broadcast(sums + 4 * index, I16))
    return total
