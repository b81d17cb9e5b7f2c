"""The file that is being written, under another name until it is whole."""

import os
import shutil
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from math import prod
from pathlib import Path
from secrets import token_hex
from typing import IO

import numpy as np

from lanewise.engine.loading.checkpoint import read_gguf
from lanewise.files.mapping import mapped_file_of
from lanewise.files.stored import Derived, Stored
from lanewise.quantizer.journal import Journal
from lanewise.quantizer.machine import Bytes


class Output:
    """Its tensors are written in any order. Each is in the journal once it is on the disk."""

    def __init__(self, file: IO[bytes], header: bytes, offsets: Mapping[str, int], size: int, journal: Journal) -> None:
        self._file, self._offsets, self._journal = file, offsets, journal
        if file.read(len(header)) != header or file.seek(0, os.SEEK_END) != size:  # it is new, or has been spoilt
            journal.record({"file": token_hex(8)})  # so that nothing counts as written
            file.truncate(0)
            file.seek(0)
            file.write(header)
            file.truncate(size)
            file.flush()
        self._prefix = journal.once("file", lambda: token_hex(8))
        self._places: dict[str, tuple[list[int], tuple[int, ...]]] = {}

    def has(self, name: str) -> bool:
        return f"{self._prefix} {name}" in self._journal

    def write_tensor(self, name: str, slabs: Iterable[Bytes]) -> None:
        """By its name in the file."""
        self._file.seek(self._offsets[name])
        for slab in slabs:
            self._file.write(np.ascontiguousarray(slab).data)
        self._finish([name])

    def locate(self, path: Path, names: Collection[str], tensors: Mapping[str, Stored]) -> dict[str, str]:
        """A model's matrices may be parts of a file's `tensors`. Returns those that make up whole ones as they are.

        Each is given with its tensor's name.
        """
        as_run = read_gguf(path).tensors
        direct = {name: as_run[name] for name in names if not isinstance(as_run[name].parts, Derived)}
        covered = Counter[str]()
        for matrix in direct.values():
            covered[matrix.name] += prod(matrix.shape)
        for name, matrix in direct.items():
            if covered[matrix.name] == prod(tensors[matrix.name].shape) and (file := mapped_file_of(matrix.origin)):
                self._places[name] = [file.span(part).start for part in matrix.parts], matrix.origin.shape
        return {name: direct[name].name for name in self._places}

    def write_matrices(self, matrices: Mapping[str, Bytes]) -> None:
        """By the names that `locate` gave."""
        for name, parts in matrices.items():
            for offset, part in zip(self._places[name][0], parts, strict=True):
                self._file.seek(offset)
                self._file.write(part.data)
        self._finish(matrices)

    def read_matrix(self, name: str) -> Bytes:
        offsets, shape = self._places[name]
        parts = np.empty((len(offsets), *shape), np.uint8)
        for offset, part in zip(offsets, parts, strict=True):
            self._file.seek(offset)
            self._file.readinto(part.data)  # type: ignore[attr-defined]
        return parts

    def _finish(self, names: Iterable[str]) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        self._journal.record({f"{self._prefix} {name}": True for name in names})


def beside(output: Path, suffix: str) -> Path:
    return output.with_name(f"{output.name}.{suffix}")


def check_writable(output: Path, inputs: Collection[Path], size: int) -> None:
    """`size` is the most that it will take."""
    if not output.parent.is_dir():
        raise ValueError(f"cannot write {output}: there is no folder {output.parent}")
    partial = beside(output, "partial")
    for path in filter(Path.exists, [output, partial]):
        if not path.is_file():
            raise ValueError(f"cannot write {path}: it is not a file")
        if any(map(path.samefile, inputs)):
            raise ValueError(f"{path} is an input, and is never overwritten: choose another name")
        with path.open("rb") as file:
            if file.read(4) not in (b"GGUF", b""):
                raise ValueError(f"{path} is there already and is no GGUF file, so it is not overwritten")
    held = getattr(status := partial.stat(), "st_blocks", status.st_size // 512) * 512 if partial.exists() else 0
    if size - held > (free := shutil.disk_usage(output.parent).free):
        raise OSError(f"there is no room for {output}: it needs {size - held:,} bytes, and the disk has {free:,}")
