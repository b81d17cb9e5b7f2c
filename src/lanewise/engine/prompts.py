"""From any kind of prompt to token ids that the kernels can trust."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from lanewise.engine.sampling.options import NAMES
from lanewise.engine.scheduling.generation import ContextError
from lanewise.runtime import as_array
from lanewise.text import Tokenizer

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int] | NDArray[np.integer] | Messages
_COUNTED_PAST_CONTEXT = 4096  # tokens; an error says how long a prompt is, unless finding out would be slow


def is_chat(prompt: object) -> TypeGuard[Messages]:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


class PromptReader:
    def __init__(self, source: str, tokenizer: Tokenizer | None, vocabulary: int, context: int) -> None:
        self._source, self._tokenizer, self._vocabulary, self.context = source, tokenizer, vocabulary, context
        self._most = context + _COUNTED_PAST_CONTEXT

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ValueError(f"{self._source} has no tokenizer, so it can only score token ids")
        return self._tokenizer

    def read(self, prompt: Prompt, /, finished: bool, special: bool, variables: Mapping[str, Any]) -> list[int]:
        most, tokens = self._most, prompt
        if is_chat(prompt):
            if special:
                raise ValueError("special is for a text: in messages, the chat template supplies the control tokens")
            closed: dict[str, Any] = {"add_generation_prompt": False} if finished else {}
            tokens = self.tokenizer.encode_chat(prompt, most=most, **closed, **variables)
        elif variables:
            raise TypeError(
                f"unknown option {next(iter(variables))!r}: the options are {', '.join(NAMES)} and special. "
                "A chat template's variables, such as tools, go with messages"
            )
        elif isinstance(prompt, str):
            tokens = self.tokenizer.encode(prompt, eos=None if finished else False, special=special, most=most)
        return self._within_context(tokens)

    def read_gap(self, prefix: Prompt, suffix: str, variables: Mapping[str, Any]) -> tuple[list[int], list[int]]:
        """A prompt for the text that lies between two others, and the tokens that end that."""
        if not isinstance(prefix, str) or variables:
            raise TypeError(f"suffix goes with a text, and not with {next(iter(variables), 'messages or tokens')}")
        tokens, stops = self.tokenizer.encode_infill(prefix, suffix, self._most)
        return self._within_context(tokens), list(stops)

    def _within_context(self, tokens: Any) -> list[int]:
        if len(ids := self.check_ids(tokens)) > self.context:
            count = f"{self._most:,} or more" if len(ids) == self._most else f"{len(ids):,}"
            raise ContextError(f"{count} tokens do not fit in the context of {self.context:,}")
        return ids

    def check_ids(self, tokens: Any) -> list[int]:
        ids = as_array(tokens)
        if ids.size and ids.dtype.kind not in "iu":
            raise TypeError(f"tokens must be integers, not {ids.dtype if ids.ndim else type(tokens).__name__}")
        if ids.ndim != 1:
            raise ValueError(f"tokens must be one list of integers, not of shape {ids.shape}")
        ids = ids.copy()  # which no other thread can change once it is checked
        if (outside := ids[(ids < 0) | (ids >= self._vocabulary)]).size:
            raise ValueError(f"token {outside[0]} is outside the vocabulary of {self._vocabulary:,}")
        return list(ids.tolist())
