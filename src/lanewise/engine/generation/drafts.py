"""Guesses at the next tokens. The model checks several in one pass, and keeps a guess only if it draws that token."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from lanewise.engine.generation.sampling import Sampler
from lanewise.engine.network import Feed, History, Network

_MATCHES = {4: 7, 3: 3, 2: 1}  # how many tokens match, and how many guesses that is worth


class Draft(Protocol):
    def guess(self, tokens: list[int], most: int) -> Sequence[int]:
        """Up to `most` tokens to follow these, which only ever grow from one call to the next."""


class Lookup:
    """What followed the last time that the text ended in this way."""

    def __init__(self) -> None:
        self._following: dict[tuple[int, ...], int] = {}
        self._indexed = 0

    def guess(self, tokens: list[int], most: int) -> Sequence[int]:
        for position in range(self._indexed, len(tokens)):
            for length in _MATCHES:
                self._following[tuple(tokens[max(position - length, 0) : position])] = position
        self._indexed = len(tokens)
        for length, worth in _MATCHES.items():
            if len(tokens) > length and (start := self._following.get(tuple(tokens[-length:]))):
                return tokens[start : start + min(most, worth)]
        return ()


class DraftModel:
    """What a smaller model draws from the same random numbers."""

    def __init__(self, network: Network, history: History, context: int, sampler: Sampler) -> None:
        self._network, self._history, self._context, self._sampler = network, history, context, sampler

    def guess(self, tokens: list[int], most: int) -> Sequence[int]:
        network, history, text = self._network, self._history, list(tokens)
        history.rewind(text)
        if max(text[len(history.tokens) :]) >= network.vocabulary:
            return ()
        with suppress(ValueError):  # its logits are not finite, which must not spoil the reply
            while len(text) < min(len(tokens) + most, self._context):
                pending = text[len(history.tokens) :]
                is_last = len(pending) <= network.batch
                for logits in network.forward([Feed(history, pending[: network.batch], int(is_last))]):
                    text.append(self._sampler.draw(logits, text))
        return text[len(tokens) :]
