"""`linear` and `swiglu`."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lanewise.ops.arguments import FLOAT32, Shape, check_columns, check_input, check_matrix, check_out, check_rows
from lanewise.ops.mapped import checked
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
    return _project(x, check_matrix(gate, "gate"), check_matrix(up, "up"), rows, out, threads, precision)


def find_projection(
    x_shape: Shape,
    w: Panels,
    up: Panels | None,
    rows: range,
    precision: str | None,
    planes: int = 0,
    scales: tuple[float, float] = (1.0, 1.0),
) -> Projection:
    """Checked and recorded on the first call with these arguments. With `up`, `w` is a gate."""
    key = x_shape, rows, up and up.serial, precision, planes, scales
    if (projection := w.plans.get(key)) is None:
        check_columns(x_shape, w.cols)
        if up and (w.rows, w.cols) != (up.rows, up.cols):
            raise ValueError(
                f"gate has shape {w.rows, w.cols} and up has shape {up.rows, up.cols}, but they must be equal"
            )
        if up and w.target is not up.target:
            raise ValueError(
                f"gate is packed for the target {w.target.name} and up for {up.target.name}, but they must be equal"
            )
        pairs = zip((w, up), scales, strict=True)
        factors = [Factor(each, choose_precision(each, precision, planes), scale) for each, scale in pairs if each]
        projection = Projection(factors, x_shape, rows)
        projection.plan = checked(projection.plan, [w, up])
        w.remember(key, projection)
    return projection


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
    planes = 0
    if precision is not None:
        for matrix in (matrices := [w] if up is None else [w, up]):
            check_precision(matrix.layout.format, precision)
        if precision == "fixed":
            check_columns(x.shape, w.cols)
            planes = fixed_planes(x, matrices, threads)
    projection = find_projection(x.shape, w, up, wanted, precision, planes)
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
