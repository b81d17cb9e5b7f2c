"""Kernels set their own rounding mode. Python's and NumPy's arithmetic around them would follow the caller's."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_C = ctypes.PyDLL("ucrtbase" if sys.platform == "win32" else None)
_TO_NEAREST = 0


@contextmanager
def rounding_to_nearest() -> Iterator[None]:
    callers = _C.fegetround()
    try:
        _C.fesetround(_TO_NEAREST)
        yield
    finally:
        _C.fesetround(callers)
