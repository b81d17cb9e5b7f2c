"""NumPy arrays as the memory that kernels work on."""

import mmap
import sys
from collections.abc import Callable
from ctypes import c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lanewise.compiler import CACHE_LINE

_OBJECT_HEADER = object.__basicsize__
# Windows has no fork to be private from, and would set aside a copy's worth of its commit limit as well.
_PRIVATE = mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY
_pointer_at = c_void_p.from_address


def address(array: NDArray[Any]) -> int:
    """`array.ctypes.data` at a tenth of the cost: NumPy's ABI puts that pointer right after the object's header."""
    return _pointer_at(id(array) + _OBJECT_HEADER).value or 0


def as_array(given: Any) -> NDArray[Any]:
    """`np.asarray`, which also takes another framework's array on the CPU, without a copy."""
    speaks_only_dlpack = hasattr(given, "__dlpack__") and not hasattr(given, "__array__")
    return np.from_dlpack(given) if speaks_only_dlpack else np.asarray(given)


def owner(array: NDArray[Any]) -> object:
    """The object whose memory it views: an array, bytes or a mapped file, say."""
    source: Any = array
    while isinstance(source, np.ndarray) and source.base is not None:
        source = source.base
    return source.obj if isinstance(source, memoryview) else source


def source_check(array: NDArray[Any]) -> Callable[[], None]:
    """For a view of a model's file, a quick call that raises if the file has changed. For others, it does nothing."""
    return getattr(owner(array), "check", lambda: None)


def aligned_bytes(size: int) -> NDArray[np.uint8]:
    """Uninitialised, and starting on a cache line."""
    memory = np.empty(size + CACHE_LINE, np.uint8)
    start = -address(memory) % CACHE_LINE
    return memory[start : start + size]


def fresh_pages(size: int) -> NDArray[np.uint8]:
    """Zeros that take no memory until they are written to, in huge pages where the OS has them."""
    try:
        pages = mmap.mmap(-1, size, access=_PRIVATE)
    except TimeoutError:  # an alarm's handler raised it, though it is an OSError
        raise
    except OSError, OverflowError:
        raise MemoryError(f"cannot allocate {size:,} bytes") from None
    memory = np.frombuffer(pages, np.uint8)
    _advise(memory, "MADV_HUGEPAGE", 0, size)
    return memory


def use_small_pages(part: NDArray[np.uint8]) -> None:
    """For a contiguous part of some `fresh_pages`, before it is written to."""
    before = address(part) % mmap.PAGESIZE
    _advise(part, "MADV_NOHUGEPAGE", -before, before + part.size)


def discard(part: NDArray[np.uint8]) -> None:
    """Gives the whole pages in a contiguous part of some `fresh_pages` back to the OS."""
    skipped = -address(part) % mmap.PAGESIZE
    _advise(part, "MADV_DONTNEED", skipped, (part.size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE)


def _advise(part: NDArray[np.uint8], advice: str, offset: int, size: int) -> None:
    """Where the OS takes it."""
    pages: Any = owner(part)
    if size > 0 and hasattr(mmap, advice):
        try:
            pages.madvise(getattr(mmap, advice), address(part) - address(np.frombuffer(pages, np.uint8)) + offset, size)
        except OSError as error:
            if error.errno is None:  # not the OS's, but a signal handler's
                raise
