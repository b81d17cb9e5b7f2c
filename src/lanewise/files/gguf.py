"""`open_gguf`: a GGUF file, mapped into memory."""

import os
from bisect import bisect_right
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lanewise.files.errors import ModelFileError
from lanewise.files.gguf_header import Header, parse_header
from lanewise.files.mapping import MappedFile, map_file, read
from lanewise.files.tensor_types import TENSOR_TYPES, TYPE_IDS
from lanewise.formats import FORMATS
from lanewise.ops.matrix import Matrix
from lanewise.runtime import source_check

DEFAULT_ALIGNMENT = 32
_USUAL_HEADER = 16 << 20  # room for a vocabulary of 260,000 tokens, with its merges
_FIRST_CONTESTED_TYPE = 40  # from here on, forks of llama.cpp give the same ids other layouts


@dataclass(frozen=True)
class Tensor:
    name: str
    format: str  # such as "IQ3_S"; "type 137" where lanewise does not know it
    shape: tuple[int, ...]  # in values, outermost axis first
    offset: int  # from the start of the file
    nbytes: int
    problem: str | None = None  # why it cannot be read


class GGUFFile:
    """Only its start is read when it opens. A tensor's pages are read when they are used."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        data = map_file(self.path)
        self._bytes: NDArray[np.uint8] | None = np.frombuffer(data, np.uint8)
        start = read(self._bytes[:_USUAL_HEADER]).tobytes()
        try:
            header = _parse(start, data)
            tensors = _locate_tensors(header, len(data))
        except ModelFileError as error:
            raise ModelFileError(f"cannot open {self.path}: {error}") from None
        self.version, self._header_size = header.version, header.size
        self.metadata: Mapping[str, Any] = MappingProxyType(header.metadata)
        self.metadata_types: Mapping[str, tuple[int, ...]] = MappingProxyType(header.types)
        self.tensors: Mapping[str, Tensor] = MappingProxyType(tensors)

    def __repr__(self) -> str:
        return f"<GGUFFile {str(self.path)!r}, {len(self.tensors)} tensors>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Arrays and matrices already taken stay valid: the mapping ends with the last array that views it."""
        self._bytes = None

    def _open_bytes(self) -> NDArray[np.uint8]:
        if self._bytes is None:
            raise ValueError(f"{self.path} is closed")
        source_check(self._bytes)()
        return self._bytes

    def header(self) -> bytes:
        """The file up to the tensors' data."""
        return read(self._open_bytes()[: self._header_size]).tobytes()

    def raw(self, name: str) -> NDArray[np.uint8]:
        """A read-only view of a tensor's bytes: `[..., rows, row_bytes]`."""
        data = self._open_bytes()
        if name not in self.tensors:
            raise ValueError(f"{self.path} has no tensor named {name!r}")
        tensor = self.tensors[name]
        if tensor.problem:
            raise ModelFileError(f"the tensor {name!r} of {self.path} {tensor.problem}")
        type, (*outer, cols) = TENSOR_TYPES[TYPE_IDS[tensor.format]], tensor.shape
        return data[tensor.offset :][: tensor.nbytes].reshape(*outer, cols // type.block * type.block_bytes)

    def array(self, name: str) -> NDArray[Any]:
        """A read-only view of a tensor whose type NumPy has, such as F32."""
        raw, format = self.raw(name), self.tensors[name].format
        if (dtype := TENSOR_TYPES[TYPE_IDS[format]].dtype) is None:
            raise ValueError(f"the tensor {name!r} is {format}, which NumPy has no dtype for: use `matrix` or `raw`")
        return raw.view(dtype)

    def matrix(self, name: str, layout: str = "compact", *, target: str | None = None) -> Matrix:
        """A tensor packed for the kernels. Only a mapped one reads the file afterwards."""
        raw, tensor = self.raw(name), self.tensors[name]
        if tensor.format not in FORMATS:
            raise ModelFileError(
                f"the tensor {name!r} of {self.path} is {tensor.format}, and there are kernels for {', '.join(FORMATS)}"
            )
        if raw.ndim not in (2, 3):
            raise ValueError(f"the tensor {name!r} has shape {tensor.shape}, so it is not a matrix or a stack of them")
        return Matrix(raw if layout == "mapped" else read(raw), tensor.format, layout, target=target)


def open_gguf(path: str | os.PathLike[str]) -> GGUFFile:
    """Opens a GGUF file of version 2 or 3. A bad one raises `ModelFileError`."""
    return GGUFFile(path)


def _parse(start: bytes, whole: MappedFile | bytes) -> Header:
    """From the copy of the file's start if that will do: nobody can cut it short."""
    with suppress(ModelFileError):
        return parse_header(start)
    return parse_header(start if len(start) == len(whole) else whole)


def _locate_tensors(header: Header, file_size: int) -> dict[str, Tensor]:
    alignment = header.metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment & alignment - 1:
        raise ModelFileError(f"its general.alignment is {alignment!r:.40}, which is not a power of two")

    def padded(size: int) -> int:
        return -(-size // alignment) * alignment

    start, tensors = padded(header.size), {}
    offsets = sorted(start + entry.offset for entry in header.tensors.values() if prod(entry.shape))
    for name, (shape, type_id, offset) in header.tensors.items():
        if offset % alignment:
            raise ModelFileError(f"the tensor {name!r} has the offset {offset:,}, not a multiple of {alignment}")
        if prod(max(length, 1) for length in shape) >= 1 << 59:
            raise ModelFileError(f"the tensor {name!r} has the impossible shape {shape}")
        shape, offset = shape or (1,), offset + start
        following = bisect_right(offsets, offset)
        is_last = following == len(offsets)
        gap = max(0, (file_size if is_last else offsets[following]) - offset)
        if prod(shape) and following > 1 and offsets[following - 2] == offset:
            raise ModelFileError(f"the tensor {name!r} has the same offset as another")

        if known := TENSOR_TYPES.get(type_id):
            format, size, problem = known.name, prod(shape) // known.block * known.block_bytes, None
            may_have_trailer = is_last and type_id < _FIRST_CONTESTED_TYPE
            if shape[-1] % known.block:
                problem = f"has rows of {shape[-1]}, which is not a whole number of {format} blocks of {known.block}"
            elif size and padded(size) != padded(gap) and not may_have_trailer:
                problem = (
                    f"takes {gap:,} bytes, but as {format} (type {type_id}) it would take {padded(size):,}: "
                    "the file is damaged, or is from a fork of llama.cpp that gives this type another layout"
                )
        else:
            format, size, problem = f"type {type_id}", gap, f"has type {type_id}, which lanewise does not know"
        if prod(shape) and offset + (1 if problem else size) > file_size:
            raise ModelFileError(
                f"it is truncated: the tensor {name!r} ends at byte {offset + size:,}, and the file at {file_size:,}"
            )
        tensors[name] = Tensor(name, format, shape, offset, size, problem)
    return tensors
