"""A tensor in any kind of model file."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from lanewise.files.errors import ModelFileError

_Key = TypeVar("_Key")


class Stored(NamedTuple):
    name: str  # as the file has it
    format: str
    shape: tuple[int, ...]
    parts: Sequence[NDArray[np.uint8]]  # views of a mapped file, `[rows, row_bytes]`: one, or one for each expert

    @staticmethod
    def of(name: str, format: str, shape: tuple[int, ...], raw: NDArray[np.uint8]) -> "Stored":
        """`raw` is `[..., row_bytes]`."""
        parts: Any = raw if raw.ndim == 3 and raw.size else [np.atleast_2d(raw)]  # a list could dwarf the file
        return Stored(name, format, shape, parts)


def without_repeats(pairs: Iterable[tuple[_Key, Stored]]) -> dict[_Key, Stored]:
    """`dict`, where it would be a guess which of two tensors is meant."""
    tensors: dict[_Key, Stored] = {}
    for key, tensor in pairs:
        if key in tensors:
            raise ModelFileError(f"the model has a tensor twice: as {tensors[key].name!r} and as {tensor.name!r}")
        tensors[key] = tensor
    return tensors
