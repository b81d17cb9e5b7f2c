"""`quantize`: floats to a `Matrix`."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lanewise.compiler import Target
from lanewise.compiler.targets import choose_target
from lanewise.formats import FORMATS, Format, find_format
from lanewise.kernels import quantize as kernel
from lanewise.ops.arguments import check_input
from lanewise.ops.matrix import Matrix
from lanewise.runtime import Plan, Step, address, as_array, thread_count

_WORK = 16  # for each weight
_FLOATS_AT_ONCE = 1 << 20


def quantize(
    array: ArrayLike, format: str, layout: str = "compact", *, target: str | None = None, threads: int | None = None
) -> Matrix:
    """Quantises `[rows, cols]` or `[experts, rows, cols]` to Q8_0, Q4_0 or Q4_K. The other options are `Matrix`'s."""
    raw = _quantized_bytes(array, check_quantizable(format), choose_target(target), thread_count(threads))
    return Matrix(raw, format, layout, target=target, threads=threads)


def check_quantizable(format: str) -> Format:
    if isinstance(format, str) and format not in kernel.QUANTIZERS:
        raise ValueError(f"cannot quantise to {format}, only to {', '.join(kernel.QUANTIZERS)}")
    return find_format(format)


def format_to_fit(wanted: Format, cols: int, is_vocabulary: bool) -> Format | None:
    """For one of a model's matrices. The vocabulary's lose most by few bits, so they get 8; as do rows too short."""
    wishes = [FORMATS["Q8_0"]] if is_vocabulary else [wanted, FORMATS["Q8_0"]]
    return next((format for format in wishes if cols % format.block == 0), None)


def quantize_in_pieces(
    floats: Callable[[slice], ArrayLike], rows: int, cols: int, format: Format, target: Target, threads: int
) -> NDArray[np.uint8]:
    """The bytes of a matrix that is never all in float32. `floats` gives some of its rows."""
    raw, step = np.empty((rows, cols // format.block * format.block_bytes), np.uint8), _FLOATS_AT_ONCE // cols + 1
    for piece in (slice(first, first + step) for first in range(0, rows, step)):
        raw[piece] = _quantized_bytes(floats(piece), format, target, threads)
    return raw


def _quantized_bytes(array: ArrayLike, found: Format, chosen: Target, threads: int) -> NDArray[np.uint8]:
    floats, format = check_input(array, "array"), found.name
    if floats.ndim not in (2, 3):
        raise ValueError(f"array must have shape [rows, cols] or [experts, rows, cols], not {floats.shape}")
    if floats.shape[-1] % found.block:
        raise ValueError(f"a row of {floats.shape[-1]} is not a whole number of {format} blocks of {found.block}")

    raw = np.empty((*floats.shape[:-1], floats.shape[-1] // found.block * found.block_bytes), np.uint8)
    blocks, failed = floats.size // found.block, np.zeros(1, np.int64)
    call = kernel.quantize.bind(
        chosen, found, floats=address(floats), blocks=blocks, raw=address(raw), failed=address(failed)
    )
    Plan([Step(call, -(-blocks // chosen.lanes), _WORK * found.block * chosen.lanes)]).run(threads)
    if failed[0]:
        worst = np.unravel_index(np.argmax(np.abs(floats)), floats.shape)  # argmax counts a NaN as the largest
        raise ValueError(
            f"array{[*map(int, worst)]} is {as_array(array)[worst]:.3g}, which {format}'s float16 scales cannot reach"
        )
    return raw
