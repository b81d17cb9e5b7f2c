"""Multi-token prediction (MTP): one more block, which takes a token and the hidden state before it."""

from collections.abc import Callable
from dataclasses import dataclass

from lanewise.engine.graph.prediction import Prediction
from lanewise.engine.graph.recorder import CARRIED, SEQUENCES, SPAN_TABLE, Recorder, in_order
from lanewise.engine.graph.rows import Rows
from lanewise.engine.layers.columns import side_by_side
from lanewise.engine.layers.linear import Linear, Weight, linear
from lanewise.engine.layers.scope import PREDICTION_INPUT, Scope
from lanewise.kernels.recurrent.delay import delay, state_size
from lanewise.kernels.rows import scale_rows
from lanewise.ops.projection import Section, record_projection
from lanewise.runtime import Input, Step

_COMMON_TOKENS = 32_768  # BPE numbers its tokens as it finds them, so the commonest come first


@dataclass(frozen=True, eq=False, repr=False)
class Delayed(Rows):
    is_stateful = True
    x: Rows
    offset: int

    def record(self, run: Recorder, out: Input) -> None:
        call = delay.bind(run.target, self.size, spans=SPAN_TABLE, offset=self.offset, x=run[self.x], out=out)
        run.add(Step(call, SEQUENCES, 16 * self.size))


class CarriedIn(Rows):
    def record(self, run: Recorder, out: Input) -> None:
        raise AssertionError("a pass is given these rows")


@dataclass(frozen=True, eq=False, repr=False)
class CarriedOut(Rows):
    x: Rows

    def record(self, run: Recorder, out: Input) -> None:
        run.for_each_row(scale_rows, self.size, x=run[self.x], scale=1.0, out=CARRIED)


@dataclass(frozen=True, eq=False, repr=False)
class FirstLogits(Rows):
    x: Rows
    weight: Weight

    def record(self, run: Recorder, out: Input) -> None:
        record_projection(run, [Section([self.weight.factor], range(self.size))], run[self.x], run.count, out)


def predict_further(
    model: Scope,
    embedded: Rows,
    logits: Rows,
    norm: Callable[[Scope, str, Rows], Rows],
    layers: Callable[[Scope, Rows], Rows],
) -> None:
    """If the file has the block. Its keys at a position depend on no later token, so prefixes can share them."""
    block, size = model.block(model.block_count), model.size
    if f"{PREDICTION_INPUT}.weight" not in block:
        return
    assert isinstance(logits, Linear)
    previous = Delayed(size, logits.x, model.state.add_recurrent(state_size(size)))
    joined = side_by_side(norm(block, "nextn.enorm", embedded), norm(block, "nextn.hnorm", previous))
    x = layers(block, linear(block, joined, {PREDICTION_INPUT: size}))
    has_own_norm = "nextn.shared_head_norm.weight" in block
    x = norm(block, "nextn.shared_head_norm", x) if has_own_norm else norm(model, "output_norm", x)
    model.weights.skip(f"{block.prefix}nextn.embed_tokens.", f"{block.prefix}nextn.shared_head_head.")  # copies

    caching = [node for node in in_order([x], given=previous) if node.is_stateful]
    counts = sorted({min(_COMMON_TOKENS, logits.size), logits.size})
    heads: list[Rows] = [FirstLogits(count, x, logits.weights[0]) for count in counts]
    model.prediction = Prediction([*caching, CarriedOut(size, logits.x)], previous, CarriedOut(size, x), heads, True)
