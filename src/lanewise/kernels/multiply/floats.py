"""The `float` precision: each row is one chain of FMAs, in column order.

So it takes several panels at once to hide the FMA's latency. With few tokens, a weight is dequantised in a register
and used at once. With more, a span of columns is dequantised once, and batches of tokens pass over it.
"""

from collections.abc import Callable, Sequence

from lanewise.compiler import F32, Array, Index, Pointer, Target, Value, each, in_batches, loop, minimum
from lanewise.kernels.multiply.call import MAX_TOKENS, Call
from lanewise.kernels.panels.columns import Columns, span_length
from lanewise.kernels.panels.layout import FloatLayout, Layout

UNROLLED_TOKENS = 2
MOST_PANELS_TOGETHER = 8


def multiply_floats(target: Target, layout: Layout, unrolled: int | None, call: Call) -> None:
    # Dequantising a block format takes long enough to hide half of the latency.
    together = MOST_PANELS_TOGETHER if unrolled == 1 and isinstance(layout, FloatLayout) else 4
    count, length, vector = unrolled or call.tokens, span_length(layout.format), target.vector(F32)
    source = Columns(target, layout, call.body, call.aside, call.blocks, (call.begin, call.end), together)
    results = Array(vector, together * (unrolled or MAX_TOKENS))

    def add_column(sums: Array, records: Sequence[Pointer], column: Index, weights: Callable[[int], Value]) -> None:
        activations = [target.broadcast(record + column * 4, F32) for record in records]
        for panel in range(together):
            weight = weights(panel)
            for token, activation in enumerate(activations):
                sums[token * together + panel] = target.fma(weight, activation, sums[token * together + panel])

    for first in source.firsts():
        for index in each(count * together):
            results[index] = 0
        for span in source.spans(first):

            def record(token: Index) -> Pointer:
                return call.records + (span.number * count + token) * (4 * length)

            if unrolled:
                for column, weights in span.columns():
                    add_column(results, [record(token) for token in range(unrolled)], column, weights)
                continue
            staged = Array(vector, length * together)
            for column, weights in span.columns():
                for panel in range(together):
                    staged[column * together + panel] = weights(panel)
            for tokens in in_batches(count, target.float_tokens):
                places = [token * together + panel for token in tokens for panel in range(together)]
                sums, records = Array.of([results[place] for place in places]), [record(token) for token in tokens]
                for column in loop(span.length):
                    add_column(sums, records, column, lambda panel: staged[column * together + panel])
                for index, place in enumerate(places):
                    results[place] = sums[index]

        finished = Array.of([results[index] for index in range(unrolled * together)]) if unrolled else results
        for token in loop(count):
            for panel in loop(minimum(call.end - first, together)):
                call.output.store(token, first + panel, finished[token * together + panel])
