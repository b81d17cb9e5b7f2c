"""Exact arithmetic for the tests."""

from fractions import Fraction

import numpy as np


def round_to_float32(exact: Fraction):
    """Rounded once. Going through float64 would round twice."""
    near = np.float32(float(exact))
    candidates = [np.nextafter(near, np.float32(-np.inf)), near, np.nextafter(near, np.float32(np.inf))]
    return min(candidates, key=lambda c: (abs(Fraction(float(c)) - exact), int(c.view(np.uint32)) % 2))
