"""`linear` and `swiglu`."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lanewise.ops.arguments import FLOAT32, check_columns, check_input, check_matrix, check_out, check_rows
from lanewise.ops.matrix import Matrix
from lanewise.ops.panels import Panels
from lanewise.ops.precisions import check_precision, choose_precision, fixed_planes
from lanewise.ops.projection import Factor, Projection
from lanewise.runtime import address, thread_count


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
        precision: "int8" rounds activations to 8 bits, with a scale for each block, and is the default for block
            formats. "float" is float32 throughout. "fixed", for Q4_K, is exact arithmetic on multiples of 1/1024.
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


def _project(
    x: ArrayLike,
    w: Panels,
    up: Panels | None,
    rows: slice | None,
    out: NDArray[np.float32] | None,
    threads: int | None,
    precision: str | None,
) -> NDArray[np.float32]:
    x, threads = check_input(x), thread_count(threads)
    wanted = w.all_rows if rows is None else check_rows(rows, w.rows)
    matrices, planes = [w] if up is None else [w, up], 0
    if precision is not None:
        for matrix in matrices:
            check_precision(matrix.layout.format, precision)
        if precision == "fixed":
            check_columns(x, w.cols)
            planes = fixed_planes(x, matrices, threads)
    key = x.shape, wanted, up and up.serial, precision, planes
    if (projection := w.plans.get(key)) is None:
        check_columns(x, w.cols)
        factors = [Factor(matrix, choose_precision(matrix, precision, planes)) for matrix in matrices]
        projection = w.remember(key, Projection(factors, x.shape, wanted))

    if (
        out is not None
        and check_out(out, projection.shape)
        and (projection.allows_overlap or not np.may_share_memory(x, out))
    ):
        result = out
    else:
        result = np.empty(projection.shape, FLOAT32)
    projection.plan.run(threads, address(x), address(result))
    if out is None or result is out:
        return result
    out[...] = result
    return out
