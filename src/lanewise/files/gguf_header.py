"""Parses a GGUF file's header: its metadata, and its list of tensors. Nothing in it is trusted."""

import struct
from mmap import mmap
from typing import Any, NamedTuple

from lanewise.files.errors import ModelFileError, refuse_placeholder

# Limits, each far above any real model's.
MAX_KEYS = 100_000
MAX_TENSORS = 1_000_000
MAX_ELEMENTS = 8_000_000  # in all the arrays together
MAX_ARRAYS = 100_000
MAX_HEADER_BYTES = 512 << 20
MAX_NESTING = 8
MAX_DIMENSIONS = 4

NUMBER_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_read_length = struct.Struct("<Q").unpack_from


class TensorEntry(NamedTuple):
    shape: tuple[int, ...]  # outermost axis first, as NumPy has it
    type_id: int
    offset: int  # from the start of the tensors' data


class Header(NamedTuple):
    version: int
    metadata: dict[str, Any]
    tensors: dict[str, TensorEntry]
    size: int
    types: dict[str, tuple[int, ...]]  # the id of each value's type; and for an array, then of its elements'


def parse_header(data: mmap | bytes) -> Header:
    _check_magic(data[:512])
    cursor = _Cursor(data)
    (version,) = cursor.numbers("I")
    if version not in (2, 3):
        if version in (1 << 24, 2 << 24, 3 << 24):
            raise ModelFileError(f"it is a big-endian GGUF file (version {version >> 24}); get the little-endian one")
        raise ModelFileError(f"it is GGUF version {version}, and lanewise reads versions 2 and 3")
    tensor_count, key_count = cursor.numbers("Q", 2)
    _check_limit(tensor_count, MAX_TENSORS, "tensors")
    _check_limit(key_count, MAX_KEYS, "metadata keys")

    metadata: dict[str, Any] = {}
    types: dict[str, tuple[int, ...]] = {}
    for _ in range(key_count):
        key = cursor.new_name(metadata, "metadata key")
        (type_id,), start = cursor.numbers("I"), cursor.position
        (metadata[key],) = cursor.values(type_id, count=1, depth=0)
        types[key] = (type_id, *struct.unpack_from("<I", data, start)) if type_id == _ARRAY else (type_id,)
    tensors: dict[str, TensorEntry] = {}
    for _ in range(tensor_count):
        name = cursor.new_name(tensors, "tensor")
        (dimensions,) = cursor.numbers("I")
        _check_limit(dimensions, MAX_DIMENSIONS, f"dimensions in the tensor {name!r}")
        shape = cursor.numbers("Q", dimensions)[::-1]
        tensors[name] = TensorEntry(shape, *cursor.numbers("I"), *cursor.numbers("Q"))
    return Header(version, metadata, tensors, cursor.position, types)


def _check_magic(start: bytes) -> None:
    if start.startswith(b"GGUF"):
        return
    refuse_placeholder(start)
    raise ModelFileError(f"it is not a GGUF file: it starts with {start[:8]!r}" if start else "it is empty")


def _check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ModelFileError(f"it claims {count:,} {what}, and the limit is {limit:,}")


class _Cursor:
    def __init__(self, data: mmap | bytes) -> None:
        self.data, self.position, self.elements, self.arrays = data, 4, 0, 0
        self.end = min(len(data), MAX_HEADER_BYTES)

    def _past_end(self, position: int) -> ModelFileError:
        if position <= len(self.data):
            return ModelFileError(f"its header is longer than the limit of {MAX_HEADER_BYTES:,} bytes")
        return ModelFileError(f"it is truncated or damaged: its header runs past the end, at byte {len(self.data):,}")

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        start = self.position
        self.position += count * struct.calcsize("<" + code)
        if self.position > self.end:
            raise self._past_end(self.position)
        return struct.unpack_from(f"<{count}{code}", self.data, start)

    def strings(self, count: int) -> list[str]:
        """Bytes that are not UTF-8 are kept as surrogates: a token need not be a whole character."""
        data, position, end, strings = self.data, self.position, self.end, []
        for _ in range(count):
            start = position + 8
            if start > end:
                raise self._past_end(start)
            position = start + _read_length(data, position)[0]
            if position > end:
                raise self._past_end(position)
            strings.append(data[start:position].decode(errors="surrogateescape"))
        self.position = position
        return strings

    def new_name(self, taken: dict[str, Any], what: str) -> str:
        (name,) = self.strings(1)
        if name in taken:
            raise ModelFileError(f"it has the {what} {name[:200]!r} twice")
        return name

    def values(self, type_id: int, *, count: int, depth: int) -> list[Any]:
        if type_id in NUMBER_CODES:
            return list(self.numbers(NUMBER_CODES[type_id], count))
        if type_id == _STRING:
            return self.strings(count)
        if type_id != _ARRAY:
            raise ModelFileError(f"it is damaged: a metadata value near byte {self.position:,} has the type {type_id}")
        _check_limit(depth + 1, MAX_NESTING, "levels of nested arrays")
        self.arrays += count
        _check_limit(self.arrays, MAX_ARRAYS, "arrays in its metadata")
        arrays = []
        for _ in range(count):
            (element_type,), (length,) = self.numbers("I"), self.numbers("Q")
            self.elements += length
            _check_limit(self.elements, MAX_ELEMENTS, "array elements in its metadata")
            arrays.append(self.values(element_type, count=length, depth=depth + 1))
        return arrays
