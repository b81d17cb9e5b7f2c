"""RMS norm, and layer norm."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lanewise.engine.graph.recorder import Recorder
from lanewise.engine.graph.rows import Rows
from lanewise.engine.layers.scope import Scope
from lanewise.kernels.encoder_rows import standardize
from lanewise.kernels.rows import normalize
from lanewise.runtime import Input, address


@dataclass(frozen=True, eq=False, repr=False)
class RmsNorm(Rows):
    x: Rows
    weight: NDArray[np.float32]
    epsilon: float

    def record(self, run: Recorder, out: Input) -> None:
        run.for_each_row(
            normalize, self.size, x=run[self.x], weight=address(self.weight), epsilon=self.epsilon, out=out
        )


@dataclass(frozen=True, eq=False, repr=False)
class LayerNorm(Rows):
    x: Rows
    weight: NDArray[np.float32]
    bias: NDArray[np.float32]
    epsilon: float

    def record(self, run: Recorder, out: Input) -> None:
        weight, bias = address(self.weight), address(self.bias)
        run.for_each_row(
            standardize, self.size, 2, x=run[self.x], weight=weight, bias=bias, epsilon=self.epsilon, out=out
        )


def norm_weight(scope: Scope, name: str, size: int, plus_one: bool = False) -> NDArray[np.float32]:
    """With `plus_one`, safetensors hold each weight less one. The converter adds it."""
    weight = scope.vector(f"{name}.weight", size)
    return weight + 1 if plus_one and not scope.is_gguf else weight


def rms_norm(scope: Scope, name: str, x: Rows, plus_one: bool = False) -> Rows:
    return RmsNorm(x.size, x, norm_weight(scope, name, x.size, plus_one), scope.epsilon)


def layer_norm(scope: Scope, name: str, x: Rows) -> Rows:
    return LayerNorm(x.size, x, norm_weight(scope, name, x.size), scope.vector(f"{name}.bias", x.size), scope.epsilon)
