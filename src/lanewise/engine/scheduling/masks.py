"""The tokens that a reply's grammar allows: next, and after each of its guesses."""

from collections.abc import Callable, Sequence, Set
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from lanewise.text.failures import SchemaError

if TYPE_CHECKING:
    from lanewise.text.grammar import Constraint


class Masks:
    """`rows` has one for each of a pass's draws."""

    def __init__(self, start: Callable[[], Constraint], vocabulary: int, ends: Set[int]) -> None:
        self._start, self._vocabulary, self._ends = start, vocabulary, ends
        self.constraint = start()
        self.rows: list[NDArray[np.bool_]] = []

    def prepare(self, reply: Callable[[], Sequence[int]], guesses: Sequence[int]) -> Sequence[int]:
        """Returns the guesses that the grammar allows. `reply` gives the tokens so far."""
        self.rows = [self.constraint.allowed(self._vocabulary)]
        try:
            self._look_ahead(guesses)
        except SchemaError:  # which may be only a wrong guess's, and leaves the constraint unusable
            self.constraint = self._start()
            for token in reply():
                self.constraint.consume(token)
        return guesses[: len(self.rows) - 1]

    def _look_ahead(self, guesses: Sequence[int]) -> None:
        constraint, consumed = self.constraint, 0
        for guess in guesses:
            if guess in self._ends or not self.rows[-1][guess]:
                break
            constraint.consume(guess)
            consumed += 1
            if constraint.is_complete:
                break
            self.rows.append(constraint.allowed(self._vocabulary))
        if consumed:
            constraint.take_back(consumed)
