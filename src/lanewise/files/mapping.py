"""Files mapped into memory."""

import mmap
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lanewise.runtime import address

_MAPPED_TOGETHER = 2 << 20  # touching a page can bring in this much around it


def map_file(path: Path) -> mmap.mmap | bytes:
    with path.open("rb") as file:
        empty = os.fstat(file.fileno()).st_size == 0  # which cannot be mapped
        return b"" if empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def release(view: NDArray[np.uint8]) -> None:
    """Takes a contiguous part of a mapped file out of this process's memory. It is read again if it is used again."""
    whole = view.base
    assert isinstance(whole, np.ndarray) and isinstance(whole.base, memoryview)
    assert isinstance(whole.base.obj, mmap.mmap)
    if hasattr(mmap, "MADV_DONTNEED") and view.size:
        start = address(view) - address(whole)
        first = start - start % _MAPPED_TOGETHER
        whole.base.obj.madvise(mmap.MADV_DONTNEED, first, start - first + view.size + _MAPPED_TOGETHER)
