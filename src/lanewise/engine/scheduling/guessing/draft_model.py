"""Guesses from a smaller model."""

import weakref
from bisect import bisect
from collections.abc import Sequence
from math import exp

from lanewise.engine.graph.network import Network
from lanewise.engine.sampling import Sampler
from lanewise.engine.sampling.options import Options
from lanewise.engine.scheduling.generation import Drawing
from lanewise.engine.scheduling.guessing.draft import Draft, Worth
from lanewise.engine.scheduling.scheduler import Scheduler

_FED_IN_A_ROUND = 512  # tokens of a long prompt: everyone waits meanwhile
_CONFIDENCES = 0.2, 0.35, 0.5, 0.65, 0.8, 0.93  # the draft's own probabilities, which part the kinds of guess
_PRIORS = 0.3, 0.42, 0.55, 0.68, 0.8, 0.9, 0.97
_DRIFT = 0.05
_MOST_ROUNDS_SKIPPED = 15


class DraftModel(Draft):
    """What it draws from the same random numbers. Its prefix cache carries it from round to round."""

    def __init__(self, scheduler: Scheduler, options: Options, prompt_length: int, vocabulary: int) -> None:
        """`vocabulary` is that of the model that it guesses for."""
        super().__init__(_PRIORS)
        self._scheduler, self._vocabulary = scheduler, vocabulary
        self._sampler = Sampler(options, scheduler.network.vocabulary, prompt_length)
        self._request: _Guessing | None = None
        self._kind_shares = [1 / len(_PRIORS)] * len(_PRIORS)  # of its recent guesses
        self._fed = self._rounds_skipped = 0
        self._most, self._least_chance = 0, 0.0

    def _guess(self, tokens: list[int], most: int, worth: Worth) -> None:
        scheduler = self._scheduler
        if self._request:  # an interrupt may have left it running, and its guesses would now be misplaced
            scheduler.cancel(self._request)
        self._request = None
        self._least_chance = worth(scheduler.costs.seconds(1))
        if self._usual_hit_rate < self._least_chance and self._rounds_skipped < _MOST_ROUNDS_SKIPPED:
            self._rounds_skipped += 1  # but it tries now and then, or it would never learn better
            return
        self._rounds_skipped, self._fed = 0, min(len(tokens), self._fed + _FED_IN_A_ROUND)
        self._most = min(most, scheduler.context - len(tokens)) if self._fed == len(tokens) else 0
        # Waiting for a busy scheduler could be waiting for oneself.
        if len(tokens) < scheduler.context and max(tokens) < scheduler.network.vocabulary and not scheduler.is_busy:
            self._request = _Guessing(tokens[: self._fed], scheduler.network, self._sampler, self)
            scheduler.add(self._request)

    def finish(self) -> None:
        if self._request:
            self._scheduler.run_to_end(self._request)

    @property
    def _usual_hit_rate(self) -> float:
        return sum(share * self.hit_rate(kind) for kind, share in enumerate(self._kind_shares))

    def take(self, token: int, log_probability: float) -> bool:
        """Returns whether another guess is worth making."""
        if not (self._most and 0 <= token < self._vocabulary):
            return False
        self.add(token, kind := bisect(_CONFIDENCES, exp(log_probability)))
        self._kind_shares = [share + _DRIFT * ((each == kind) - share) for each, share in enumerate(self._kind_shares)]
        return len(self.guesses) < self._most and self.chance_so_far * self._usual_hit_rate >= self._least_chance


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
