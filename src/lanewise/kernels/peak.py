"""The largest weight of each row."""

from lanewise.compiler import F32, I32, Kernel, Pointer, Target, Value, Variable, constant, maximum
from lanewise.kernels.panels.columns import Columns
from lanewise.kernels.panels.layout import Layout
from lanewise.kernels.panels.sources import Operand


@Kernel
def peak_weights(
    target: Target,
    layout: Layout,
    *,
    begin: Value,
    end: Value,
    body: Pointer,
    aside: Pointer,
    blocks: Value,
    out: Pointer,
) -> None:
    """An item is a panel. Writes each row's largest magnitude, which is not finite if any weight is not."""
    source = Columns(target, layout, Operand(body, aside, blocks), (begin, end), together=1)
    for panel in source.firsts():
        peak = Variable(constant(target.vector(I32), 0))
        for span in source.spans(panel):
            for _, weights in span.columns():
                peak.value = maximum(peak.value, weights(0).view(I32) & 0x7FFFFFFF)
        (out + panel * target.width).store(peak.value.view(F32))
