"""Memory: outputs have canaries round them, and inputs touch pages that end the process if they are read."""

import ctypes
import mmap
import sys
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lanewise.compiler import Target
from lanewise.formats import Format
from lanewise.gates.catalogue import routes
from lanewise.gates.verify.parity import activations
from lanewise.gates.verify.report import Report
from lanewise.gates.weights import random_weights
from lanewise.ops.arguments import check_matrix
from lanewise.ops.linear import linear, swiglu
from lanewise.ops.matrix import Matrix
from lanewise.ops.precisions import precisions_of

_CANARY = np.float32(-1234.5)
_MARGIN = 64
_PAGE_NOACCESS = 1
_SHAPES = (1, 3), (7, 3), (9, 3), (16, 3), (37, 3)  # rows, and blocks in each
_FLOAT_SHAPES = *_SHAPES, (7, 35), (16, 64), (16, 99), (37, 224)  # floats are read in tiles, and then singly


def _forbid(address: int) -> None:
    page, size = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        done = ctypes.windll.kernel32.VirtualProtect(page, size, _PAGE_NOACCESS, ctypes.byref(ctypes.c_ulong()))
    else:
        done = ctypes.CDLL(None).mprotect(page, size, 0) == 0
    if not done:
        raise OSError("the OS would not make a guard page")


def guarded(array: NDArray[Any], at_end: bool = True) -> NDArray[Any]:
    """A copy that ends just before a guard page, or starts just after one."""
    room = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    for offset in (0, mmap.PAGESIZE + room):
        _forbid(pages.ctypes.data + offset)
    copy = (
        pages[mmap.PAGESIZE + (room - array.nbytes) * at_end :][: array.nbytes].view(array.dtype).reshape(array.shape)
    )
    copy[...] = array
    return copy


def check(format: Format, targets: Sequence[Target], seed: int) -> Report:
    report, rng = Report("memory", format.name), np.random.default_rng(seed)
    shapes = _FLOAT_SHAPES if format.block == 1 else _SHAPES
    for (target, layout), (rows, blocks), at_end in product(routes(format, targets), shapes, (True, False)):
        cols = blocks * format.block
        raw = guarded(random_weights(format.name, rows, cols, rng).raw, at_end)
        w = Matrix(raw, format.name, layout, target=target.name)
        packed = check_matrix(w, "w")
        packed.place(guarded(packed.memory, at_end))  # kernels read ahead in it
        where = f"{rows} rows on {target.name}, {layout}"
        report.expect(np.array_equal(w.to_bytes(), raw) and w.dequantize().shape == (rows, cols), f"unpacking {where}")
        for precision, tokens, gated in product(precisions_of(format), (1, 2, 11), (False, True)):
            x, first = guarded(activations(tokens, cols, rng), at_end), rows // 3 * gated
            padded = np.full(tokens * (rows - first) + 2 * _MARGIN, _CANARY)
            out = padded[_MARGIN:-_MARGIN].reshape(tokens, -1)
            options = slice(first, rows), out, 7, precision
            result = swiglu(x, w, w, *options) if gated else linear(x, w, *options)
            intact = (padded[:_MARGIN] == _CANARY).all() and (padded[-_MARGIN:] == _CANARY).all()
            fault = "left a row out" if intact else "wrote outside its output"
            report.expect(intact and (result != _CANARY).all(), f"{precision} on {tokens} tokens, {where}, {fault}")
    return report
