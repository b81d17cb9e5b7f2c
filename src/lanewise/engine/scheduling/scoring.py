"""Requests for what a model makes of given tokens. They draw nothing."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lanewise.engine.graph.batch import draw
from lanewise.engine.graph.network import Network
from lanewise.engine.graph.rows import Rows
from lanewise.engine.sampling.logprobs import top_logprobs
from lanewise.engine.scheduling.request import Request


class Evaluation(Request):
    """`out` gets an entry of this shape for each output."""

    def __init__(self, tokens: list[int], first_output: int, result: Rows, *shape: int) -> None:
        super().__init__(tokens, first_output, result)
        self.out: NDArray[np.float32] = np.empty((max(len(tokens) - first_output, 0), *shape), np.float32)
        self.error: Exception | None = None
        self._skipped = first_output
        self.recover()

    def _add(self, entries: ArrayLike, count: int) -> None:
        self.out[self.first_output - self._skipped :][:count] = entries
        self.first_output += count
        self.recover()

    def fail(self, error: Exception) -> None:
        self.error, self.is_done = error, True

    def cancel(self) -> None:
        self.is_done = True

    def recover(self) -> None:
        if self.first_output >= len(self.tokens):
            self.is_done = True


class Readout(Evaluation):
    """Each token's logits, or one of its hidden states."""

    def __init__(self, tokens: list[int], result: Rows, first_output: int = 0) -> None:
        super().__init__(tokens, first_output, result, result.size)

    def draws(self, start: int, stop: int) -> list[bytes]:
        return [draw(0, 0, 0, 0, 0)] * (stop - start)

    def accept(self, network: Network, row: int, drawn: Sequence[tuple[int, float]]) -> int:
        self._add(network.rows(self.result, row, len(drawn)), len(drawn))
        return 0


class Pooled(Readout):
    """One row for the whole text."""

    def __init__(self, tokens: list[int], result: Rows) -> None:
        super().__init__(tokens, result, len(tokens) - 1)


class Scoring(Evaluation):
    """The log probability of each token from `first` on."""

    def __init__(self, tokens: list[int], first: int, logits: Rows, top_count: int = 0) -> None:
        super().__init__(tokens[:-1], first - 1, logits)
        self._following, self._top_count = tokens[1:], top_count
        self.tops: dict[int, dict[int, float]] = {}  # the likeliest tokens, by the position that they are for

    def draws(self, start: int, stop: int) -> list[bytes]:
        return [draw(0, 0, 0, token, 0) for token in self._following[start:stop]]

    def accept(self, network: Network, row: int, drawn: Sequence[tuple[int, float]]) -> int:
        if self._top_count:
            rows = zip(network.rows(self.result, row, len(drawn)), drawn, strict=True)
            for position, (logits, scored) in enumerate(rows, self.first_output + 1):
                self.tops[position] = top_logprobs(logits, self._top_count, *scored)
        self._add([log_probability for _, log_probability in drawn], len(drawn))
        return 0
