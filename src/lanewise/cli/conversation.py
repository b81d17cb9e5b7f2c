"""The turns of a chat, kept within the model's context."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lanewise.engine.model import Model
from lanewise.engine.scheduling.generation import ContextError
from lanewise.text.prompts import opening

Message = dict[str, str]


class Conversation:
    def __init__(self, model: Model, system: str | None, variables: Mapping[str, Any], max_tokens: int | None) -> None:
        self._model, self._opening, self._variables = model, opening(system), variables
        self._room = min(model.context // 4, model.context if max_tokens is None else max_tokens)  # for a reply
        self._turns: list[tuple[Message, Message]] = []

    def clear(self) -> None:
        self._turns.clear()

    def prompt(self, question: str) -> tuple[list[int], int]:
        """Its tokens, and how many of the oldest turns were forgotten to make room. If it cannot fit, none is."""
        for dropped in range(len(self._turns)):
            with suppress(ContextError):
                if len(tokens := self._tokens(question, dropped)) + self._room <= self._model.context:
                    break
        else:
            dropped = len(self._turns)
            tokens = self._tokens(question, dropped)
        del self._turns[:dropped]
        return tokens, dropped

    def add(self, question: str, answer: str) -> None:
        self._turns.append(({"role": "user", "content": question}, {"role": "assistant", "content": answer}))

    def _tokens(self, question: str, dropped: int) -> list[int]:
        earlier = [message for turn in self._turns[dropped:] for message in turn]
        messages = [*self._opening, *earlier, {"role": "user", "content": question}]
        return self._model.prompt_tokens(messages, **self._variables)
