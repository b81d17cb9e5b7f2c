"""A tensor in any kind of model file."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Stored(NamedTuple):
    name: str  # as the file has it
    format: str
    shape: tuple[int, ...]
    parts: list[NDArray[np.uint8]]  # views of a mapped file, `[rows, row_bytes]`: one, or one for each expert

    @staticmethod
    def of(name: str, format: str, shape: tuple[int, ...], raw: NDArray[np.uint8]) -> "Stored":
        """`raw` is `[..., row_bytes]`."""
        return Stored(name, format, shape, list(raw) if raw.ndim == 3 and raw.size else [np.atleast_2d(raw)])
