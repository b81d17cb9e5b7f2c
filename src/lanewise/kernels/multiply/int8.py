"""The `int8` precision: exact sums within a block, and blocks added in column order by FMA."""

from lanewise.compiler import F32, Array, Target, each, loop
from lanewise.kernels.multiply.call import MAX_TOKENS, Call
from lanewise.kernels.multiply.sums import Summer
from lanewise.kernels.panels.layout import BlockLayout


def multiply_int8(target: Target, layout: BlockLayout, unrolled: int | None, call: Call) -> None:
    count, results = unrolled or call.tokens, Array(target.vector(F32), unrolled or MAX_TOKENS)
    summer = Summer(target, layout, call, count)
    for panel in loop(call.begin, call.end):
        for token in each(count):
            results[token] = 0
        for token, (values, *offsets), (d, *dmin), scale in summer.panel(panel):
            result = target.fma(values.to(F32), d * scale, results[token])
            results[token] = target.fma(-offsets[0].to(F32), dmin[0] * scale, result) if dmin else result
        finished = Array.of([results[token] for token in range(unrolled)]) if unrolled else results
        for token in loop(count):
            call.output.store(token, panel, finished[token])
