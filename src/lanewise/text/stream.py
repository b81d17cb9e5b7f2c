"""`TextStream`: generated tokens to text, as they come."""

import codecs
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

from lanewise.text.tokenizer import Tokenizer


def checked_stops(stop: Any) -> tuple[str | int, ...]:
    """From a text, a token id, several of either, or None."""
    is_one = isinstance(stop, str | bytes) or not isinstance(stop, Iterable | None)
    stops = [stop] if is_one else [] if stop is None else list(stop)
    for each in stops:
        if not isinstance(each, str | Integral) or isinstance(each, bool):
            raise TypeError(f"a stop must be a str or a token id, not {type(each).__name__}")
        if each == "":
            raise ValueError("a stop string cannot be empty")
    return tuple(each if isinstance(each, str) else int(each) for each in stops)


class TextStream:
    """Holds back half a character, and text that may turn out to begin a stop string. Control tokens are spelt out.

    `after` is the prompt, which decides whether the first token's leading space is text.
    """

    def __init__(self, tokenizer: Tokenizer, *, stop: Sequence[str | int] = (), after: Sequence[int] = ()) -> None:
        stops = checked_stops(stop)
        self._stops = [each for each in stops if isinstance(each, str)]
        self._stop_tokens = {each for each in stops if isinstance(each, int)}
        self.stop: str | int | None = None  # the one that it has met
        self._held = ""
        self._reader = tokenizer.reader(special=True)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._utf8.decode(self._reader.read(after))

    @property
    def stopped(self) -> bool:
        return self.stop is not None

    def push(self, token: int) -> str:
        """The text that is now safe to show."""
        if token in self._stop_tokens:
            rest, self.stop = self.finish(), token
            return rest
        return self._release(self._utf8.decode(self._reader.read([token])))

    def finish(self) -> str:
        """The text that was held back."""
        text = self._release(self._utf8.decode(b"", final=True)) + self._held
        self._held = ""
        return text

    def _release(self, new: str) -> str:
        if self.stopped:
            return ""
        if not self._stops:
            return new
        text = self._held + new
        # The stop that ends first wins, so the result does not depend on how the text is split into tokens.
        if found := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            end, start = min(found)
            self.stop, self._held = text[start:end], ""
            return text[:start]
        safe = min(_start_of_unfinished(stop, text) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]


def _start_of_unfinished(stop: str, text: str) -> int:
    starts = range(max(0, len(text) - len(stop) + 1), len(text))
    return next((start for start in starts if stop.startswith(text[start:])), len(text))
