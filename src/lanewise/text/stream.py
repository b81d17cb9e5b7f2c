"""`TextStream`: generated tokens to text, as they come."""

import codecs
from collections.abc import Sequence

from lanewise.text.tokenizer import Tokenizer


class TextStream:
    """Holds back half a character, and text that may turn out to begin a stop string.

    `after` is the prompt, which decides whether the first token's leading space is text.
    """

    def __init__(self, tokenizer: Tokenizer, *, stop: Sequence[str] = (), after: Sequence[int] = ()) -> None:
        self._stops = [stop] if isinstance(stop, str) else list(stop)
        for text in self._stops:
            if not isinstance(text, str):
                raise TypeError(f"a stop string must be a str, not {type(text).__name__}")
            if not text:
                raise ValueError("a stop string cannot be empty")
        self.stopped = False
        self._held = ""
        self._reader = tokenizer.reader()
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._utf8.decode(self._reader.read(after))

    def push(self, token: int) -> str:
        """The text that is now safe to show."""
        return self._release(self._utf8.decode(self._reader.read([token])))

    def finish(self) -> str:
        """The text that was held back."""
        text = self._release(self._utf8.decode(b"", final=True)) + self._held
        self._held = ""
        return text

    def _release(self, new: str) -> str:
        if self.stopped:
            return ""
        text = self._held + new
        # The stop that ends first wins, so the result does not depend on how the text is split into tokens.
        if found := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        safe = min((_start_of_unfinished(stop, text) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]


def _start_of_unfinished(stop: str, text: str) -> int:
    starts = range(max(0, len(text) - len(stop) + 1), len(text))
    return next((start for start in starts if stop.startswith(text[start:])), len(text))
