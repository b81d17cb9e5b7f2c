"""Products with weight matrices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lanewise.engine.graph.recorder import Recorder
from lanewise.engine.graph.rows import Fusing, Rows
from lanewise.engine.layers.scope import Scope
from lanewise.kernels.across import WIDTH
from lanewise.ops.precisions import choose_precision
from lanewise.ops.projection import Factor, Section, record_projection
from lanewise.ops.stack import Stack
from lanewise.runtime import Input, address


class Weight(NamedTuple):
    matrix: Stack
    bias: NDArray[np.float32] | None = None
    scale: float = 1.0

    @property
    def factor(self) -> Factor:
        (w,), (own_scale,) = self.matrix.matrices, self.matrix.scales
        return Factor(w, choose_precision(w), own_scale * self.scale, 0 if self.bias is None else address(self.bias))


@dataclass(frozen=True, eq=False, repr=False)
class Linear(Fusing):
    """The weights' results end to end; or with an `activation`, a gate's times an up's."""

    x: Rows
    weights: Sequence[Weight]
    activation: str | None = None

    def record(self, run: Recorder, out: Input) -> None:
        factors = [weight.factor for weight in self.weights]
        grouped = [factors] if self.activation else [[factor] for factor in factors]
        sections = [Section(each, each[0].w.all_rows) for each in grouped]
        record_projection(run, sections, run[self.x], run.count, out, self.activation, self.residual_in(run))


def linear(scope: Scope, x: Rows, sizes: Mapping[str, int], role: str = "layer") -> Rows:
    """`sizes` has each matrix's name and its count of rows. Several in one step share the threads better."""
    return Linear(sum(sizes.values()), x, _weights(scope, x, sizes, role))


def fused_or_separate(scope: Scope, fused: str, sizes: Mapping[str, int]) -> dict[str, int]:
    """`sizes`, unless the file has those matrices end to end as one."""
    return {fused: sum(sizes.values())} if f"{fused}.weight" in scope else dict(sizes)


def gated(scope: Scope, x: Rows, gate: str, up: str, size: int, activation: str) -> Rows:
    return Linear(size, x, _weights(scope, x, {gate: size, up: size}, "layer"), activation)


def _weights(scope: Scope, x: Rows, sizes: Mapping[str, int], role: str) -> list[Weight]:
    is_biased = any(f"{name}.bias" in scope for name in sizes)
    return [
        Weight(scope.matrix(name, size, x.size, role=role), _bias(scope, name, size) if is_biased else None)
        for name, size in sizes.items()
    ]


def _bias(scope: Scope, name: str, size: int) -> NDArray[np.float32]:
    padded = np.zeros(size + WIDTH, np.float32)  # the epilogue reads whole vectors
    if f"{name}.bias" in scope:
        padded[:size] = scope.vector(f"{name}.bias", size)
    return padded
