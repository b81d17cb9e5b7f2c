"""Gated feed-forward layers: one, or a mixture of experts."""

from collections.abc import Sequence
from dataclasses import dataclass

from lanewise.engine.layers.base import Mixer, Pass, Rows
from lanewise.engine.layers.basic import Linear, factor
from lanewise.kernels.gate_rows import gate_rows
from lanewise.kernels.router import choose_experts
from lanewise.ops.mixture import record_mixture
from lanewise.ops.projection import record_projection
from lanewise.ops.stack import Stack
from lanewise.runtime import Step


@dataclass
class FeedForward(Mixer):
    gate_and_up: Linear
    down: Linear
    activation: str

    def record(self, run: Pass, x: Rows, wanted: int, layer: int) -> Rows:
        x, factors = x.last(wanted), [factor(matrix) for matrix in self.gate_and_up.matrices]
        hidden = run.rows(wanted, factors[0].w.rows)
        if self.gate_and_up.bias is None:
            record_projection(run, factors, x.start, wanted, hidden.start, range(hidden.size), self.activation)
        else:
            both, kernel = self.gate_and_up.record(run, x), gate_rows.address(run.target, hidden.size, self.activation)
            run.add(Step(kernel, 0, wanted, 64 * hidden.size, (both.start, hidden.start)))
        return self.down.record(run, hidden)


@dataclass
class Experts(Mixer):
    router: Linear
    stacks: Sequence[Stack]  # the gates, the ups and the downs
    used: int  # by each token
    among_chosen: bool  # whether the weights of a token's experts add up to 1

    def record(self, run: Pass, x: Rows, wanted: int, layer: int) -> Rows:
        x, k = x.last(wanted), self.used
        logits, out = self.router.record(run, x), run.rows(wanted, x.size)
        ids, weights = run.room(8 * wanted * k), run.room(4 * wanted * k)
        kernel = choose_experts.address(run.target, logits.size, self.among_chosen)
        run.add(Step(kernel, 0, wanted, 64 * k * logits.size, (logits.start, k, ids, weights)))
        record_mixture(run, self.stacks, wanted, k, x.start, ids, weights, out.start)
        return out
