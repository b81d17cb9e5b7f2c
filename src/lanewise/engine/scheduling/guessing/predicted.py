"""Guesses from the model's own hidden states: by its block for multi-token prediction, or by its assistant."""

from dataclasses import replace
from time import perf_counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lanewise.engine.graph.batch import Batch, draw
from lanewise.engine.graph.network import Network
from lanewise.engine.graph.prediction import Prediction
from lanewise.engine.sampling import Sampler
from lanewise.engine.sampling.options import Options
from lanewise.engine.scheduling.guessing.costs import PassCosts
from lanewise.engine.scheduling.guessing.drawn import DrawnDraft
from lanewise.engine.state.sequence import SequenceState

_RECENT, _MOST_UNCOMMON = 48, 10  # tokens: with more than this among those, it needs the whole vocabulary


class _Next(NamedTuple):
    """What a draft feeds next."""

    draft: Predicted
    state: SequenceState
    token: int
    position: int
    previous: NDArray[np.float32]
    head: int  # which of the logits it wants


class Predictor:
    """Runs the passes that a model's drafts share. Only the thread whose turn it is uses it."""

    def __init__(self, network: Network, prediction: Prediction) -> None:
        self.network, self.heads, self.has_cache = network, prediction.logits, prediction.has_cache
        self.costs = PassCosts(0.0)
        self.waiting: list[_Next] = []

    def run(self) -> None:
        feeds, self.waiting = self.waiting, []
        while feeds:
            feeds = self._forward(feeds)

    def _forward(self, feeds: list[_Next]) -> list[_Next]:
        network, batch, head = self.network, Batch(), max(feed.head for feed in feeds)
        start = perf_counter()
        for row, feed in enumerate(feeds):
            sampler, settled = feed.draft.samplers[head], feed.state.length
            position, last = (feed.position, feed.position) if self.has_cache else (settled, settled - 1)
            drawing = draw(sampler.settings, 0, 0, sampler.random_bits(feed.position + 1), 0)
            batch.add_guess(feed.state, feed.token, position, last, drawing)
            network.carried[row] = feed.previous
        if not network.forward(batch, self.heads[head]):
            return []
        self.costs.observe(len(feeds), 0, perf_counter() - start)
        results = zip(feeds, network.drawn(0, len(feeds)), network.carried[: len(feeds)].copy(), strict=True)
        return [
            feed._replace(token=token, position=feed.position + 1, previous=hidden)
            for feed, (token, log_probability), hidden in results
            if feed.draft.take(token, log_probability)
        ]


class Predicted(DrawnDraft):
    """It writes any keys of its own into the request's own pages, past their end."""

    def __init__(self, predictor: Predictor, options: Options) -> None:
        super().__init__(predictor.network.vocabulary)
        # A penalty would look up tokens that are not among the logits.
        options = replace(options, repetition_penalty=1, presence_penalty=0, frequency_penalty=0)
        self.samplers = [Sampler(options, head.size, 0) for head in predictor.heads]
        self._predictor = predictor
        self._previous: NDArray[np.float32] | None = None

    def after_pass(self, network: Network, row: int) -> None:
        self._previous = network.carried[row].copy()

    @property
    def _seconds(self) -> float:
        return self._predictor.costs.seconds(1)

    def _begin(self, tokens: list[int], state: SequenceState, most: int) -> int:
        if self._previous is None or state.length != len(tokens) - 1 or state.room < 1:
            return 0
        heads = self._predictor.heads
        uncommon = sum(token >= heads[0].size for token in tokens[-_RECENT:])
        head = len(heads) - 1 if uncommon > _MOST_UNCOMMON else 0
        self._predictor.waiting.append(_Next(self, state, tokens[-1], state.length, self._previous, head))
        return min(most, state.room)

    def finish(self) -> None:
        self._predictor.run()
