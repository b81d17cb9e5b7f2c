"""Files mapped into memory, and what keeps a write to one from becoming wrong numbers or a crash."""

import errno
import mmap
import os
import threading
import weakref
from pathlib import Path
from typing import Self

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from lanewise.files.errors import ModelFileError
from lanewise.runtime import address, owner

_READ_AT_ONCE = 1 << 30  # macOS refuses 2 GiB


class MappedFile(mmap.mmap):
    """It follows the file and not its name, so renaming, replacing or deleting that is harmless."""

    def __new__(cls, path: Path, descriptor: int, opened: os.stat_result) -> Self:
        return super().__new__(cls, descriptor, opened.st_size, access=mmap.ACCESS_READ)

    def __init__(self, path: Path, descriptor: int, opened: os.stat_result) -> None:
        self.path, self._opened, self._descriptor = path, opened, os.dup(descriptor)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self.start = address(np.frombuffer(self, np.uint8))
        self._seeking = threading.Lock()

    def check(self) -> None:
        """Raises if the file has been written to since it was mapped. It takes about a microsecond."""
        now = os.fstat(self._descriptor)
        if now.st_size < self._opened.st_size:
            raise self._changed("cut short")
        if now.st_size > self._opened.st_size or now.st_mtime_ns != self._opened.st_mtime_ns:
            raise self._changed("overwritten")

    def _changed(self, how: str) -> ModelFileError:
        return ModelFileError(
            f"{self.path} has changed: it was {how} while in use. Load it again. "
            "To replace a file that is in use, write a new one and rename it over the old"
        )

    def span(self, view: NDArray[np.uint8]) -> range:
        """The offsets from a view's first byte to its last."""
        low, high = (address(view), address(view) + view.nbytes) if view.flags.c_contiguous else byte_bounds(view)
        return range(low - self.start, high - self.start)

    def read_into(self, buffer: NDArray[np.uint8], offset: int) -> None:
        """By ordinary reads, which come up short where touching the mapping would end the process."""
        while buffer.size:
            count = self._read_some(buffer[:_READ_AT_ONCE].data, offset)
            if not count:
                raise self._changed("cut short")
            buffer, offset = buffer[count:], offset + count
        self.check()

    def _read_some(self, buffer: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._descriptor, [buffer], offset)
        with self._seeking, open(self._descriptor, "rb", buffering=0, closefd=False) as file:
            file.seek(offset)
            return file.readinto(buffer)


def map_file(path: Path) -> MappedFile | bytes:
    with path.open("rb") as file:
        opened = os.fstat(file.fileno())
        try:
            return MappedFile(path, file.fileno(), opened) if opened.st_size else b""  # which cannot be mapped
        except ValueError:
            raise ModelFileError(f"{path} has changed: it was cut short while it was opened") from None
        except OSError as error:
            if error.errno == errno.ENOMEM:
                raise MemoryError(f"there is no room to map {path}") from None
            raise


def mapped_file_of(view: NDArray[np.uint8]) -> MappedFile | None:
    source = owner(view)
    return source if isinstance(source, MappedFile) else None


def read(view: NDArray[np.uint8], buffer: NDArray[np.uint8] | None = None) -> NDArray[np.uint8]:
    """A checked copy of a view of a mapped file, made without the GIL. Any other array is returned as it is.

    The copy lies at the start of `buffer`, if that is given and has room.
    """
    file = mapped_file_of(view)
    if file is None or not view.size:
        return view
    span = file.span(view)
    if buffer is None or buffer.size < len(span):
        buffer = np.empty(len(span), np.uint8)
    file.read_into(buffer[: len(span)], span.start)
    return np.ndarray(view.shape, view.dtype, buffer, address(view) - file.start - span.start, view.strides)


def read_ahead(view: NDArray[np.uint8]) -> None:
    """If it is part of a mapped file, asks the OS to start fetching it from the disk."""
    file = mapped_file_of(view)
    if file is not None and view.size and hasattr(mmap, "MADV_WILLNEED"):
        span = file.span(view)
        first = span.start - span.start % mmap.PAGESIZE
        file.madvise(mmap.MADV_WILLNEED, first, span.stop - first)
