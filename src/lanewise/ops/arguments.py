"""Checks of what users pass. Kernels trust every size and pointer, so nothing may reach them unchecked."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lanewise.ops.matrix import Matrix
from lanewise.ops.panels import Panels

FLOAT32 = np.dtype(np.float32)


def check_matrix(matrix: Matrix, name: str) -> Panels:
    if not isinstance(matrix, Matrix):
        raise TypeError(f"{name} must be a lanewise.Matrix, not {type(matrix).__name__}")
    if matrix._panels is None:
        raise ValueError(f"{name} is a stack of {matrix.shape[0]} experts: pass one of them, as {name}[0]")
    return matrix._panels


def check_input(x: ArrayLike, cols: int) -> NDArray[np.float32]:
    """`x` as float32, `[..., cols]`."""
    array = x if type(x) is np.ndarray else np.asarray(x)
    if array.dtype != FLOAT32:
        if array.dtype.kind != "f":
            raise TypeError(f"x must have a floating-point dtype, not {array.dtype}")
        array = array.astype(FLOAT32, order="C")
    if array.shape[-1:] != (cols,):
        raise ValueError(f"x has shape {array.shape}, but its last axis must match the matrix's {cols} columns")
    return array


def check_rows(rows: slice, total: int) -> tuple[int, int]:
    """The first row, and how many there are."""
    if not isinstance(rows, slice):
        raise TypeError(f"rows must be a slice, not {type(rows).__name__}")
    start, stop, stride = rows.indices(total)
    if stride != 1:
        raise ValueError(f"rows must be a slice with a step of 1, not {stride}")
    return start, max(0, stop - start)


def check_out(out: NDArray[np.float32], shape: tuple[int, ...]) -> None:
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a NumPy array, not {type(out).__name__}")
    if out.dtype != FLOAT32:
        raise TypeError(f"out must have dtype float32, not {out.dtype}")
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {shape}")
    if not out.flags.writeable:
        raise ValueError("out is read-only")


def check_precision(precision: str) -> None:
    if precision != "int8":
        raise ValueError(f"unknown precision {precision!r}: the only one is 'int8'")
