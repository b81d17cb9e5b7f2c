"""Files mapped into memory."""

import errno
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
        try:
            return b"" if empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            if error.errno == errno.ENOMEM:
                raise MemoryError(f"there is no room to map {path}") from None
            raise


def release(view: NDArray[np.uint8]) -> None:
    """If it is a contiguous part of a mapped file, takes it out of this process's memory until it is next used."""
    whole = view.base
    if not (isinstance(whole, np.ndarray) and isinstance(whole.base, memoryview)):
        return
    if isinstance(whole.base.obj, mmap.mmap) and whole.base.readonly and hasattr(mmap, "MADV_DONTNEED") and view.size:
        start = address(view) - address(whole)
        first = start - start % _MAPPED_TOGETHER
        whole.base.obj.madvise(mmap.MADV_DONTNEED, first, start - first + view.size + _MAPPED_TOGETHER)
