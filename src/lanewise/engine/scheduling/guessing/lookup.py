"""Guesses from the text so far."""

import sys

from lanewise.engine.scheduling.guessing.draft import Draft, Worth
from lanewise.engine.state.sequence import SequenceState

# By how many tokens match. The last is for that many or more.
_PRIORS = 0.0, 0.17, 0.33, 0.48, 0.58, 0.66, 0.72, 0.76, 0.8, 0.83, 0.85, 0.87, 0.93
_LONGEST = len(_PRIORS) - 1
_REACH = 16_384  # tokens


class Lookup(Draft):
    """What followed the last time that the text ended in this way, for the longest ending that it has had before."""

    def __init__(self) -> None:
        super().__init__(_PRIORS)
        self._text = ""  # a character for each token, since Python searches text quickly

    def _guess(self, tokens: list[int], state: SequenceState, most: int, worth: Worth) -> None:
        self._text += "".join([chr(token % sys.maxunicode) for token in tokens[len(self._text) :]])
        length, following = self._longest_match()
        if not length:
            return
        period = len(tokens) - following  # a match that runs into the guesses goes round again
        for index in range(most):
            self.add(tokens[following + index % period], min(length + index, _LONGEST))

    def _longest_match(self) -> tuple[int, int]:
        """Its length, and where it ends. A longer one can end no later than a shorter one."""
        text, oldest = self._text, max(len(self._text) - _REACH, 0)
        best, end = (0, 0), len(text) - 1
        for length in range(1, min(_LONGEST, end) + 1):
            if (start := text.rfind(text[-length:], oldest, end)) < 0:
                break
            end = start + length
            best = length, end
        return best
