"""Elementary functions from additions and multiplications alone, so that they give the same bits on every CPU."""

from math import factorial, log, pi, sqrt

from lanewise.compiler import F32, I32, Target, Value, constant, maximum, minimum, select

ROUNDER = 1.5 * 2**23  # adding this leaves the nearest integer, ties to even, in a float32's low bits
_LOG_2_HIGH = 355 / 512  # so short that its product with any exponent is exact
HALF_INFINITY, HALF_NAN = 0x7C00, 0x7E00  # as the bits of a float16
SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7.0
_LOG_TAIL = -1.0000051, -1.15098226, -0.45962007, -0.0521316751, 0.00719438903, -0.000487629879  # a fit, in base 2
NEGLIGIBLE = -72.0  # weights below this power of two are dropped, which keeps slow subnormal numbers out of sums


def round_to_even(x: Value) -> Value:
    """The nearest integer, for any float32."""
    sign = x.view(I32) & -(1 << 31)
    rounder = (sign | 0x4B000000).view(F32)  # 2 ** 23: from there up, every float32 is an integer
    return select((x.view(I32) ^ sign) < 0x4B000000, x + rounder - rounder, x)


def to_half(x: Value) -> Value:
    """The bits of the nearest float16, ties to even, in int32. Too large a number, or a NaN, gives infinity."""
    bits = x.view(I32)
    size = minimum(bits & 0x7FFFFFFF, 0x47800000)  # 65,536
    normal = size - (127 - 15 << 23) + 0xFFF + (size >> 13 & 1) >> 13
    subnormal = (size.view(F32) + 0.5).view(I32) - 0x3F000000  # the last place of 0.5 is the smallest float16
    return select(size < 0x38800000, subnormal, normal) | bits >> 16 & 0x8000


def exp(x: Value) -> Value:
    """Within 2 units in the last place. A NaN gives a number, so the caller must keep track of it."""
    x = minimum(maximum(x, -104.0), 89.0)  # just past where float32 underflows and overflows
    shifted = x * (1 / log(2)) + ROUNDER
    whole = shifted - ROUNDER
    rest = x - whole * _LOG_2_HIGH - whole * (log(2) - _LOG_2_HIGH)
    series = rest * (1 / factorial(7))
    for order in range(6, 0, -1):
        series = (series + 1 / factorial(order)) * rest
    # 2 to the power `whole` may itself be out of range, so apply it in halves.
    exponent = shifted.view(I32) << 16 >> 16
    half = exponent >> 1
    return (series + 1.0) * (half + 127 << 23).view(F32) * (exponent - half + 127 << 23).view(F32)


def silu(x: Value) -> Value:
    return x / (exp(-x) + 1.0)


def sigmoid(x: Value) -> Value:
    return select(x.equals(x), 1.0 / (exp(-x) + 1.0), x)  # which keeps a NaN


def softplus(x: Value) -> Value:
    """`log(1 + exp(x))`, from the series for `log((1 + ratio) / (1 - ratio))`. A NaN stays one."""
    small = exp(minimum(x, -x))
    ratio = small / (small + 2.0)
    square, series = ratio * ratio, constant(x.type, 0)
    for order in range(15, 0, -2):
        series = series * square + 2 / order
    return relu(x) + series * ratio


def gelu(x: Value) -> Value:
    """The tanh form."""
    return x / (exp(x * (x * x * 0.044715 + 1.0) * (-2 * sqrt(2 / pi))) + 1.0)


def gelu_erf(target: Target, x: Value) -> Value:
    """The exact form, within 6e-7: `max(x, 0) - |x| * tail(|x|)`, with a polynomial for the tail's logarithm."""
    size = minimum(maximum(x, -x), 16.0)
    series = constant(x.type, _LOG_TAIL[-1])
    for coefficient in _LOG_TAIL[-2::-1]:
        series = target.fma(series, size, constant(x.type, coefficient))
    return relu(x) - size * softmax_weight(target, series)


def relu(x: Value) -> Value:
    return maximum(constant(x.type, 0), x)  # which keeps a NaN


def clamped_swiglu(gate: Value, up: Value) -> Value:
    """gpt-oss's."""
    limit = constant(gate.type, SWIGLU_LIMIT)
    gate, up = minimum(limit, gate), maximum(-limit, minimum(limit, up))
    return gate / (exp(gate * -SWIGLU_ALPHA) + 1.0) * (up + 1.0)


def tanh(x: Value) -> Value:
    """Its error is absolute, about 1e-7."""
    return 1.0 - 2.0 / (exp(x * 2.0) + 1.0) + x * 0.0  # the last term keeps a NaN


def two_to_the_whole(shifted: Value) -> Value:
    """2 to the power of an integer that ROUNDER has been added to."""
    return (shifted.view(I32) + 127 << 23).view(F32)


def softmax_weight(target: Target, x: Value) -> Value:
    """2 to the power `x`, for x up to 1, within 3 units in the last place. A NaN stays one."""
    shifted = x + ROUNDER
    rest, series = x - (shifted - ROUNDER), constant(x.type, log(2) ** 6 / factorial(6))
    for order in range(5, -1, -1):
        series = target.fma(series, rest, constant(x.type, log(2) ** order / factorial(order)))
    return select(x < NEGLIGIBLE, constant(x.type, 0), series * two_to_the_whole(shifted))
