"""The `fixed` precision: Q24 weights times Q10 activations, summed exactly in Q34.

A float16 scale is an 11-bit integer times a power of two of 2 ** -24 or more. So a block adds
`(S * d_mantissa << d_exponent) - (M * dmin_mantissa << dmin_exponent)`, with the int8 kernel's own S and M. Sums on the
way may wrap: the caller has made sure that the final one fits 64 bits, so it is right.
"""

from lanewise.compiler import F32, I32, I64, Array, Target, Value, Variable, constant, each, loop, maximum
from lanewise.kernels.activations.fixed import ONE, PLANES
from lanewise.kernels.multiply.call import MAX_TOKENS, Call
from lanewise.kernels.multiply.sums import Summer
from lanewise.kernels.panels.layout import BlockLayout


def _in_q24(scale: Value) -> tuple[Value, Value]:
    """An integer, and how far to shift it left. The shift is 0 unless the scale is 64 or more."""
    shift = maximum((scale.view(I32) >> 23 & 0xFF) - (127 + 5), 0)
    return (scale * (127 + 24 - shift << 23).view(F32)).to(I32), shift


def _lanes(vector: Value, parity: int) -> Value:
    """The even or the odd lanes, in the low halves of 64-bit ones."""
    return vector.shuffle(i | parity for i in range(vector.type.length)).view(I64) if parity else vector.view(I64)


def multiply_fixed(target: Target, layout: BlockLayout, unrolled: int | None, call: Call) -> None:
    planes = (call.records + PLANES).load(I64)
    count = unrolled or call.tokens * planes
    summer = Summer(target, layout, call, count)
    sums = Array(target.vector(I64), 2 * (unrolled or MAX_TOKENS))  # each plane's even lanes, then its odd ones
    poison = Array(target.vector(F32), unrolled or MAX_TOKENS)
    for panel in loop(call.begin, call.end):
        for plane in each(count):
            sums[2 * plane], sums[2 * plane + 1], poison[plane] = 0, 0, 0
        for plane, (terms, floats, scale) in summer.panel(panel):
            factors = [_in_q24(number) for number in floats]
            for parity in range(2):
                values, offsets = (
                    target.multiply_low_halves(_lanes(term, parity), _lanes(mantissa, parity))
                    << (_lanes(shift, parity) & 63)
                    for term, (mantissa, shift) in zip(terms, factors, strict=True)
                )
                sums[2 * plane + parity] += values - offsets
            poison[plane] += scale

        for token in loop(call.tokens):
            halves = []
            for parity in range(2):
                total = Variable(constant(sums.type, 0))
                for plane in loop(planes):
                    total.value += sums[2 * (token * planes + plane) + parity] << 8 * plane
                halves.append((total.value >> 24).to(F32))
            both = halves[0].shuffle((i // 2 + i % 2 * target.lanes // 2 for i in range(target.lanes)), halves[1])
            call.output.store(token, panel, both * (1 / ONE) + poison[token * planes])
