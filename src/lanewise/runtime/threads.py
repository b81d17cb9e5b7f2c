"""How many threads a call uses."""

import operator
import os
from functools import cache

from lanewise.runtime.machine import usable_cores

MAX_THREADS = 1024


@cache
def _default_count() -> int:
    if setting := os.environ.get("LANEWISE_THREADS"):
        if not (setting.strip().isdecimal() and 1 <= int(setting) <= MAX_THREADS):
            raise ValueError(f"LANEWISE_THREADS must be a whole number from 1 to {MAX_THREADS}, not {setting!r}")
        return int(setting)
    return min(usable_cores(), MAX_THREADS)


def thread_count(requested: int | None) -> int:
    if requested is None:
        return _default_count()
    try:
        count = operator.index(requested)
    except TypeError:
        raise TypeError(f"threads must be an integer, not {type(requested).__name__}") from None
    if not 1 <= count <= MAX_THREADS:
        raise ValueError(f"threads must be from 1 to {MAX_THREADS}, not {count}")
    return count
