"""The microkernel: panels of any format times int8 activations, for any target and token count."""

from lanewise.compiler import (
    F32,
    I8,
    I16,
    I32,
    Array,
    Index,
    Kernel,
    Pointer,
    Run,
    Target,
    Value,
    constant,
    each,
    in_batches,
    loop,
)
from lanewise.kernels.output import store_rows
from lanewise.kernels.panels.encoding import choose_encoding
from lanewise.kernels.panels.layout import STEPS, Layout
from lanewise.kernels.panels.reader import Reader
from lanewise.kernels.quantize import RECORD_SIZE, SCALE, STARTS, SUMS

MAX_TOKENS = 64  # in one call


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
        for token in loop(count):
            store_rows(results[token], out + token * out_stride, panel * target.lanes - first_row, rows)
            results[token] = 0


def _multiply_block(reader: Reader, records: Pointer, count: Index, totals: Array, results: Array) -> None:
    """Adds a block to each token's result. `totals` is zero before and after."""
    target, format = reader.target, reader.format
    encoding = choose_encoding(target, format)
    scale_pairs, *min_pairs = reader.integers()
    scales = Array.of([target.scale_operand(pair, which) for pair in scale_pairs for which in range(2)])
    batch = min(target.interleaved_tokens, encoding.run.vectors)
    if isinstance(count, Value) and encoding.run.vectors < target.long_run:
        batch = 1  # the loop's turns overlap by themselves

    for step in loop(STEPS):
        reader.prefetch(step)
        for half in range(2):  # 32 weights are decoded, and stay in registers for all the tokens
            weights = [w for group in (2 * half, 2 * half + 1) for w in reader.weights(step, group, encoding.unsigned)]
            index, sub_blocks = step * 2 + half, 32 // format.sub_block
            own_scales = [scales[index * sub_blocks + i] for i in range(sub_blocks)]
            for tokens in in_batches(count, batch):
                sums, own = [totals[token] for token in tokens], [records + token * RECORD_SIZE for token in tokens]
                sums = _add_products(target, encoding.run, sums, own, index, weights, own_scales)
                for token, total in zip(tokens, sums, strict=True):
                    totals[token] = total

    d, *dmin = reader.floats()
    corrections = [pair * encoding.lowest for pair in scale_pairs] if encoding.lowest else []
    for token in each(count):
        record = records + token * RECORD_SIZE
        activation_sums, scale = record + SUMS[format.sub_block], target.broadcast(record + SCALE, F32)
        total = _weigh_sums(target, totals[token] * encoding.step, corrections, activation_sums)
        result = target.fma(total.to(F32), d * scale, results[token])
        if dmin:
            offsets = _weigh_sums(target, constant(total.type, 0), min_pairs[0], activation_sums)
            result = target.fma(-offsets.to(F32), dmin[0] * scale, result)
        results[token], totals[token] = result, 0


def _add_products(
    target: Target,
    run: Run,
    totals: list[Value],
    records: list[Pointer],
    index: Value,
    weights: list[Value],
    scales: list[Value],
) -> list[Value]:
    """Adds `scale * weight * activation` to each token's total, for the 32 weights with this `index` in the block."""
    values = [record + index * (4 * len(weights)) for record in records]
    for first in range(0, len(weights), run.vectors):
        partials = [constant(target.vector(I32), 0)] * len(records)
        if run.bias:
            start = index * (4 * len(weights) // run.vectors)
            offset = STARTS[target.centred_runs.index(run)] + 4 * first // run.vectors
            partials = [target.broadcast(record + start + offset, I32) for record in records]
        for i in range(first, first + run.vectors):
            partials = [
                target.accumulate(partial, weights[i], target.broadcast(source + 4 * i, I8))
                for partial, source in zip(partials, values, strict=True)
            ]
        scale = scales[first * len(scales) // len(weights)]
        totals = [target.add_scaled(total, partial, scale) for total, partial in zip(totals, partials, strict=True)]
    return totals


def _weigh_sums(target: Target, total: Value, pairs: list[Value], sums: Pointer) -> Value:
    """Adds each sub-block's integer times the sum of its activations."""
    for index, pair in enumerate(pairs):
        total = target.multiply_words(total, pair, target.broadcast(sums + 4 * index, I16))
    return total
