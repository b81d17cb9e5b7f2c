"""What guesses add to the time of a pass, as measured on this machine and this model."""

_WEIGHT = 0.1  # of each new measurement
_MOST_SURPRISE = 1.3  # a pass may have compiled a kernel, or lost its core for a while


class PassCosts:
    """Times are relative to a pass of as many sequences with no guesses, since the machine's speed drifts."""

    def __init__(self, share: float) -> None:
        """Until it is measured, a further token is taken to add this `share` of a pass of one."""
        self._share = share
        self._plain: dict[int, float] = {}  # seconds, by the count of sequences
        self._relative: dict[tuple[int, int], float] = {}  # by the counts of sequences and of guesses

    def seconds(self, sequences: int) -> float:
        """Of a pass with no guesses; or 0, if there has been none of this size."""
        return self._plain.get(sequences, 0.0)

    def relative(self, sequences: int, guesses: int) -> float:
        if known := self._relative.get((sequences, guesses)):
            return known
        return self._from_one(sequences + guesses) / self._from_one(sequences)

    def _from_one(self, tokens: int) -> float:
        return self._relative.get((1, tokens - 1)) or 1 + self._share * (tokens - 1)

    def observe(self, sequences: int, guesses: int, seconds: float) -> None:
        """For a pass in which each sequence fed one token, and its guesses."""
        relative = self.relative(sequences, guesses)
        plain = self._plain.setdefault(sequences, seconds / relative)
        surprise = seconds / (plain * relative)
        if surprise < 1 / 2:  # the first was slowed by compiling
            self._plain[sequences] = seconds / relative
            return
        step = 1 + _WEIGHT * (min(surprise, _MOST_SURPRISE) - 1)
        self._plain[sequences] = plain * step
        if guesses:
            self._relative[sequences, guesses] = min(max(relative * step, 1.0), 1 + guesses / sequences)
