"""Guesses from a smaller model."""

import weakref
from collections.abc import Sequence

from lanewise.engine.graph.network import Network
from lanewise.engine.sampling import Sampler
from lanewise.engine.sampling.options import Options
from lanewise.engine.scheduling.generation import Drawing
from lanewise.engine.scheduling.guessing.draft import Worth
from lanewise.engine.scheduling.guessing.drawn import DrawnDraft
from lanewise.engine.scheduling.scheduler import Scheduler
from lanewise.engine.state.sequence import SequenceState

_FED_IN_A_ROUND = 512  # tokens of a long prompt: everyone waits meanwhile


class DraftModel(DrawnDraft):
    """Its prefix cache carries it from round to round."""

    def __init__(self, scheduler: Scheduler, options: Options, prompt_length: int, vocabulary: int) -> None:
        super().__init__(vocabulary)
        self._scheduler, self._fed = scheduler, 0
        self._sampler = Sampler(options, scheduler.network.vocabulary, prompt_length)
        self._request: _Guessing | None = None

    @property
    def _seconds(self) -> float:
        return self._scheduler.costs.seconds(1)

    def _guess(self, tokens: list[int], state: SequenceState, most: int, worth: Worth) -> None:
        if self._request:  # an interrupt may have left it running, and its guesses would now be misplaced
            self._scheduler.cancel(self._request)
        self._request = None
        super()._guess(tokens, state, most, worth)

    def _begin(self, tokens: list[int], state: SequenceState, most: int) -> int:
        scheduler, self._fed = self._scheduler, min(len(tokens), self._fed + _FED_IN_A_ROUND)
        # Waiting for a busy scheduler could be waiting for oneself.
        if len(tokens) < scheduler.context and max(tokens) < scheduler.network.vocabulary and not scheduler.is_busy:
            self._request = _Guessing(tokens[: self._fed], scheduler.network, self._sampler, self)
            scheduler.add(self._request)
        return min(most, scheduler.context - len(tokens)) if self._fed == len(tokens) else 0

    def finish(self) -> None:
        if self._request:
            self._scheduler.run_to_end(self._request)


class _Guessing(Drawing):
    """Whatever goes wrong, it only ends early."""

    def __init__(self, tokens: list[int], network: Network, sampler: Sampler, owner: DraftModel) -> None:
        super().__init__(tokens, network.graph.require_logits(), sampler)
        self._owner = weakref.ref(owner)  # which would otherwise keep itself, and both models, alive
        self.checkpoints, self.keeps_its_end = {len(tokens)}, False

    def accept(self, network: Network, row: int, drawn: Sequence[tuple[int, float]]) -> int:
        ((token, log_probability),) = drawn
        if (owner := self._owner()) and owner.take(token, log_probability):
            self.first_output = len(self.tokens)
            self.tokens.append(token)
        else:
            self.is_done = True
        return 0

    def fail(self, error: Exception) -> None:
        self.is_done = True

    def cancel(self) -> None:
        self.is_done = True

    recover = cancel
