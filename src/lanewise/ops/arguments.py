"""Checks of what users pass. Kernels trust every size and pointer, so nothing may reach them unchecked."""

from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lanewise.compiler.targets import PORTABLE
from lanewise.kernels.narrow import narrow
from lanewise.ops.matrix import Matrix
from lanewise.ops.panels import Panels
from lanewise.ops.stack import Stack
from lanewise.runtime import Input, Plan, Step, address, as_array

Shape = tuple[int, ...]
FLOAT32 = np.dtype(np.float32)


def check_matrix(matrix: Matrix, name: str) -> Panels:
    if not isinstance(matrix, Matrix):
        raise TypeError(f"{name} must be a lanewise.Matrix, not {type(matrix).__name__}")
    if matrix._stacked:
        raise ValueError(f"{name} is a stack of {matrix.shape[0]} experts: pass one of them, as {name}[0]")
    return matrix._stack[0]


def check_stack(matrix: Matrix, name: str) -> Stack:
    if not isinstance(matrix, Matrix):
        raise TypeError(f"{name} must be a lanewise.Matrix, not {type(matrix).__name__}")
    if not matrix._stacked:
        raise ValueError(f"{name} must be a stack of experts, [experts, rows, cols], but it has shape {matrix.shape}")
    return matrix._unscaled


def check_columns(x_shape: Shape, cols: int) -> None:
    if x_shape[-1:] != (cols,):
        raise ValueError(f"x has shape {tuple(x_shape)}, but its last axis must match the matrix's {cols} columns")


def check_input(x: ArrayLike, name: str = "x") -> NDArray[np.float32]:
    """`x` as contiguous float32."""
    if type(x) is np.ndarray and x.dtype is FLOAT32 and x.flags.c_contiguous:
        return x
    array = as_array(x)
    if array.dtype.kind != "f":
        raise TypeError(f"{name} must have a floating-point dtype, not {array.dtype}")
    if array.itemsize <= FLOAT32.itemsize:
        return np.asarray(array, FLOAT32, order="C")
    doubles, floats = np.asarray(array, np.float64, order="C"), np.empty(array.shape, FLOAT32)
    _narrowing(array.size).run(1, address(doubles), address(floats))
    return floats


@lru_cache(maxsize=256)
def _narrowing(size: int) -> Plan:
    return Plan([Step(narrow.bind(PORTABLE, doubles=Input(0), out=Input(1)), size, 12)], inputs=2)


def check_rows(rows: slice, total: int) -> range:
    if not isinstance(rows, slice):
        raise TypeError(f"rows must be a slice, not {type(rows).__name__}")
    wanted = range(total)[rows]
    if wanted.step != 1:
        raise ValueError(f"rows must be a slice with a step of 1, not {wanted.step}")
    return wanted


def check_out(out: NDArray[np.float32], shape: Shape) -> bool:
    """Returns whether a kernel can write straight into it."""
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a NumPy array, not {type(out).__name__}")
    if out.dtype != FLOAT32:
        raise TypeError(f"out must have dtype float32, not {out.dtype}")
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {shape}")
    flags = out.flags
    if not flags.writeable:
        raise ValueError("out is read-only")
    return flags.c_contiguous
