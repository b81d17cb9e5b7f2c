"""`linear` and `swiglu`."""

from functools import cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lanewise.compiler import Target
from lanewise.kernels import swiglu as swiglu_kernel
from lanewise.kernels.multiply import MAX_TOKENS
from lanewise.kernels.quantize import RECORD_SIZE, quantize
from lanewise.ops.arguments import FLOAT32, check_input, check_matrix, check_out, check_precision, check_rows
from lanewise.ops.matrix import Matrix
from lanewise.ops.panels import Panels
from lanewise.runtime import address, run, step, thread_count

_QUANTIZE_WORK = 2048


def linear(
    x: ArrayLike,
    w: Matrix,
    rows: slice | None = None,
    out: NDArray[np.float32] | None = None,
    threads: int | None = None,
    precision: str | None = None,
) -> NDArray[np.float32]:
    """`x @ w.T`: from `[..., cols]` to float32 `[..., rows]`.

    Args:
        x: floating-point activations, with any strides.
        w: the weights.
        rows: a slice of the matrix's rows, to compute only those outputs.
        out: a float32 array to write the result to. It may overlap `x`.
        threads: the most to use. By default LANEWISE_THREADS, or else the usable cores.
        precision: "int8", the default: activations are rounded to 8 bits, with a scale for each block.
    """
    return _project(x, check_matrix(w, "w"), None, rows, out, threads, precision)


def swiglu(
    x: ArrayLike,
    gate: Matrix,
    up: Matrix,
    rows: slice | None = None,
    out: NDArray[np.float32] | None = None,
    threads: int | None = None,
    precision: str | None = None,
) -> NDArray[np.float32]:
    """`silu(x @ gate.T) * (x @ up.T)` in one pass, with the options of `linear`. The two formats may differ."""
    first, second = check_matrix(gate, "gate"), check_matrix(up, "up")
    if first.rows != second.rows or first.cols != second.cols:
        raise ValueError(f"gate has shape {gate.shape} and up has shape {up.shape}, but they must be equal")
    if first.target is not second.target:
        raise ValueError(f"gate is packed for the target {gate.target} and up for {up.target}, but they must be equal")
    return _project(x, first, second, rows, out, threads, precision)


@cache
def _quantizer(target: Target) -> int:
    return quantize.address(target)


def _project(
    x: ArrayLike,
    w: Panels,
    up: Panels | None,
    rows: slice | None,
    out: NDArray[np.float32] | None,
    threads: int | None,
    precision: str | None,
) -> NDArray[np.float32]:
    x, threads = check_input(x, w.cols), thread_count(threads)
    first_row, row_count = (0, w.rows) if rows is None else check_rows(rows, w.rows)
    if precision is not None:
        check_precision(precision)
    shape, tokens = (*x.shape[:-1], row_count), x.size // w.cols
    if out is None:
        result = np.empty(shape, FLOAT32)
    else:
        check_out(out, shape)
        # A tile's input is all read before its output is written, so only several tiles can be hurt by an overlap.
        direct = out.flags.c_contiguous and (tokens <= MAX_TOKENS or not np.may_share_memory(x, out))
        result = out if direct else np.empty(shape, FLOAT32)
    if not x.flags.c_contiguous:
        x = np.ascontiguousarray(x)

    if tokens and row_count:
        blocks, x_stride, out_stride = w.blocks, 4 * w.cols, 4 * row_count
        tiles = (tokens + MAX_TOKENS - 1) // MAX_TOKENS
        workspace = np.empty((tokens // tiles + 1) * blocks * RECORD_SIZE + 64, np.uint8)
        records, source, destination = address(workspace) + 63 & -64, address(x), address(result)
        begin, end = first_row // w.lanes, (first_row + row_count - 1) // w.lanes + 1
        while tiles:
            count = tokens // tiles
            steps = step(_quantizer(w.target), 0, count * blocks, _QUANTIZE_WORK, source, x_stride, count, records)
            work, shared = w.panel_size * (count + 1), (blocks, records, count, destination, out_stride, first_row, row_count)
            if up is None:
                steps += step(w.multiplier(count), begin, end, work, w.body, w.halves, *shared)
            else:
                both = w.multiplier(count), w.body, w.halves, up.multiplier(count), up.body, up.halves
                steps += step(swiglu_kernel.swiglu.address(w.target), begin, end, 2 * work, *both, *shared)
            run(steps, threads)
            source, destination = source + count * x_stride, destination + count * out_stride
            tokens, tiles = tokens - count, tiles - 1
    if out is None or result is out:
        return result
    out[...] = result
    return out
