"""Stores a panel's results, of which only some rows may be wanted."""

from lanewise.compiler import F32, Array, Pointer, Value, loop, maximum, minimum, when


def store_rows(results: Value, out: Pointer, first: Value, rows: Value) -> None:
    """Lane i goes to `out[first + i]`, if that index is from 0 up to `rows`. At least one must be."""
    lanes = results.type.length
    whole = (first >= 0) & (first + lanes <= rows)
    with when(whole):
        (out + first * 4).store(results)
    with when(~whole):
        spilled = Array.of([results])
        for row in loop(maximum(first, 0), minimum(first + lanes, rows)):
            (out + row * 4).store((spilled.start + (row - first) * 4).load(F32))
