"""`Matrix`: quantised weights, regrouped for this CPU's kernels."""

import operator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lanewise.compiler.targets import choose_target
from lanewise.formats import Format, find_format
from lanewise.kernels.panels.layout import find_layout
from lanewise.ops.mapped import MappedPanels, checked
from lanewise.ops.packing import pack_stack
from lanewise.ops.panels import Panels
from lanewise.ops.stack import Stack
from lanewise.runtime import Plan, aligned_bytes, as_array, source_check, thread_count


class Matrix:
    """A weight matrix, or a stack of experts' matrices. It never changes.

    Args:
        raw: uint8 `[rows, row_bytes]` or `[experts, rows, row_bytes]`, as in a GGUF file.
        format: the block format's name, such as "IQ3_S".
        layout: "compact" takes as much memory as `raw`. "expanded" takes more, and skips the codebook when multiplying.
            "mapped" takes next to none: it reads `raw` itself, which must then be left as it is.
        target: the instruction set. By default LANEWISE_TARGET, or else the best that this CPU has.
        threads: how many to pack with.
    """

    def __init__(
        self,
        raw: NDArray[np.uint8],
        format: str | Format,
        layout: str = "compact",
        *,
        target: str | None = None,
        threads: int | None = None,
    ) -> None:
        found = format if isinstance(format, Format) else find_format(format)
        raw = _check_raw(raw, found, layout)
        threads = thread_count(threads)
        blocks = raw.shape[-1] // found.block_bytes
        shape = choose_target(target), find_layout(found, layout), raw.shape[-2], blocks
        kind = MappedPanels if layout == "mapped" else Panels
        stack, size = raw if raw.ndim == 3 else raw[None], kind.size(*shape)
        memory = aligned_bytes(len(stack) * size).reshape(len(stack), size)
        check = source_check(raw)
        check()
        if layout == "mapped":
            panels: list[Panels] = []
            for own, rows in zip(memory, stack, strict=True):
                panels.append(mapped := MappedPanels(*shape, own, rows))
                mapped.pad()
        else:
            panels = [Panels(*shape, own) for own in memory]
            pack_stack(panels, stack, threads)
        check()
        self._adopt(panels, layout, stacked=raw.ndim == 3)

    def _adopt(self, stack: list[Panels], layout: str, stacked: bool) -> None:
        self._stack, self._layout, self._stacked = stack, layout, stacked

    @cached_property
    def _unscaled(self) -> Stack:
        return Stack(self._stack, [1.0] * len(self._stack))

    @property
    def shape(self) -> tuple[int, ...]:
        """`(rows, cols)`, or `(experts, rows, cols)` for a stack."""
        first = self._stack[0]
        return (len(self._stack), first.rows, first.cols) if self._stacked else (first.rows, first.cols)

    @property
    def format(self) -> str:
        return self._stack[0].layout.format.name

    @property
    def layout(self) -> str:
        return self._layout

    @property
    def target(self) -> str:
        return self._stack[0].target.name

    @property
    def nbytes(self) -> int:
        """The memory held."""
        return sum(panels.memory.nbytes for panels in self._stack)

    def __repr__(self) -> str:
        return f"<Matrix {' x '.join(map(str, self.shape))} {self.format}, {self.layout}, {self.target}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickled as GGUF's own bytes, which any CPU and any later version can read."""
        return Matrix, (self.to_bytes(), self.format, self.layout)

    def __getitem__(self, expert: int) -> Matrix:
        """One expert of a stack, sharing its memory."""
        if not self._stacked:
            raise TypeError("only a stack of experts can be indexed; for some rows of a matrix, pass `rows=`")
        if not -len(self._stack) <= operator.index(expert) < len(self._stack):
            raise IndexError(f"expert {expert} is outside a stack of {len(self._stack)}")
        matrix = object.__new__(Matrix)
        matrix._adopt([self._stack[expert]], self._layout, stacked=False)
        return matrix

    def to_bytes(self) -> NDArray[np.uint8]:
        """The `raw` that it was made from."""
        first = self._stack[0]
        raw = np.empty((len(self._stack), first.rows, first.blocks * first.layout.format.block_bytes), np.uint8)
        for panels, rows in zip(self._stack, raw, strict=True):
            panels.empty_into(rows, thread_count(None))
        return raw if self._stacked else raw[0]

    def dequantize(self, rows: slice | ArrayLike | None = None) -> NDArray[np.float32]:
        """The weights as float32: all the rows, a slice of them, or those at some indices."""
        total, cols = self._stack[0].rows, self._stack[0].cols
        wanted = range(total)[rows or slice(None)] if rows is None or isinstance(rows, slice) else rows
        if isinstance(wanted, range) and wanted.step == 1 and wanted.start in range(total) and wanted.stop <= total:
            out = np.empty((len(self._stack), len(wanted), cols), np.float32)
            steps = [p.dequantize_step(wanted.start, part) for p, part in zip(self._stack, out, strict=True) if wanted]
        else:
            indices = _check_indices(wanted, total)
            out = np.empty((len(self._stack), *indices.shape, cols), np.float32)
            steps = [
                panels.dequantize_step(row, part.reshape(-1, 1, cols)[i])
                for panels, part in zip(self._stack, out, strict=True)
                for i, row in enumerate(indices.ravel().tolist())
            ]
        checked(Plan(steps), self._stack[:1]).run(thread_count(None))
        return out if self._stacked else out[0]


def _check_raw(raw: NDArray[np.uint8], format: Format, layout: str) -> NDArray[np.uint8]:
    if isinstance(raw, bytes):
        raise TypeError("raw must be a uint8 array, not bytes: use np.frombuffer(raw, np.uint8).reshape(rows, -1)")
    raw = as_array(raw)
    if raw.dtype != np.uint8:
        raise TypeError(f"raw must have dtype uint8, not {raw.dtype}")
    if raw.ndim not in (2, 3):
        raise ValueError(f"raw must have shape [rows, row_bytes] or [experts, rows, row_bytes], not {raw.shape}")
    if raw.ndim == 3 and 0 in raw.shape[:2]:
        raise ValueError(f"a stack needs at least one expert and one row, but raw has shape {raw.shape}")
    if layout == "mapped" and not (raw[0] if raw.ndim == 3 else raw).flags.c_contiguous:
        raise ValueError("the mapped layout makes no copy, so the rows of raw must lie end to end")
    if raw.shape[-1] == 0 or raw.shape[-1] % format.block_bytes:
        raise ValueError(
            f"a row of {raw.shape[-1]} bytes is not a whole number of {format.name} blocks, "
            f"which have {format.block_bytes} bytes for {format.block} weights"
        )
    return raw if raw.strides[-1] == 1 else np.ascontiguousarray(raw)


def _check_indices(rows: ArrayLike, total: int) -> NDArray[np.int64]:
    indices = as_array(rows)
    if indices.size and indices.dtype.kind not in "iu":
        raise TypeError(f"rows must be a slice or integers, not {indices.dtype}")
    if (outside := indices[(indices < -total) | (indices >= total)]).size:
        raise ValueError(f"row {outside[0]} is outside a matrix of {total} rows")
    return indices.astype(np.int64) % max(total, 1)
