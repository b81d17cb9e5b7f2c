"""The layers that are one or two kernels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lanewise.engine.layers.base import Mixer, Pass, Rows
from lanewise.kernels import rows as kernels
from lanewise.kernels.dequantize import dequantize
from lanewise.ops.precisions import choose_precision
from lanewise.ops.projection import Factor, record_projection, record_side_by_side
from lanewise.ops.stack import Stack
from lanewise.runtime import Input, address


def factor(matrix: Stack, scale: float = 1.0) -> Factor:
    (w,), (own_scale,) = matrix.matrices, matrix.scales
    return Factor(w, choose_precision(w), own_scale * scale)


@dataclass
class Embedding:
    matrix: Stack
    scale: float

    def record(self, run: Pass, out: Rows) -> None:
        w, _, scale = factor(self.matrix, self.scale)
        operands = dequantize.address(w.target, w.layout), w.body, w.aside, w.blocks, scale
        run.for_each(out, kernels.embed, run.last_tokens(out.count), *operands, out.start, cost=8)


@dataclass
class Norm:
    weight: NDArray[np.float32]
    epsilon: float

    def record(self, run: Pass, x: Rows, out: Input | None = None) -> Rows:
        result = x._replace(start=out) if out else run.rows(x.count, x.size)
        run.for_each(x, kernels.normalize, x.start, address(self.weight), self.epsilon, result.start)
        return result


@dataclass
class Linear:
    """One matrix, or several whose results lie end to end."""

    matrices: Sequence[Stack]
    bias: NDArray[np.float32] | None = None

    def record(self, run: Pass, x: Rows) -> Rows:
        factors = [factor(matrix) for matrix in self.matrices]
        out = run.rows(x.count, sum(each.w.rows for each in factors))
        if len(factors) == 1:
            record_projection(run, factors, x.start, x.count, out.start, range(out.size))
        else:
            record_side_by_side(run, factors, x.start, x.count, out.start)
        if self.bias is not None:
            run.for_each(out, kernels.add_scaled, out.start, address(self.bias), 0, 1.0)
        return out


@dataclass
class Residual:
    """`x += after(mixer(norm(x))) * scale`."""

    norm: Norm
    mixer: Mixer
    after: Norm | None = None
    scale: float = 1.0

    def record(self, run: Pass, x: Rows, wanted: int, layer: int) -> None:
        """Updates only the last `wanted` rows."""
        with run.temporary():
            change = self.mixer.record(run, self.norm.record(run, x), wanted, layer)
            if self.after:
                self.after.record(run, change, change.start)
            run.for_each(change, kernels.add_scaled, x.last(wanted).start, change.start, 4 * x.size, self.scale)


@dataclass
class Head:
    """From hidden states to logits."""

    matrix: Stack
    scale: float = 1.0
    cap: float = 0.0  # 0 for none

    def record(self, run: Pass, x: Rows, out: Input) -> None:
        product = factor(self.matrix, self.scale)
        record_projection(run, [product], x.start, x.count, out, product.w.all_rows)
        if self.cap:
            run.for_each(Rows(out, x.count, product.w.rows), kernels.soft_cap, out, self.cap, cost=4)
