"""Guesses at the next tokens. The model checks several in one pass, and keeps a guess only if it draws that token."""

from collections.abc import Sequence

from lanewise.engine.graph.network import Network
from lanewise.engine.sampling import Sampler
from lanewise.engine.sampling.options import Options
from lanewise.engine.scheduling.generation import Drawing
from lanewise.engine.scheduling.request import Draft
from lanewise.engine.scheduling.scheduler import Scheduler

_MATCHES = {4: 7, 3: 3, 2: 1}  # how many tokens match, and how many guesses that is worth
_FED_IN_A_ROUND = 512  # tokens of a long prompt, by a draft model: everyone waits meanwhile


class Lookup(Draft):
    """What followed the last time that the text ended in this way."""

    def __init__(self) -> None:
        super().__init__()
        self._following: dict[tuple[int, ...], int] = {}
        self._indexed = 0
        self._found: Sequence[int] = ()

    def start(self, tokens: list[int], most: int) -> None:
        for position in range(self._indexed, len(tokens)):
            for length in _MATCHES:
                self._following[tuple(tokens[max(position - length, 0) : position])] = position
        self._indexed, self._found = len(tokens), ()
        for length, worth in _MATCHES.items():
            if len(tokens) > length and (start := self._following.get(tuple(tokens[-length:]))):
                self._found = tokens[start : start + min(most, worth)]
                return

    def finish(self) -> Sequence[int]:
        return self._found


class DraftModel(Draft):
    """What a smaller model draws from the same random numbers. Its prefix cache carries it from round to round."""

    def __init__(self, scheduler: Scheduler, options: Options, prompt_length: int, vocabulary: int) -> None:
        """`vocabulary` is that of the model that it guesses for."""
        super().__init__()
        self._scheduler, self._vocabulary = scheduler, vocabulary
        self._sampler = Sampler(options, scheduler.network.vocabulary, prompt_length)
        self._request: _Guessing | None = None
        self._fed, self._has_caught_up = 0, False

    def start(self, tokens: list[int], most: int) -> None:
        network, self._request = self._scheduler.network, None
        self._fed = min(len(tokens), self._fed + _FED_IN_A_ROUND)
        self._has_caught_up = self._fed == len(tokens)
        most = min(most if self._has_caught_up else 1, self._scheduler.context - len(tokens))
        # Waiting for a busy scheduler could be waiting for oneself.
        if most > 0 and max(tokens) < network.vocabulary and not self._scheduler.is_busy:
            self._request = _Guessing(tokens[: self._fed], network, self._sampler, most, self._vocabulary)
            self._scheduler.add(self._request)

    def finish(self) -> Sequence[int]:
        if not (request := self._request):
            return ()
        self._scheduler.run_to_end(request)
        return request.tokens[request.prompt_length :] if self._has_caught_up else ()


class _Guessing(Drawing):
    """Whatever goes wrong, it only ends early."""

    def __init__(self, tokens: list[int], network: Network, sampler: Sampler, most: int, vocabulary: int) -> None:
        super().__init__(tokens, network.graph.require_logits(), sampler)
        self._stop, self._vocabulary = len(tokens) + most, vocabulary
        self.checkpoints, self.keeps_its_end = {len(tokens)}, False

    def accept(self, network: Network, row: int, drawn: Sequence[tuple[int, float]]) -> int:
        ((token, _),) = drawn
        if is_usable := 0 <= token < self._vocabulary:
            self.first_output = len(self.tokens)
            self.tokens.append(token)
        self.is_done = not is_usable or len(self.tokens) == self._stop
        return 0

    def fail(self, error: Exception) -> None:
        self.is_done = True

    def cancel(self) -> None:
        self.is_done = True

    recover = cancel
