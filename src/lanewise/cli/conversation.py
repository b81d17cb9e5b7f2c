"""The turns of a chat, kept within the model's context."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lanewise.engine.model import Model
from lanewise.engine.scheduling.generation import ContextError
from lanewise.text.prompts import opening

Message = dict[str, Any]


class Conversation:
    """A turn is a user's message, and all that follows it up to the next."""

    def __init__(self, model: Model, system: str | None, variables: Mapping[str, Any], max_tokens: int | None) -> None:
        self._model, self._opening, self._variables = model, opening(system), variables
        self._room = min(model.context // 4, model.context if max_tokens is None else max_tokens)  # for a reply
        self._turns: list[list[Message]] = []

    def clear(self) -> None:
        self._turns.clear()

    @property
    def unanswered_calls(self) -> list[Message]:
        turn = self._turns[-1] if self._turns else []
        answered = {message.get("tool_call_id") for message in turn}
        return [call for message in turn for call in message.get("tool_calls", ()) if call["id"] not in answered]

    def message(self, text: str) -> Message:
        """What is typed is the result of any call that has none yet."""
        if calls := self.unanswered_calls:
            return {"role": "tool", "tool_call_id": calls[0]["id"], "content": text}
        return {"role": "user", "content": text}

    def prompt(self, new: Message) -> tuple[list[Message], int]:
        """Its messages, and how many of the oldest turns were forgotten to make room. If it cannot fit, none is."""
        most = len(self._turns) - (new["role"] == "tool")
        for dropped in range(most):
            with suppress(ContextError):
                if self._length(new, dropped) + self._room <= self._model.context:
                    break
        else:
            self._length(new, dropped := most)
        del self._turns[:dropped]
        return self._messages(new, 0), dropped

    def add(self, *messages: Message) -> None:
        if messages[0]["role"] == "user":
            self._turns.append([])
        self._turns[-1] += messages

    def _messages(self, new: Message, dropped: int) -> list[Message]:
        return [*self._opening, *(message for turn in self._turns[dropped:] for message in turn), new]

    def _length(self, new: Message, dropped: int) -> int:
        return len(self._model.prompt_tokens(self._messages(new, dropped), **self._variables))
