"""Keeps text that spells a control token from being read as one.

A mark goes inside each such spelling. `tokenizers` looks for control tokens first and normalises afterwards, so a
normaliser that drops the marks leaves exactly the original text to be split.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from typing import Any

# Byzantine musical symbols: no template trims them or changes their case, and `repr` leaves them alone.
_ESCAPE = "\U0001d0f3"
_BREAK = _ESCAPE + "\U0001d0f4"
_LITERAL = _ESCAPE + "\U0001d0f5"
MARKS = {_BREAK: "", _LITERAL: _ESCAPE}  # what each stands for, in the order to undo them


def escape(text: str) -> str:
    """Protects text that happens to look like a mark. All of a user's text comes through here."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the text holds the lone surrogate {text[error.start]!r}, so it is not Unicode") from None
    return text.replace(_ESCAPE, _LITERAL)


class Quoter:
    def __init__(self, controls: Iterable[str]) -> None:
        self._controls = sorted({control for control in controls if control})
        self._starts = re.compile("|".join({re.escape(control[0]) for control in self._controls}) or "(?!)")

    def _first_from(self, text: str) -> str:
        """If any control token starts with the text, this one does."""
        return self._controls[bisect_left(self._controls, text) % len(self._controls)]

    def quote(self, text: str) -> str:
        text = escape(text)
        last = len(text.rstrip())

        def marked(match: re.Match[str]) -> str:
            start, end = match.span()
            while (control := self._first_from(spelt := text[start:end])) != spelt:
                if not control.startswith(spelt):
                    return match[0]
                if end >= last:  # a template could trim this text and join it to the rest of the spelling
                    break
                end += 1
            return match[0] + _BREAK

        return self._starts.sub(marked, text)

    def quote_all(self, value: Any) -> Any:
        """A copy of JSON-like data with every string quoted."""
        if isinstance(value, str):
            return self.quote(value)
        if isinstance(value, Mapping):
            return {self.quote_all(key): self.quote_all(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.quote_all(item) for item in value]
        if value is None or isinstance(value, int | float):
            return value
        raise TypeError(f"a chat holds strings, numbers, None, lists and dicts, not {type(value).__name__}")
