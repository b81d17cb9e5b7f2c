"""`Converted`, and the types of its metadata."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gguf import GGUFValue, GGUFValueType

from lanewise.conversion.layout import header
from lanewise.files.gguf_header import parse_header
from lanewise.files.stored import Stored

_SIGNED = {"general.sampling.top_k"}


class Converted(NamedTuple):
    metadata: dict[str, GGUFValue]
    tensors: dict[str, Stored]  # in the file's order

    @property
    def values(self) -> dict[str, Any]:
        """The metadata as it will be read back. Each use writes and parses the whole vocabulary."""
        return parse_header(header(self.metadata, {})[0]).metadata


def typed(values: Mapping[str, Any]) -> dict[str, GGUFValue]:
    """As llama.cpp insists on them: a count is unsigned, but not in an array."""
    return {key: _typed(key, value) for key, value in values.items()}


def _typed(key: str, value: Any) -> GGUFValue:
    if isinstance(value, bytes):
        return GGUFValue(list(value), GGUFValueType.ARRAY, GGUFValueType.UINT8)
    if isinstance(value, list):
        return GGUFValue(value, GGUFValueType.ARRAY, GGUFValueType.get_type(value[0] if value else ""))
    is_unsigned = type(value) is int and key not in _SIGNED
    return GGUFValue(value, GGUFValueType.UINT32 if is_unsigned else GGUFValueType.get_type(value))
