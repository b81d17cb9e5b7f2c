"""LFM2's short convolution, which has a gate before it and a gate after it."""

from lanewise.engine.graph.rows import Rows
from lanewise.engine.layers.linear import linear
from lanewise.engine.layers.recurrent import convolution, read_filters
from lanewise.engine.layers.scope import Scope
from lanewise.kernels.recurrent.convolution import MAX_TAPS


def short_convolution(block: Scope, x: Rows) -> Rows:
    projected = linear(block, x, {"shortconv.in_proj": 3 * x.size})
    first_gate, second_gate, values = 0, x.size, 2 * x.size
    filters = read_filters(block, "shortconv.conv", x.size, block.settings.count("shortconv.l_cache", most=MAX_TAPS))
    convolved = convolution(block, projected, filters, (first_gate, values), second_gate)
    return linear(block, convolved, {"shortconv.out_proj": x.size})
