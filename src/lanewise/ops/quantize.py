"""`quantize`: floats to a `Matrix`."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lanewise.compiler import Target
from lanewise.compiler.targets import choose_target
from lanewise.formats import BlockFormat, Format, find_format
from lanewise.kernels import quantize as kernel
from lanewise.kernels.quantize import QUANTIZABLE
from lanewise.ops.arguments import check_input
from lanewise.ops.matrix import Matrix
from lanewise.runtime import Plan, Step, address, as_array, thread_count

QUANTIZABLE_ON_LOAD = "Q8_0", "Q4_0", "Q4_K"  # quick, and good enough with no calibration
SEARCH_WORK = 16  # for each weight
_FLOATS_AT_ONCE = 1 << 20
_LEAST_IMPORTANCE = 2.0**-20  # as a share of the most in its block


def quantize(
    array: ArrayLike,
    format: str,
    layout: str = "compact",
    *,
    importance: ArrayLike | None = None,
    target: str | None = None,
    threads: int | None = None,
) -> Matrix:
    """Quantises `[rows, cols]` or `[experts, rows, cols]`. The other options are `Matrix`'s.

    `importance` weighs each column's squared error. It is `[cols]`, or for a stack it may be `[experts, cols]`.
    """
    raw = quantized_bytes(array, check_quantizable(format), choose_target(target), thread_count(threads), importance)
    return Matrix(raw, format, layout, target=target, threads=threads)


def check_quantizable(format: str) -> BlockFormat:
    if isinstance(format, str) and format not in QUANTIZABLE:
        raise ValueError(f"cannot quantise to {format}, only to {', '.join(QUANTIZABLE)}")
    return QUANTIZABLE[find_format(format).name]


def check_quantizable_on_load(format: str) -> BlockFormat:
    if isinstance(format, str) and format not in QUANTIZABLE_ON_LOAD:
        choices = ", ".join(QUANTIZABLE_ON_LOAD)
        raise ValueError(f"cannot quantise to {format} while loading, only to {choices}: `lanewise quantize` can")
    return check_quantizable(format)


def format_to_fit(wanted: Format, cols: int, is_vocabulary: bool) -> BlockFormat | None:
    """For one of a model's matrices. The vocabulary's lose most by few bits, so they get 8; as do rows too short."""
    wishes = ["Q8_0"] if is_vocabulary else [wanted.name, "Q8_0"]
    return next((QUANTIZABLE[name] for name in wishes if cols % QUANTIZABLE[name].block == 0), None)


def quantize_in_pieces(
    floats: Callable[[slice], ArrayLike], rows: int, cols: int, format: Format, target: Target, threads: int
) -> NDArray[np.uint8]:
    """The bytes of a matrix that is never all in float32. `floats` gives some of its rows."""
    raw, step = np.empty((rows, cols // format.block * format.block_bytes), np.uint8), _FLOATS_AT_ONCE // cols + 1
    for piece in (slice(first, first + step) for first in range(0, rows, step)):
        raw[piece] = quantized_bytes(floats(piece), QUANTIZABLE[format.name], target, threads)
    return raw


def quantized_bytes(
    array: ArrayLike, format: BlockFormat, target: Target, threads: int, importance: ArrayLike | None = None
) -> NDArray[np.uint8]:
    floats = check_input(array, "array")
    if floats.ndim not in (2, 3):
        raise ValueError(f"array must have shape [rows, cols] or [experts, rows, cols], not {floats.shape}")
    blocks_in_row, rest = divmod(floats.shape[-1], format.block)
    if rest:
        raise ValueError(f"a row of {floats.shape[-1]} is not a whole number of {format.name} blocks of {format.block}")

    raw = np.empty((*floats.shape[:-1], blocks_in_row * format.block_bytes), np.uint8)
    shares = None if importance is None else _check_importance(importance, floats.shape, format.block)
    parts = [(floats, shares, raw)]
    if shares is not None and shares.ndim == 2:
        parts = list(zip(floats, shares, raw, strict=True))
    failed, steps = np.zeros(1, np.int64), []
    for part, own_shares, out in parts:
        blocks = part.size // format.block
        call = kernel.quantize.bind(
            target,
            format,
            shares is not None,
            floats=address(part),
            blocks=blocks,
            importance=0 if own_shares is None else address(own_shares),
            blocks_in_row=blocks_in_row,
            raw=address(out),
            failed=address(failed),
        )
        steps.append(Step(call, -(-blocks // target.lanes), SEARCH_WORK * format.block * target.lanes))
    Plan(steps).run(threads)
    if failed[0]:
        worst = np.unravel_index(np.argmax(np.abs(floats)), floats.shape)  # argmax counts a NaN as the largest
        raise ValueError(
            f"array{[*map(int, worst)]} is {as_array(array)[worst]:.3g}, which {format.name}'s scales cannot reach"
        )
    return raw


def _check_importance(importance: ArrayLike, shape: tuple[int, ...], block: int) -> NDArray[np.float32]:
    given = as_array(importance)
    if given.dtype.kind not in "fiub":
        raise TypeError(f"importance must be real numbers, not {given.dtype}")
    if given.shape not in (allowed := dict.fromkeys([shape[-1:], (*shape[:-2], shape[-1])])):
        raise ValueError(f"importance has shape {given.shape}, and must have {' or '.join(map(str, allowed))}")
    if not (np.isfinite(given) & (given >= 0)).all():
        raise ValueError("importance must be finite, and not negative")
    return as_shares(given.astype(np.float64), block)


def as_shares(importance: NDArray[np.floating], block: int) -> NDArray[np.float32]:
    """Of the most in each block, which keeps the search's sums in range. No column is left to chance."""
    blocks = importance.reshape(-1, block)
    most = blocks.max(axis=1, keepdims=True)
    shares = np.divide(blocks, most, out=np.ones_like(blocks), where=most > 0)
    return np.maximum(shares, _LEAST_IMPORTANCE).astype(np.float32, order="C").reshape(importance.shape)
