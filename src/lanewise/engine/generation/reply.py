"""One prompt's generation, a pass at a time."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from lanewise.engine.generation.drafts import Draft
from lanewise.engine.generation.options import Options
from lanewise.engine.generation.sampling import Sampler
from lanewise.engine.network import Feed, History
from lanewise.text import TextStream, Tokenizer

MOST_GUESSES = 7


class ContextError(ValueError):
    """A prompt, or a prompt and its reply, is longer than the model's context.

    From `generate_many`, `texts` has every reply, each as far as it went.
    """

    texts: Sequence[str] = ()


class Reply:
    """`start` it, then `feed` and `accept` in turn until it is `done`."""

    def __init__(
        self, prompt: list[int], options: Options, sampler: Sampler, tokenizer: Tokenizer, context: int
    ) -> None:
        self.tokens, self.sampler, self._context, self._stops = prompt, sampler, context, tokenizer.stops
        self._stream = TextStream(tokenizer, stop=options.stop, after=prompt)
        self._constraint = None if options.schema is None else tokenizer.constraint(options.schema)
        self._left = context + 1 if options.max_tokens is None else int(options.max_tokens)
        self.done = self._left == 0
        self.error: ValueError | None = None
        self._guesses: Sequence[int] = ()
        self._wanted_guesses = 3

    def start(self, history: History, draft: Draft | None, vocabulary: int) -> None:
        self.history, self._draft, self._vocabulary = history, draft, vocabulary
        history.rewind(self.tokens)
        history.reserve(len(self.tokens) + min(self._left, 256))

    def stop(self) -> None:
        """Lets go of its caches."""
        del self.history, self._draft

    @property
    def pending(self) -> int:
        return len(self.tokens) - len(self.history.tokens)

    def feed(self, room: int) -> Feed:
        """Up to `room` tokens: some of the prompt, or the last token and guesses at what follows it."""
        first, self._guesses = len(self.history.tokens), ()
        if self.pending > room:
            return Feed(self.history, self.tokens[first : first + room], 0)
        most = min(self._wanted_guesses, room - self.pending, self._left - 1, self._context - len(self.tokens))
        if self._draft and most > 0:
            self._guesses = [*takewhile(self._vocabulary.__gt__, self._draft.guess(self.tokens, most))]
        return Feed(self.history, [*self.tokens[first:], *self._guesses], 1 + len(self._guesses))

    def accept(self, logits: NDArray[np.float32]) -> str:
        """Takes the logits that `feed` asked for. Returns the new text."""
        text, right = "", 0
        for row in logits:
            text += self._extend(row)
            if self.done or right == len(self._guesses) or self.tokens[-1] != self._guesses[right]:
                break
            right += 1
        if self._guesses:
            del self.history.tokens[len(self.history.tokens) - len(self._guesses) + right :]
            self._wanted_guesses = min(MOST_GUESSES, right + 2 if right == len(self._guesses) else right + 1)
        return text + self._stream.finish() if self.done else text

    def _draw(self, logits: NDArray[np.float32]) -> int:
        if self._constraint:
            logits[~self._constraint.allowed(len(logits))] = -np.inf
        token = self.sampler.draw(logits, self.tokens)
        if self._constraint and token not in self._stops:
            self._constraint.consume(token)
        return token

    def _extend(self, logits: NDArray[np.float32]) -> str:
        try:
            token = self._draw(logits)
        except ValueError as error:
            self.done, self.error = True, error
            return ""
        if token in self._stops:
            self.done = True
            return ""
        self.tokens.append(token)
        self._left -= 1
        text = self._stream.push(token)
        self.done = self._left == 0 or self._stream.stopped or bool(self._constraint and self._constraint.is_complete)
        if not self.done and len(self.tokens) > self._context:
            self.done = True
            self.error = ContextError(
                f"the reply has filled the context of {self._context:,} tokens, and is not finished"
            )
        return text
