"""From token ids to rows, and from rows to logits."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lanewise.engine.graph.recorder import Recorder
from lanewise.engine.graph.rows import Rows
from lanewise.engine.layers.linear import Linear, Weight
from lanewise.engine.layers.scaling import longest_context
from lanewise.engine.layers.scope import Scope
from lanewise.kernels import rows as kernels
from lanewise.kernels.dequantize import dequantize
from lanewise.kernels.encoder_rows import add_looked_up
from lanewise.runtime import Input, Step, address

_TABLE = "token_embd"


@dataclass(frozen=True, eq=False, repr=False)
class Embedding(Rows):
    table: Weight

    def record(self, run: Recorder, out: Input) -> None:
        w, scale = self.table.factor.w, self.table.factor.scale
        kernel = dequantize.address(w.target, w.layout)
        run.for_each_row(
            kernels.embed, self.size, 8, tokens=run.tokens, kernel=kernel, **w.operand, scale=scale, out=out
        )


@dataclass(frozen=True, eq=False, repr=False)
class LookedUp(Rows):
    """`x`, plus the row of a table that a field of each token names. A table of one row serves every token."""

    x: Rows
    table: NDArray[np.float32]
    field: str

    def record(self, run: Recorder, out: Input) -> None:
        table, stride = address(self.table), 4 * self.size if len(self.table) > 1 else 0
        call = add_looked_up.bind(
            run.target, self.size, self.field, tokens=run.tokens, x=run[self.x], table=table, stride=stride, out=out
        )
        run.add(Step(call, run.count, 16 * self.size))


@dataclass(frozen=True, eq=False, repr=False)
class SoftCap(Rows):
    x: Rows
    cap: float

    def record(self, run: Recorder, out: Input) -> None:
        run.for_each_row(kernels.soft_cap, self.size, 4, x=run[self.x], cap=self.cap, out=out)


def embed(model: Scope, scale: float = 1.0) -> Rows:
    model.shared[_TABLE] = table = model.matrix(_TABLE, vocabulary_size(model), model.size, role="vocabulary")
    return Embedding(model.size, Weight(table, scale=scale))


def vocabulary_size(model: Scope) -> int:
    return model.weights.rows(model.prefix + _TABLE)


def add_positions(model: Scope, x: Rows) -> Rows:
    """Learned ones. A folder's table may start with rows that no position has."""
    offset = model.settings.count("position_offset", 0, least=0)
    table = model.array("position_embd.weight", offset + longest_context(model.settings), x.size)
    return LookedUp(x.size, x, table[offset:], "position")


def add_types(model: Scope, x: Rows) -> Rows:
    """They tell the second text of a pair from the first."""
    if "token_types.weight" not in model:
        return x
    rows = model.weights.rows("token_types")
    is_vector = rows == x.size  # as a GGUF file may have a single row
    table = model.array("token_types.weight", 1 if is_vector else rows, x.size)
    return LookedUp(x.size, x, table if model.settings.choice("has_token_types", True, False) else table[:1], "type")


def unembed(model: Scope, x: Rows, scale: float = 1.0, cap: float = 0.0) -> Rows:
    """The logits, from the last hidden state. A model with no output matrix uses its embeddings."""
    model.hidden_states.append(x)
    vocabulary, is_tied = vocabulary_size(model), "output.weight" not in model
    matrix = model.shared[_TABLE] if is_tied else model.matrix("output", vocabulary, x.size, role="vocabulary")
    logits = Linear(vocabulary, x, [Weight(matrix, scale=scale)])
    return SoftCap(vocabulary, logits, cap) if cap else logits
