"""`header`: the start of a GGUF file, and where its tensors lie.

The gguf package's writer takes no empty array and no token that is not UTF-8, and is slow on a large vocabulary.
"""

import struct
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from gguf import GGUFValue, GGUFValueType

from lanewise.files.errors import ModelFileError
from lanewise.files.gguf import DEFAULT_ALIGNMENT
from lanewise.files.gguf_header import NUMBER_CODES
from lanewise.files.tensor_types import TENSOR_TYPES, TYPE_IDS

_VERSION = 3
_length = struct.Struct("<Q").pack


def header(
    metadata: Mapping[str, GGUFValue], tensors: Mapping[str, tuple[str, tuple[int, ...]]]
) -> tuple[bytes, dict[str, int], int]:
    """From each tensor's format and shape: the bytes before the data, each one's offset, and the file's size."""
    alignment = metadata["general.alignment"].value if "general.alignment" in metadata else DEFAULT_ALIGNMENT
    pieces = [struct.pack("<4sIQQ", b"GGUF", _VERSION, len(tensors), len(metadata))]
    pieces += (_string(key) + _value(key, value) for key, value in metadata.items())
    offsets, end = {}, 0
    for name, (format, shape) in tensors.items():
        entry = struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), TYPE_IDS[format], end)
        pieces.append(_string(name) + entry)
        offsets[name] = end
        end += _size(name, format, shape)
        end += -end % alignment
    start = b"".join(pieces)
    start += bytes(-len(start) % alignment)
    return start, {name: len(start) + offset for name, offset in offsets.items()}, len(start) + end


def _size(name: str, format: str, shape: tuple[int, ...]) -> int:
    type = TENSOR_TYPES[TYPE_IDS[format]]
    if shape[-1] % type.block:
        raise ValueError(f"the tensor {name!r} has rows of {shape[-1]}, and {format} has blocks of {type.block}")
    return prod(shape) // type.block * type.block_bytes


def _value(key: str, typed: GGUFValue) -> bytes:
    try:
        if typed.type != GGUFValueType.ARRAY:
            return struct.pack("<I", typed.type) + _elements(typed.type, [typed.value])
        type = GGUFValueType.get_type(typed.value[0]) if typed.sub_type is None else typed.sub_type
        if type == GGUFValueType.ARRAY:
            raise ModelFileError(f"its {key} is an array of arrays, which llama.cpp cannot read")
        return struct.pack("<IIQ", typed.type, type, len(typed.value)) + _elements(type, typed.value)
    except OverflowError, UnicodeError, struct.error:
        raise ModelFileError(f"its {key} is {typed.value!r:.60}, which does not fit its type in GGUF") from None


def _elements(type: GGUFValueType, values: Sequence[Any]) -> bytes:
    if type == GGUFValueType.STRING:
        return b"".join(map(_string, values))
    return struct.pack(f"<{len(values)}{NUMBER_CODES[type]}", *values)


def _string(text: str) -> bytes:
    encoded = text.encode(errors="surrogateescape")
    return _length(len(encoded)) + encoded
