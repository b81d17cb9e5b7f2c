"""`Scope`: the settings and weights that a `forward` function is given."""

from collections.abc import Iterator
from copy import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lanewise.engine.graph.prediction import Prediction
from lanewise.engine.graph.rows import Rows
from lanewise.engine.loading.settings import Settings
from lanewise.engine.loading.weights import Weights
from lanewise.engine.state.layout import StateLayout
from lanewise.ops.stack import Stack

MAX_BLOCKS = 1024
PREDICTION_INPUT = "nextn.eh_proj"
_RMS_EPSILON, _EPSILON = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"


def prediction_blocks(settings: Settings) -> range:
    """The last blocks of a GGUF file may be for guessing further tokens. Only the first of those is run."""
    count = settings.count("block_count", most=MAX_BLOCKS)
    return range(count - settings.count("nextn_predict_layers", 0, least=0, most=count - 1), count)


class Scope:
    """Those of the whole model, or of one of its blocks. They go by their GGUF names, less any prefix."""

    def __init__(self, settings: Settings, weights: Weights, is_gguf: bool, context: int = 0) -> None:
        self.settings, self.weights, self.is_gguf = settings, weights, is_gguf
        self.size = settings.count("embedding_length")
        self.context = context  # the most tokens in a sequence
        self.epsilon = settings.number(
            _RMS_EPSILON if _RMS_EPSILON in settings or _EPSILON not in settings else _EPSILON
        )
        self.is_causal = settings.choice("attention.causal", True, False)
        self.block_count = prediction_blocks(settings).start
        self.index, self.prefix = 0, ""
        self.prediction: Prediction | None = None
        # All the scopes of a model share these.
        self.state = StateLayout()
        self.hidden_states: list[Rows] = []
        self.shared: dict[Any, Any] = {}  # what several layers use

    def blocks(self) -> Iterator[Scope]:
        return map(self.block, range(self.block_count))

    def block(self, index: int) -> Scope:
        block = copy(self)
        block.index, block.prefix = index, f"{self.prefix}blk.{index}."
        return block

    def part(self, prefix: str) -> Scope | None:
        """A smaller model within this one, if any settings have this prefix."""
        if not (settings := self.settings.under(prefix)):
            return None
        part = Scope(settings, self.weights, self.is_gguf, self.context)
        part.prefix, part.state, part.shared = prefix, self.state, self.shared
        return part

    def count(self, key: str, default: int | None = None, **bounds: int) -> int:
        """A setting that may have a value for each block."""
        return self.settings.count(key, default, block=self.index, **bounds)

    def __contains__(self, tensor: str) -> bool:
        return self.prefix + tensor in self.weights

    def vector(self, tensor: str, size: int) -> NDArray[np.float32]:
        return self.weights.vector(self.prefix + tensor, size)

    def array(self, tensor: str, *shape: int) -> NDArray[np.float32]:
        return self.weights.array(self.prefix + tensor, *shape)

    def matrix(self, name: str, *shape: int, role: str = "layer") -> Stack:
        return self.weights.matrix(self.prefix + name, *shape, role=role)
