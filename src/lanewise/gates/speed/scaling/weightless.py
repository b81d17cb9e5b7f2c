"""Large models' plans, recorded over matrices that hold nothing."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from lanewise.compiler import Target
from lanewise.engine.graph.network import Graph, Network
from lanewise.engine.graph.recorder import Shape
from lanewise.engine.layers import Scope
from lanewise.engine.loading.settings import Settings
from lanewise.engine.loading.weights import Weights
from lanewise.engine.models import ARCHITECTURES
from lanewise.formats import FORMATS
from lanewise.kernels.panels.layout import find_layout
from lanewise.ops.panels import Panels
from lanewise.ops.stack import Stack
from lanewise.runtime import Plan, Step, fresh_pages

CONTEXTS = 512, 4096, 32_768, 131_072
_PROMPT = 512
LOADS = {"1 token": (1, 1), "16 sequences": (16, 1), "prompt of 512": (1, _PROMPT)}  # sequences, and tokens of each


class Blueprint(NamedTuple):
    architecture: str
    blocks: int
    vocabulary: int
    size: int
    queries: int
    keys: int
    hidden: int
    experts: int = 0
    experts_used: int = 0

    def settings(self, blocks: int) -> Mapping[str, Any]:
        return {
            "block_count": blocks,
            "context_length": max(CONTEXTS),
            "embedding_length": self.size,
            "feed_forward_length": self.hidden,
            "attention.head_count": self.queries,
            "attention.head_count_kv": self.keys,
            "attention.key_length": 128,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "expert_count": self.experts,
            "expert_used_count": self.experts_used,
        }


BLUEPRINTS = {
    "Llama-3-8B": Blueprint("llama", 32, 128_256, 4096, 32, 8, 14_336),
    "Llama-3-70B": Blueprint("llama", 80, 128_256, 8192, 64, 8, 28_672),
    "Qwen3-30B-A3B": Blueprint("qwen3moe", 48, 151_936, 2048, 32, 4, 768, experts=128, experts_used=8),
}


def shape_of(load: str, context: int) -> Shape:
    """Each sequence ends at `context`, and has one output."""
    sequences, tokens = LOADS[load]
    return Shape(sequences * tokens, sequences, sequences, context)


class _Zeros:
    """Stands in for `Weights`. Matrices are Q4_K, and routers F32, in `memory` that has not been touched."""

    def __init__(self, blueprint: Blueprint, target: Target) -> None:
        self._blueprint, self._target = blueprint, target
        self.memory: list[NDArray[np.uint8]] = []

    def __contains__(self, name: str) -> bool:
        return name.endswith("ffn_gate_inp.weight") and self._blueprint.experts > 0

    def rows(self, name: str) -> int:
        return self._blueprint.vocabulary

    def vector(self, name: str, size: int) -> NDArray[np.float32]:
        return np.zeros(size, np.float32)

    def matrix(self, name: str, *shape: int, role: str) -> Stack:
        count, rows, cols = (1, *shape)[-3:]
        format = FORMATS["F32" if role == "router" else "Q4_K"]
        arranged = self._target, find_layout(format, "compact"), rows, cols // format.block
        self.memory.append(memory := fresh_pages(count * Panels.size(*arranged)))
        return Stack([Panels(*arranged, own) for own in np.split(memory, count)], [1.0] * count)


class Weightless:
    """A few of a model's blocks. Two are enough to give all its steps, since only the first and the last differ."""

    def __init__(self, blueprint: Blueprint, target: Target, blocks: int = 2) -> None:
        zeros = _Zeros(blueprint, target)
        scope = Scope(Settings(blueprint.settings(blocks)), cast(Weights, zeros), is_gguf=True)
        logits = ARCHITECTURES[blueprint.architecture].forward(scope)
        self.graph = Graph(logits, scope.hidden_states, scope.state, logits.size)
        self.blueprint, self.target, self.memory = blueprint, target, zeros.memory
        self._left_out = blueprint.blocks - blocks

    def plan(self, threads: int) -> Plan:
        network = Network(self.graph, self.target, threads, _PROMPT, max(CONTEXTS), check=lambda: None)
        return network.plan(self.graph.require_logits())

    def repeats(self, steps: list[Step]) -> Iterator[int]:
        """How often the whole model has each step. A block that is left out is like those from store to store."""
        first, second, *_ = (index for index, step in enumerate(steps) if step.call.name == "store_heads")
        return (1 + self._left_out * (first <= index < second) for index in range(len(steps)))
