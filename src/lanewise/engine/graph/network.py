"""A traced model, and the running of its forward pass: one native call, from token ids to sampled tokens."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lanewise.compiler import Target
from lanewise.engine.graph import recorder
from lanewise.engine.graph.batch import Batch
from lanewise.engine.graph.prediction import Prediction
from lanewise.engine.graph.recorder import Recorder, Shape
from lanewise.engine.graph.rows import Rows
from lanewise.engine.rounding import rounding_to_nearest
from lanewise.engine.state.layout import StateLayout
from lanewise.kernels.attention.heads import PAGE
from lanewise.kernels.sampling import Drawn
from lanewise.kernels.tokens import MOST_GUESSES
from lanewise.ops.sampling import record_sampling
from lanewise.runtime import Plan, Workspace, address, aligned_bytes, divide_up, fresh_pages

WHOLE_TEXTS_IN_A_PASS = 512  # tokens, unless one text has more
_LOGITS_AT_ONCE = 8 << 20
_drawn = Drawn.layout("token", "log_probability").iter_unpack


class Graph(NamedTuple):
    logits: Rows | None  # an encoder has none
    hidden_states: Sequence[Rows]
    layout: StateLayout
    vocabulary: int
    pooled: Rows | None = None  # a text's embedding, or its score
    prediction: Prediction | None = None

    def require_logits(self) -> Rows:
        if self.logits is None:
            raise ValueError("this model is for embed or rerank: it has no logits, so it cannot generate or score text")
        return self.logits


class Network:
    """It runs one pass at a time, and trusts its caller to keep to the vocabulary and to `largest`."""

    def __init__(
        self, graph: Graph, target: Target, threads: int, tokens: int, context: int, check: Callable[[], None]
    ) -> None:
        """A pass has up to `tokens`. `check` raises if the weights have changed."""
        self.graph, self.target, self.threads, self.check_weights = graph, target, threads, check
        self.vocabulary = graph.vocabulary
        outputs = min(tokens, max(_LOGITS_AT_ONCE // self.vocabulary, 2 * (MOST_GUESSES + 1)))
        if not graph.layout.is_causal:  # a text goes in one pass, and all its hidden states may be wanted
            tokens = outputs = max(tokens, context, WHOLE_TEXTS_IN_A_PASS)
        self.largest = Shape(tokens, outputs, outputs, divide_up(context, PAGE) * PAGE)
        self._plans: dict[Rows, Plan] = {}
        results = [each for each in (graph.logits, graph.pooled) if each]
        self._workspace = Workspace(fresh_pages, max(self.plan(each).workspace_size for each in results))
        self._result = fresh_pages(4 * outputs * max(each.size for each in (*results, *graph.hidden_states)))
        self._drawn = aligned_bytes(outputs * Drawn.size)
        self._drawn_bytes = self._drawn.data
        self.carried = np.empty((outputs, graph.prediction.previous.size if graph.prediction else 0), np.float32)
        self._addresses = address(self._result), address(self._drawn), address(self.carried)

    @property
    def nbytes(self) -> int:
        """The most that its passes take."""
        return self._workspace.size + self._result.nbytes + self.carried.nbytes

    def plan(self, result: Rows) -> Plan:
        """`result` is some logits, which are then sampled, or the pooled row, or one of the hidden states."""
        if result not in self._plans:
            self._plans[result] = self._record(result)
        return self._plans[result]

    @rounding_to_nearest()
    def _record(self, result: Rows) -> Plan:
        run = Recorder(self.target, self.threads, self.largest, self.graph.layout)
        prediction = self.graph.prediction
        is_guess = prediction is not None and result in prediction.logits
        if prediction and is_guess:
            run.record(result, [prediction.carried_out], given=prediction.previous)
        elif prediction and result in (self.graph.logits, self.graph.pooled):  # the passes whose state is shared
            run.record(result, prediction.upkeep)
        else:
            run.record(result)
        if is_guess or result is self.graph.logits:
            places = recorder.RESULT, recorder.DRAW_TABLE, recorder.DRAWN
            record_sampling(run, self.target, result.size, recorder.OUTPUTS, *places)
        return run.plan(len(recorder.INPUTS), from_ram=True)

    def forward(self, batch: Batch, result: Rows) -> bool:
        """Returns False if `stop` cut it short."""
        plan = self.plan(result)
        if plan.workspace_size > self._workspace.size:
            self._workspace = Workspace(fresh_pages, plan.workspace_size)
        tables, shape = batch.lay_out()
        self.check_weights()
        finished = plan.run_in(self._workspace, self.threads, (*tables, *self._addresses), shape)
        self.check_weights()
        return finished

    def stop(self) -> None:
        """From any thread."""
        self._workspace.stop()

    def drawn(self, first: int, count: int) -> list[tuple[int, float]]:
        """The token and the log probability of some of the last pass's outputs."""
        return list(_drawn(self._drawn_bytes[first * Drawn.size : (first + count) * Drawn.size]))

    def rows(self, result: Rows, first: int, count: int) -> NDArray[np.float32]:
        """A view of some of the last pass's outputs."""
        return self._result.view(np.float32)[first * result.size :][: count * result.size].reshape(count, result.size)
