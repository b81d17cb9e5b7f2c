"""Feed-forward layers: one, or a mixture of experts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lanewise.compiler import WORD, Target
from lanewise.engine.graph.recorder import Recorder
from lanewise.engine.graph.rows import Fusing, Rows
from lanewise.engine.layers.linear import linear, with_biases
from lanewise.engine.layers.scope import Scope
from lanewise.files.errors import ModelFileError
from lanewise.kernels.across import WIDTH
from lanewise.kernels.router import Routing, choose_experts
from lanewise.kernels.rows import gate_rows
from lanewise.ops.mixture import record_mixture
from lanewise.ops.stack import Stack
from lanewise.runtime import Argument, Count, Input, Step, address

MAX_EXPERTS, _MAX_GROUPS = 4096, 64
SOFTMAX, SIGMOID = 1, 2  # as expert_gating_func has them
_CHOICE_BIAS = "exp_probs_b.bias"
_UNGATED = "relu2", "gelu_erf"  # the activations that models also use with no gate


@dataclass(frozen=True, eq=False, repr=False)
class Mixture(Fusing):
    x: Rows
    router_logits: Rows
    routing: Routing
    choice_biases: NDArray[np.float32]
    used: int  # by each token
    scale: float
    stacks: Sequence[Stack]  # any gates, the ups and the downs
    activation: str

    def record(self, run: Recorder, out: Input) -> None:
        k, logits = self.used, run[self.router_logits]
        ids, weights = run.room(run.count * (WORD * k)), run.room(run.count * (4 * k))
        run.add(self.choosing(run.target, run.count, logits, ids, weights))
        x, residual = run[self.x], self.residual_in(run)
        record_mixture(run, self.stacks, run.count, k, x, ids, weights, out, residual, self.activation)

    def choosing(self, target: Target, tokens: Count, logits: Argument, ids: Argument, weights: Argument) -> Step:
        settings = {"biases": address(self.choice_biases), "scale": self.scale, "k": self.used}
        call = choose_experts.bind(target, self.routing, logits=logits, ids=ids, weights=weights, **settings)
        return Step(call, tokens, 32 * self.used * self.routing.experts)


@dataclass(frozen=True, eq=False, repr=False)
class GatedTerm(Rows):
    x: Rows
    weight: NDArray[np.float32]
    term: Rows

    def record(self, run: Recorder, out: Input) -> None:
        run.for_each_row(gate_rows, self.size, x=run[self.x], weight=address(self.weight), term=run[self.term], out=out)


def mlp(block: Scope, x: Rows, activation: str = "silu", size: int = 0, suffix: str = "") -> Rows:
    sizes = dict.fromkeys(_inner_names(block, activation, suffix), size or block.count("feed_forward_length"))
    return linear(block, linear(block, x, sizes, activation=activation), {f"ffn_down{suffix}": x.size})


def _inner_names(block: Scope, activation: str, suffix: str) -> list[str]:
    gate, up = f"ffn_gate{suffix}", f"ffn_up{suffix}"
    return [up] if activation in _UNGATED and f"{gate}.weight" not in block else [gate, up]


def mixture(block: Scope, x: Rows, activation: str = "silu", routed_by: Rows | None = None) -> Rows:
    """The router reads `x`, unless it is `routed_by` other rows."""
    routing = _routing(block)
    experts = routing.experts
    used = block.count("expert_used_count", most=experts // routing.groups * routing.groups_used)
    hidden = block.count("expert_feed_forward_length", 0, least=0) or block.count("feed_forward_length")
    router_logits = linear(block, routed_by or x, {"ffn_gate_inp": experts}, role="router")
    biases = np.pad(block.vector(_CHOICE_BIAS, experts) if routing.biased else np.zeros(0, np.float32), (0, WIDTH))
    shapes = dict.fromkeys(_inner_names(block, activation, "_exps"), (hidden, x.size))
    shapes["ffn_down_exps"] = x.size, hidden
    stacks = [with_biases(block, name, experts, *shape, role="experts") for name, shape in shapes.items()]
    scale = block.settings.number("expert_weights_scale", 1.0)
    return Mixture(x.size, x, router_logits, routing, biases, used, scale, stacks, activation)


def _routing(block: Scope) -> Routing:
    settings, is_biased = block.settings, _CHOICE_BIAS in block
    experts = settings.count("expert_count", 0, least=0, most=MAX_EXPERTS)
    if not experts:
        raise ModelFileError(f"{block.prefix[:-1]} has a router, but its settings give it no experts to use")
    groups = settings.count("expert_group_count", 0, least=0, most=_MAX_GROUPS) or 1
    if experts % groups:
        raise ModelFileError(f"its expert_group_count of {groups} does not divide its {experts} experts")
    groups_used = settings.count("expert_group_used_count", groups, most=groups) if groups > 1 else 1
    # Files from before the setting have a bias only if they have sigmoids.
    function = settings.choice("expert_gating_func", 0, SOFTMAX, SIGMOID) or (SIGMOID if is_biased else SOFTMAX)
    among_chosen = settings.choice("expert_weights_norm", True, False)
    return Routing(experts, among_chosen, function == SIGMOID, is_biased, groups, groups_used)


def shared_expert(block: Scope, x: Rows, activation: str = "silu", size: int = 0) -> Rows:
    """One that every token uses, as far as any gate lets it."""
    term = mlp(block, x, activation, size or block.count("expert_shared_feed_forward_length", 0, least=0), "_shexp")
    gate = "ffn_gate_inp_shexp.weight"
    return GatedTerm(x.size, x, block.array(gate, x.size), term) if gate in block else term


def feed_forward(block: Scope, x: Rows, activation: str = "silu") -> Rows:
    """A mixture in the blocks that have a router."""
    return (mixture if "ffn_gate_inp.weight" in block else mlp)(block, x, activation)
