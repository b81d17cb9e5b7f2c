"""`Draft`: a source of guesses, which learns how often each kind of them is right."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from lanewise.engine.graph.network import Network
from lanewise.engine.state.sequence import SequenceState

_PRIOR_WEIGHT = 6.0  # as so many guesses
_MEMORY = 0.96  # for each guess of the kind, since a reply moves between prose and quoting

type Worth = Callable[[float], float]  # the least chance that is worth a guess which takes these seconds to make


class Guess(NamedTuple):
    token: int
    kind: int
    chance: float  # that it and those before it are all right


class Draft(ABC):
    """For one request. All of a pass's are started before any is finished, so they can share."""

    def __init__(self, priors: Sequence[float]) -> None:
        """`priors` has the usual chance of each kind of guess."""
        self._priors = priors
        self._hits, self._trials = [0.0] * len(priors), [0.0] * len(priors)
        self._position = 0  # of the first of the guesses
        self.guesses: list[Guess] = []

    def start(self, tokens: list[int], state: SequenceState, most: int, worth: Worth) -> None:
        """Asks for up to `most` to follow these tokens, which only ever grow from one call to the next.

        It learns from the last guesses even if they were not used, so it finds out when guessing would pay again.
        """
        for guess, token in zip(self.guesses, tokens[self._position :], strict=False):
            self._hits[guess.kind] = self._hits[guess.kind] * _MEMORY + (guess.token == token)
            self._trials[guess.kind] = self._trials[guess.kind] * _MEMORY + 1
            if guess.token != token:
                break
        self._position, self.guesses = len(tokens), []
        self._guess(tokens, state, most, worth)

    def finish(self) -> None:  # noqa: B027
        """After this, `offers` is whole."""

    @property
    def offers(self) -> list[Guess]:
        return self.guesses

    def after_pass(self, network: Network, row: int) -> None:  # noqa: B027
        """That row of the pass's outputs gave the request's last token."""

    @abstractmethod
    def _guess(self, tokens: list[int], state: SequenceState, most: int, worth: Worth) -> None: ...

    def add(self, token: int, kind: int) -> None:
        self.guesses.append(Guess(token, kind, self.chance_so_far * self.hit_rate(kind)))

    @property
    def chance_so_far(self) -> float:
        return self.guesses[-1].chance if self.guesses else 1.0

    def hit_rate(self, kind: int) -> float:
        return (self._hits[kind] + _PRIOR_WEIGHT * self._priors[kind]) / (self._trials[kind] + _PRIOR_WEIGHT)
