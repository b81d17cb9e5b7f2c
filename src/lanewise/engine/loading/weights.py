"""A model's tensors, by their GGUF names. Each is checked against the shape that the settings imply."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lanewise.engine.loading.filling import PLAIN_FLOATS, as_floats
from lanewise.engine.loading.storage import Storage
from lanewise.files.errors import ModelFileError
from lanewise.files.stored import Stored
from lanewise.formats import FORMATS
from lanewise.ops.panels import Panels
from lanewise.ops.stack import Stack


class Held(NamedTuple):
    """A tensor as a model holds it."""

    shape: tuple[int, ...]
    content: NDArray[np.float32] | list[Panels]


class Weights:
    def __init__(self, tensors: Mapping[str, Stored], storage: Storage) -> None:
        self._tensors, self._storage, self._unused = tensors, storage, dict(tensors)
        self.held: dict[str, Held] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def _find(self, name: str) -> Stored:
        if name not in self._tensors:
            raise ModelFileError(f"it lacks the tensor {name!r}")
        return self._tensors[name]

    def _take(self, name: str, shape: tuple[int, ...], formats: Collection[str]) -> Stored:
        tensor = self._find(name).require_shape(*shape)
        if tensor.format not in formats:
            raise ModelFileError(f"its tensor {tensor.name!r} is {tensor.format}, and not one of {', '.join(formats)}")
        self._unused.pop(name, None)
        return tensor

    def rows(self, name: str) -> int:
        return max(1, self._find(f"{name}.weight").shape[0])

    def vector(self, name: str, size: int) -> NDArray[np.float32]:
        tensor = self._take(name, (size,), PLAIN_FLOATS)
        self.held[name] = Held((size,), floats := as_floats(tensor.parts[0][0], tensor.format))
        return floats

    def array(self, name: str, *shape: int) -> NDArray[np.float32]:
        """A small tensor that is not for a product. Files differ in the axes of length 1 that they give it."""
        stored = self._find(name).shape
        is_alike = [n for n in stored if n != 1] == [n for n in shape if n != 1]
        tensor = self._take(name, stored if is_alike else shape, PLAIN_FLOATS)
        floats = np.stack([as_floats(part, tensor.format) for part in tensor.parts]).reshape(shape)
        self.held[name] = Held(shape, floats)
        return floats

    def matrix(self, name: str, *shape: int, role: str = "layer") -> Stack:
        """`name.weight`, which may be a stack, with the factors of `name.scale`, and with any adapter."""
        tensor, scale = self._take(f"{name}.weight", shape, FORMATS), f"{name}.scale"
        self._unused.pop(f"{name}.input_scale", None)  # for GPUs, which round activations to the weights' own format
        scales = self.vector(scale, len(tensor.parts)).tolist() if scale in self else [1.0] * len(tensor.parts)
        self.held[f"{name}.weight"] = Held(shape, matrices := self._storage.plan(tensor, role))
        return Stack(matrices, scales, adapter=self._adapter(name, *shape))

    def _adapter(self, name: str, *shape: int) -> tuple[Stack, Stack] | None:
        if f"{name}.lora_a.weight" not in self:
            return None
        *experts, rows, cols = shape
        rank = max(1, self._find(f"{name}.lora_b.weight").shape[-1])
        a = self.matrix(f"{name}.lora_a", *experts, rank, cols, role="adapter")
        return a, self.matrix(f"{name}.lora_b", *experts, rows, rank, role="adapter")

    def skip(self, *prefixes: str) -> None:
        """Tensors that a file may have, and that the reference does not use either."""
        self._unused = {name: tensor for name, tensor in self._unused.items() if not name.startswith(prefixes)}

    def refuse_unused(self) -> None:
        if self._unused:
            names = ", ".join(repr(tensor.name) for tensor in self._unused.values())
            raise ModelFileError(f"lanewise has no use for its tensor {names:.300}, so it would run wrongly")
