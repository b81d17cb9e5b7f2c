"""Packed weights, as modules and operators hold them."""

import secrets
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lanewise.ops.matrix import Matrix
from lanewise.ops.stack import Stack

_by_handle: weakref.WeakValueDictionary[int, Weights] = weakref.WeakValueDictionary()


class Weights:
    """A `Matrix`, with a factor for it or for each of its experts. Tied modules share one.

    An operator can take only tensors and numbers, so it gets `handle`. As that is a tensor, and so an input of the
    graph, one compiled graph serves all the layers of one shape.
    """

    def __init__(self, matrix: Matrix, scales: Sequence[float] | None = None) -> None:
        self.hold(matrix, scales)
        number = secrets.randbits(63)  # not a count, or a graph saved by another process would find other weights
        with torch.inference_mode(False):
            self.handle = torch.tensor(number, device="cpu")
        _by_handle[number] = self

    def hold(self, matrix: Matrix, scales: Sequence[float] | None) -> None:
        count = len(matrix._stack)
        if scales is not None and len(scales) != count:
            raise ValueError(f"weights of shape {matrix.shape} take {count} scales, not {len(scales)}")
        self.matrix, self.shape = matrix, matrix.shape
        self.scales = [1.0] * count if scales is None else [float(np.float32(scale)) for scale in scales]
        self.stack, self.first = Stack(matrix._stack, self.scales), matrix._stack[0]
        self._saved: weakref.ref[Tensor] | None = None

    @staticmethod
    def of(handle: Tensor) -> Weights:
        if (weights := _by_handle.get(int(handle))) is None:
            raise RuntimeError("this graph's lanewise weights are gone: it runs only while their module is alive")
        return weights

    def __reduce__(self) -> tuple[Any, ...]:
        return Weights, (self.matrix, self.scales)

    def dequantize(self, rows: Any = None) -> Tensor:
        """Of one matrix, not a stack."""
        floats = torch.from_numpy(self.matrix.dequantize(rows))
        return floats if self.scales[0] == 1 else floats.mul_(self.scales[0])

    def save(self) -> dict[str, Tensor]:
        """Entries of a `state_dict`, by their suffixes. Tied modules get one tensor of bytes between them."""
        if (raw := self._saved() if self._saved else None) is None or raw._version:
            with torch.inference_mode(False):
                self._saved = weakref.ref(raw := torch.from_numpy(self.matrix.to_bytes()))
        name = torch.tensor(list(self.matrix.format.encode()), dtype=torch.uint8)
        return {"": raw, "_format": name, "_scale": torch.tensor(self.scales, dtype=torch.float32)}

    def load(self, raw: Tensor, format: Tensor, scales: Tensor) -> None:
        layout = "compact" if self.matrix.layout == "mapped" else self.matrix.layout  # as `raw` may change later
        matrix = Matrix(raw.numpy(force=True), bytes(format.tolist()).decode(), layout, target=self.matrix.target)
        if matrix.shape != self.shape:
            raise ValueError(f"they have shape {matrix.shape}, and the module's have {self.shape}")
        self.hold(matrix, scales.tolist())
