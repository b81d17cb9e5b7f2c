"""From token ids to rows, and from rows to logits."""

from dataclasses import dataclass

from lanewise.engine.graph.recorder import Recorder
from lanewise.engine.graph.rows import Rows
from lanewise.engine.layers.linear import Linear, Weight
from lanewise.engine.layers.scope import Scope
from lanewise.kernels import rows as kernels
from lanewise.kernels.dequantize import dequantize
from lanewise.runtime import Input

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
class SoftCap(Rows):
    x: Rows
    cap: float

    def record(self, run: Recorder, out: Input) -> None:
        run.for_each_row(kernels.soft_cap, self.size, 4, x=run[self.x], cap=self.cap, out=out)


def embed(model: Scope, scale: float = 1.0) -> Rows:
    model.shared[_TABLE] = table = model.matrix(_TABLE, model.weights.rows(_TABLE), model.size, role="vocabulary")
    return Embedding(model.size, Weight(table, scale=scale))


def unembed(model: Scope, x: Rows, scale: float = 1.0, cap: float = 0.0) -> Rows:
    """The logits, from the last hidden state. A model with no output matrix uses its embeddings."""
    model.hidden_states.append(x)
    vocabulary, is_tied = model.weights.rows(_TABLE), "output.weight" not in model
    matrix = model.shared[_TABLE] if is_tied else model.matrix("output", vocabulary, x.size, role="vocabulary")
    logits = Linear(vocabulary, x, [Weight(matrix, scale=scale)])
    return SoftCap(vocabulary, logits, cap) if cap else logits
