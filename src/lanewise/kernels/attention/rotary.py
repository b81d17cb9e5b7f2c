"""Rotary positions."""

from math import factorial, pi

from lanewise.compiler import F32, F64, Float, Kernel, Pointer, Target, Value, loop, pieces
from lanewise.kernels.tokens import Token

_ROUNDER = 1.5 * 2**52


def _sine(turns: Value) -> Value:
    """Of float64 turns, within 1e-9."""
    angle = (turns - (turns + _ROUNDER - _ROUNDER)) * (2 * pi)
    square, series = angle * angle, angle * 0.0
    for order in range(21, 0, -2):
        series = series * square + (-1) ** (order // 2) / factorial(order)
    return series * angle


@Kernel
def rotations(
    target: Target,
    pairs: int,
    *,
    begin: Value,
    end: Value,
    tokens: Pointer,
    frequencies: Pointer,
    magnitude: Float,
    out: Pointer,
) -> None:
    """An item is a token, which gets each pair's cosine, then each sine. A frequency is float64 turns a position."""
    for index in loop(begin, end):
        position = Token.load(tokens, index).position.to(F64)
        for first, length in pieces(pairs, 4):
            turns = (frequencies + 8 * first).load(F64[length]) * position
            for half, phase in enumerate((0.25, 0.0)):
                (out + 4 * ((2 * index + half) * pairs + first)).store(_sine(turns + phase).to(F32) * magnitude)


def rotate(size: int, interleaved: bool, head: Pointer, rotation: Pointer, scale: Value | float) -> None:
    """In place. A dimension's partner is next to it with `interleaved`, and otherwise half a head away."""
    for first, length in pieces(size // 2, 8):
        cosine, sine = ((rotation + 4 * (half * size // 2 + first)).load(F32[length]) for half in range(2))
        if interleaved:
            both = (head + 8 * first).load(F32[2 * length])
            x, y = (both.shuffle(range(parity, 2 * length, 2)) for parity in range(2))
        else:
            x, y = ((head + 4 * (half * size // 2 + first)).load(F32[length]) for half in range(2))
        x, y = (x * cosine - y * sine) * scale, (x * sine + y * cosine) * scale
        if interleaved and length > 1:
            (head + 8 * first).store(x.shuffle((i // 2 + i % 2 * length for i in range(2 * length)), y))
        else:
            place, apart = (head + 8 * first, 4) if interleaved else (head + 4 * first, 2 * size)
            place.store(x)
            (place + apart).store(y)
