"""A tensor in any kind of model file."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lanewise.files.errors import ModelFileError
from lanewise.files.mapping import read


@dataclass(frozen=True, eq=False)
class Derived(Sequence[NDArray[np.uint8]]):
    """Parts that no file has as they are. Each is made when it is asked for, so that a model is never held twice."""

    length: int
    make: Callable[[int], NDArray[Any]]  # gives `[rows, anything]`
    origin: NDArray[np.uint8]  # a view of what the first is made from

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        return np.ascontiguousarray(self.make(range(self.length)[index])).view(np.uint8)


class Stored(NamedTuple):
    name: str  # as the file has it
    format: str
    shape: tuple[int, ...]
    parts: Sequence[NDArray[np.uint8]]  # views of a mapped file, `[rows, row_bytes]`: one, or one for each expert

    @staticmethod
    def of(name: str, format: str, shape: tuple[int, ...], raw: NDArray[np.uint8]) -> Stored:
        """`raw` is `[..., row_bytes]`."""
        parts: Any = raw if raw.ndim == 3 and raw.size else [np.atleast_2d(raw)]  # a list could dwarf the file
        return Stored(name, format, shape, parts)

    @staticmethod
    def of_floats(name: str, values: Sequence[float]) -> Stored:
        return Stored.of(name, "F32", (len(values),), np.array(values, np.float32).view(np.uint8))

    @property
    def origin(self) -> NDArray[np.uint8]:
        """Where it starts in its file."""
        return self.parts.origin if isinstance(self.parts, Derived) else self.parts[0]

    def derive(
        self, shape: tuple[int, ...], convert: Callable[[NDArray[np.uint8]], NDArray[Any]], format: str | None = None
    ) -> Stored:
        """Another tensor, each part of which is made from the bytes of this one's."""
        parts = Derived(len(self.parts), lambda index: convert(read(self.parts[index])), self.origin)
        return Stored(self.name, format or self.format, shape, parts)

    def rows(self, start: int, stop: int) -> Stored:
        """Some of a matrix's, or of each matrix's in a stack."""
        shape = (*self.shape[:-2], stop - start, self.shape[-1])
        if isinstance(self.parts, Derived):
            return self.derive(shape, lambda part: part[start:stop])
        if isinstance(self.parts, np.ndarray):
            return self._replace(shape=shape, parts=self.parts[:, start:stop])
        return self._replace(shape=shape, parts=[part[start:stop] for part in self.parts])

    def halves(self) -> tuple[Stored, Stored]:
        """Of a matrix's rows."""
        if len(self.shape) != 2:
            raise ModelFileError(f"its tensor {self.name!r} has shape {self.shape}, and must be a matrix")
        return self.rows(0, self.shape[0] // 2), self.rows(self.shape[0] // 2, self.shape[0])

    def transposed(self) -> Stored:
        """Each matrix is. Blocks of weights lie along rows, so a quantised one becomes F16."""
        shape = (*self.shape[:-2], self.shape[-1], self.shape[-2])
        if self.format in ("F32", "F16", "BF16"):
            return self.derive(shape, lambda part: part.view(np.uint32 if self.format == "F32" else np.uint16).T)
        import gguf  # which is slow to import, and seldom needed

        kind = gguf.GGMLQuantizationType[self.format]
        return self.derive(shape, lambda part: gguf.dequantize(part, kind).astype(np.float16).T, "F16")

    def require_shape(self, *shape: int) -> Stored:
        if self.shape != shape:
            raise ModelFileError(f"its tensor {self.name!r} has shape {self.shape}, and its settings imply {shape}")
        return self


def without_repeats[K](pairs: Iterable[tuple[K, Stored]]) -> dict[K, Stored]:
    """`dict`, where it would be a guess which of two tensors is meant."""
    tensors: dict[K, Stored] = {}
    for key, tensor in pairs:
        if key in tensors:
            raise ModelFileError(f"the model has a tensor twice: as {tensors[key].name!r} and as {tensor.name!r}")
        tensors[key] = tensor
    return tensors
