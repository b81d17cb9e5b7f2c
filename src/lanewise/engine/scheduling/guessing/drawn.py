"""`DrawnDraft`: guesses that take time to make, one after another, each with a probability of its own."""

from abc import abstractmethod
from bisect import bisect
from math import exp

from lanewise.engine.scheduling.guessing.draft import Draft, Guess, Worth
from lanewise.engine.scheduling.guessing.lookup import Lookup
from lanewise.engine.state.sequence import SequenceState

_CONFIDENCES = 0.2, 0.35, 0.5, 0.65, 0.8, 0.93  # the draft's own probabilities, which part the kinds of guess
_PRIORS = 0.3, 0.42, 0.55, 0.68, 0.8, 0.9, 0.97
_DRIFT = 0.05
_MOST_ROUNDS_SKIPPED = 15


class DrawnDraft(Draft):
    """It draws from the request's own random numbers. Where the text so far guesses as well, that does it for free."""

    def __init__(self, vocabulary: int) -> None:
        """`vocabulary` is that of the model that it guesses for."""
        super().__init__(_PRIORS)
        self._vocabulary, self._lookup = vocabulary, Lookup()
        self._kind_shares = [1 / len(_PRIORS)] * len(_PRIORS)  # of its recent guesses
        self._rounds_skipped = self._most = 0
        self._least_chance = 0.0

    @property
    def offers(self) -> list[Guess]:
        return self.guesses or self._lookup.guesses

    @property
    @abstractmethod
    def _seconds(self) -> float:
        """What a guess takes to make."""

    @abstractmethod
    def _begin(self, tokens: list[int], state: SequenceState, most: int) -> int:
        """Returns how many guesses it can make."""

    def _guess(self, tokens: list[int], state: SequenceState, most: int, worth: Worth) -> None:
        self._lookup.start(tokens, state, most, worth)
        self._least_chance, self._most = worth(self._seconds), 0
        if any(guess.chance >= self._usual_hit_rate for guess in self._lookup.guesses[:1]):
            return
        if self._usual_hit_rate < self._least_chance and self._rounds_skipped < _MOST_ROUNDS_SKIPPED:
            self._rounds_skipped += 1  # but it tries now and then, or it would never learn better
            return
        self._rounds_skipped, self._most = 0, self._begin(tokens, state, most)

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
