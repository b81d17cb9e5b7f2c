"""From a text's last hidden states to one row: its embedding, or its score."""

from dataclasses import dataclass
from math import sqrt

import numpy as np

from lanewise.engine.graph.recorder import AcrossTokens, Recorder
from lanewise.engine.graph.rows import Rows
from lanewise.engine.layers.linear import linear
from lanewise.engine.layers.norm import RmsNorm
from lanewise.engine.layers.scope import Scope
from lanewise.engine.loading.pooling import DENSE_LAYERS, Pooling, PoolingType
from lanewise.files.errors import ModelFileError
from lanewise.kernels.encoder_rows import average
from lanewise.runtime import Input

_LEAST_SQUARE = 1e-30  # so that a row of zeros stays one


@dataclass(frozen=True, eq=False, repr=False)
class Mean(AcrossTokens):
    x: Rows

    def record(self, run: Recorder, out: Input) -> None:
        run.for_each_row(average, self.size, 64, tokens=run.tokens, x=run.of_all_tokens(self.x), out=out)


def pool(model: Scope, x: Rows, pooling: Pooling) -> Rows:
    """Only the mean takes a node. The first or the last token is just the output that a request asks for."""
    if pooling.type is PoolingType.RANK:
        return _verdict(model, x) if model.is_causal else _classifier(model, x)
    if pooling.type is PoolingType.MEAN:
        x = Mean(x.size, x)
    for name in DENSE_LAYERS:
        if f"{name}.weight" in model:
            has_tanh = model.settings.choice(f"{name}.tanh", False, True)
            x = _as_stored(model, x, name, model.weights.rows(name), "tanh" if has_tanh else None)
    return _unit_length(x) if pooling.normalizes else x


def _unit_length(x: Rows) -> Rows:
    return RmsNorm(x.size, x, np.full(x.size, 1 / sqrt(x.size), np.float32), _LEAST_SQUARE)


def _verdict(model: Scope, x: Rows) -> Rows:
    """The logits of "yes" and of "no"."""
    return _as_stored(model, x, "cls.output", 2)


def _classifier(model: Scope, x: Rows) -> Rows:
    if "cls.output.weight" not in model:
        raise ModelFileError("it cannot rerank: it lacks a classifier, the tensor 'cls.output.weight'")
    if "cls.weight" not in model:
        raise ModelFileError(
            "it cannot rerank: it lacks the pooler that its classifier was trained on, which llama.cpp's converter "
            "leaves out of BERT. Load the model's Hugging Face folder"
        )
    if (labels := model.weights.rows("cls.output")) != 1:
        raise ModelFileError(f"its classifier has {labels:,} labels, and a reranker's has one")
    return _as_stored(model, _as_stored(model, x, "cls", x.size, "tanh"), "cls.output", 1)


def _as_stored(model: Scope, x: Rows, name: str, size: int, activation: str | None = None) -> Rows:
    """A head runs once for a text, so like a router it is not worth quantising."""
    return linear(model, x, {name: size}, role="router", activation=activation)
