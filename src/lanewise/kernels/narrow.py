"""float64 to float32."""

from lanewise.compiler import F32, F64, Kernel, Pointer, Target, Value, in_batches


@Kernel
def narrow(target: Target, *, begin: Value, end: Value, doubles: Pointer, out: Pointer) -> None:
    """An item is a number. NumPy's own conversion would follow the caller's rounding and flush-to-zero modes."""
    for batch in in_batches(end - begin, target.lanes):
        first = begin + batch[0]
        (out + 4 * first).store((doubles + 8 * first).load(F64[len(batch)]).to(F32))
