"""Functions of one number in decimal arithmetic: the C library's vary by platform."""

from decimal import Context, Decimal

_DECIMAL = Context(prec=20, traps=[])


def logarithm(x: float) -> float:
    return float(_DECIMAL.ln(Decimal.from_float(x)))


def exponential(x: float) -> float:
    return float(_DECIMAL.exp(Decimal.from_float(x)))
