"""Gated feed-forward layers: one, or a mixture of experts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lanewise.compiler import WORD
from lanewise.engine.graph.recorder import Recorder
from lanewise.engine.graph.rows import Fusing, Rows
from lanewise.engine.layers.linear import gated, linear
from lanewise.engine.layers.scope import Scope
from lanewise.files.errors import ModelFileError
from lanewise.kernels.router import choose_experts
from lanewise.kernels.rows import gate_rows
from lanewise.ops.mixture import record_mixture
from lanewise.ops.stack import Stack
from lanewise.runtime import Input, Step, address

MAX_EXPERTS = 4096


@dataclass(frozen=True, eq=False, repr=False)
class Mixture(Fusing):
    x: Rows
    router_logits: Rows
    stacks: Sequence[Stack]  # the gates, the ups and the downs
    used: int  # by each token
    among_chosen: bool  # whether the weights of a token's experts add up to 1

    def record(self, run: Recorder, out: Input) -> None:
        k, experts, logits = self.used, self.router_logits.size, run[self.router_logits]
        ids, weights = run.room(run.count * (WORD * k)), run.room(run.count * (4 * k))
        call = choose_experts.bind(run.target, experts, self.among_chosen, logits=logits, k=k, ids=ids, weights=weights)
        run.add(Step(call, run.count, 32 * k * experts))
        record_mixture(run, self.stacks, run.count, k, run[self.x], ids, weights, out, self.residual_in(run))


@dataclass(frozen=True, eq=False, repr=False)
class GatedTerm(Rows):
    x: Rows
    weight: NDArray[np.float32]
    term: Rows

    def record(self, run: Recorder, out: Input) -> None:
        run.for_each_row(gate_rows, self.size, x=run[self.x], weight=address(self.weight), term=run[self.term], out=out)


def mlp(block: Scope, x: Rows, activation: str = "silu") -> Rows:
    hidden = gated(block, x, "ffn_gate", "ffn_up", block.count("feed_forward_length"), activation)
    return linear(block, hidden, {"ffn_down": x.size})


def mixture(block: Scope, x: Rows) -> Rows:
    experts = block.settings.count("expert_count", 0, least=0, most=MAX_EXPERTS)
    if not experts:
        raise ModelFileError(f"{block.prefix[:-1]} has a router, but its settings give it no experts to use")
    used = block.count("expert_used_count", most=experts)
    hidden = block.count("expert_feed_forward_length", 0, least=0) or block.count("feed_forward_length")
    router_logits = linear(block, x, {"ffn_gate_inp": experts}, role="router")
    shapes = {"gate": (hidden, x.size), "up": (hidden, x.size), "down": (x.size, hidden)}
    stacks = [block.matrix(f"ffn_{part}_exps", experts, *shape, role="experts") for part, shape in shapes.items()]
    return Mixture(x.size, x, router_logits, stacks, used, block.settings.choice("expert_weights_norm", True, False))


def shared_expert(block: Scope, x: Rows) -> Rows:
    """One that every token uses, as far as its gate lets it."""
    size = block.count("expert_shared_feed_forward_length", 0, least=0) or block.count("feed_forward_length")
    hidden = gated(block, x, "ffn_gate_shexp", "ffn_up_shexp", size, "silu")
    term = linear(block, hidden, {"ffn_down_shexp": x.size})
    return GatedTerm(x.size, x, block.array("ffn_gate_inp_shexp.weight", x.size), term)


def feed_forward(block: Scope, x: Rows) -> Rows:
    """A mixture in the blocks that have a router."""
    return mixture(block, x) if "ffn_gate_inp.weight" in block else mlp(block, x)
