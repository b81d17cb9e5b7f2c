"""Products with weight matrices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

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
    scale: float = 1.0

    @property
    def factor(self) -> Factor:
        """Without any adapter."""
        (w,), (own_scale,), bias = self.matrix.matrices, self.matrix.scales, self.matrix.biases
        return Factor(w, choose_precision(w), own_scale * self.scale, 0 if bias is None else address(bias))


@dataclass(frozen=True, eq=False, repr=False)
class Linear(Fusing):
    """The weights' results end to end; or with an `activation`, that of the first, times any second."""

    x: Rows
    weights: Sequence[Weight]
    activation: str | None = None

    def record(self, run: Recorder, out: Input) -> None:
        x, is_biased = run[self.x], any(weight.matrix.adds for weight in self.weights)
        factors = [_biased(run, weight, x) if is_biased else weight.factor for weight in self.weights]
        grouped = [factors] if self.activation else [[factor] for factor in factors]
        sections = [Section(each, each[0].w.all_rows) for each in grouped]
        record_projection(run, sections, x, run.count, out, self.activation, self.residual_in(run))


def _biased(run: Recorder, weight: Weight, x: Input) -> Factor:
    """An adapter's term is a bias that each token has its own of."""
    factor, matrix = weight.factor, weight.matrix
    if matrix.adapter:
        a, b = matrix.adapter
        term = _product(run, Weight(replace(b, biases=matrix.biases), weight.scale), _product(run, Weight(a), x))
        return factor._replace(bias=term, bias_stride=4 * factor.w.rows)
    return factor._replace(bias=factor.bias or run.constant(np.zeros(factor.w.rows + WIDTH, np.float32)))


def _product(run: Recorder, weight: Weight, x: Input) -> Input:
    factor = weight.factor
    out = run.room(run.count * (4 * factor.w.rows))
    record_projection(run, [Section([factor], factor.w.all_rows)], x, run.count, out)
    return out


def linear(scope: Scope, x: Rows, sizes: Mapping[str, int], role: str = "layer", activation: str | None = None) -> Rows:
    """`sizes` has each matrix's name and its count of rows. Several in one step share the threads better.

    An `activation` is for one matrix, or for a gate and an up.
    """
    weights = [Weight(with_biases(scope, name, size, x.size, role=role)) for name, size in sizes.items()]
    return Linear(max(sizes.values()) if activation else sum(sizes.values()), x, weights, activation)


def fused_or_separate(scope: Scope, fused: str, sizes: Mapping[str, int]) -> dict[str, int]:
    """`sizes`, unless the file has those matrices end to end as one."""
    return {fused: sum(sizes.values())} if f"{fused}.weight" in scope else dict(sizes)


def with_biases(scope: Scope, name: str, *shape: int, role: str) -> Stack:
    """A matrix or a stack, with any biases that the file has for it."""
    stack, bias = scope.matrix(name, *shape, role=role), f"{name}.bias"
    return stack.with_biases(scope.array(bias, *shape[:-1])) if bias in scope else stack
