"""The `float` precision: each row is one chain of FMAs, in column order.

So it takes several panels at once to hide the FMA's latency. With few tokens, a weight is dequantised in a register
and used at once. With more, a span of columns is dequantised once, and batches of tokens pass over it. Packed float32
is passed over where it lies.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import product
from operator import itemgetter

from lanewise.compiler import F32, Array, Index, Pointer, Target, Value, each, in_batches, loop, minimum, when
from lanewise.kernels.multiply.call import MAX_TOKENS, Call
from lanewise.kernels.panels.columns import Columns, Span, span_length
from lanewise.kernels.panels.float_columns import ColumnLoop
from lanewise.kernels.panels.layout import FloatLayout, Layout

MOST_PANELS_TOGETHER = 8


def unrolled_tokens(target: Target, layout: Layout) -> int:
    """Up to here, a weight is used straight from its register. A block format's scales leave room for fewer sums."""
    if not target.has_fma or (layout.mapped and not isinstance(layout, FloatLayout)):
        return 0  # emulating FMA, or regrouping, hides the gain and is long to compile
    return 6 if isinstance(layout, FloatLayout) else 2


def multiply_floats(target: Target, layout: Layout, unrolled: int | None, call: Call) -> None:
    together = max(2, min(4, 2 * target.schedule.float_tokens // unrolled)) if unrolled else 4
    if unrolled and isinstance(layout, FloatLayout):
        together = max(2, -(-MOST_PANELS_TOGETHER // unrolled))
        if layout.mapped:  # more of a file's rows at once would crowd each other out of the cache
            together = 1 if layout.format.name == "F32" else 2
    count, length, vector = unrolled or call.tokens, span_length(layout.format), target.vector(F32)
    source = Columns(target, layout, call.matrix, (call.begin, call.end), together)
    results = Array(vector, together * (unrolled or MAX_TOKENS))
    in_place = layout.format.name == "F32" and not layout.mapped

    def add_column(
        sums: Array, panels: int, records: Sequence[Pointer], column: Index, weights: Callable[[int], Value]
    ) -> None:
        # Whichever there are fewer of stay in registers, while the others pass through one.
        pairs = sorted(product(range(panels), range(len(records))), key=itemgetter(len(records) > panels))
        weight, activation = cache(weights), cache(lambda token: target.broadcast(records[token] + column * 4, F32))
        for panel, token in pairs:
            sums[token * panels + panel] = target.fma(weight(panel), activation(token), sums[token * panels + panel])

    def stage(span: Span) -> Callable[[], ColumnLoop]:
        staged = Array(vector, length * together)
        for column, weights in span.columns():
            for panel in range(together):
                staged[column * together + panel] = weights(panel)
        return lambda: ((column, staged.after(column * together).reload) for column in loop(span.length))

    def pass_over(columns: Callable[[], ColumnLoop], panels: int, records: Pointer) -> None:
        """Every token meets this many of the panels that are read together."""
        for tokens in in_batches(count, target.schedule.float_tokens * together // panels):
            places = [token * together + panel for token in range(len(tokens)) for panel in range(panels)]
            own, start = results.after(tokens[0] * together), records + tokens[0] * (4 * length)
            sums = Array.of([own[place] for place in places])
            own_records = [start + i * 4 * length for i in range(len(tokens))]
            for column, weights in columns():
                add_column(sums, panels, own_records, column, weights)
            for index, place in enumerate(places):
                own[place] = sums[index]

    for first in source.firsts():
        for index in each(count * together):
            results[index] = 0
        for span in source.spans(first):
            records = call.records + span.number * count * (4 * length)
            if unrolled:
                for column, weights in span.columns():
                    add_column(results, together, [records + i * 4 * length for i in range(unrolled)], column, weights)
                continue
            columns = span.columns if in_place else stage(span)
            with when(first + 1 < call.end):
                pass_over(columns, together, records)
            with when(first + 1 >= call.end):  # a lone panel takes more tokens at once, and its stand-ins none
                pass_over(columns, 1, records)
        finished = Array.of([results[index] for index in range(unrolled * together)]) if unrolled else results
        for token in loop(count):
            for index in loop(minimum(call.end - first, together)):
                call.output.store(token, first + index, finished[token * together + index])
