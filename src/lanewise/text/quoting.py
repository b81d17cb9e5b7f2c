"""Keeps text that spells a control token from being read as one.

A mark goes inside each such spelling. `tokenizers` looks for control tokens first and normalises afterwards, so a
normaliser that drops the marks leaves exactly the original text to be split.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping
from io import StringIO
from typing import Any

# Byzantine musical symbols: no template trims them or changes their case, and `repr` leaves them alone.
_ESCAPE = "\U0001d0f3"
_BREAK = _ESCAPE + "\U0001d0f4"
_LITERAL = _ESCAPE + "\U0001d0f5"
MARKS = {_BREAK: "", _LITERAL: _ESCAPE}  # what each stands for, in the order to undo them
# `escape` keeps these out of any text too.
CUT = _ESCAPE + "\U0001d0f0"  # where a prompt is to end
OWED_SPACE = _ESCAPE + "\U0001d0f1"  # in place of a space that the tokenizer is going to add
_WINDOW = 64  # characters; few control tokens are longer


def escape(text: str) -> str:
    """Protects text that happens to look like a mark. All of a user's text comes through here."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the text holds the lone surrogate {text[error.start]!r}, so it is not Unicode") from None
    return text.replace(_ESCAPE, _LITERAL)


class Quoter:
    def __init__(self, controls: Iterable[str]) -> None:
        self.controls = sorted({control for control in controls if control})
        # None of these starts another, so the one that a text starts with sorts just before that text.
        self._shortest = self.controls[:1]
        for control in self.controls:
            if not control.startswith(self._shortest[-1]):
                self._shortest.append(control)
        # A quick sieve, on two characters: a long text may have millions of brackets.
        seconds = _any_of(control[1] for control in self.controls if len(control) > 1)
        starts = _any_of(control[0] for control in self.controls)
        wholes = _any_of(control for control in self.controls if len(control) == 1)
        self._starts = re.compile(rf"{starts}(?:(?={seconds}|\s*\Z)|(?<={wholes}))")

    def _first_from(self, text: str) -> str:
        """If any control token starts with the text, this one does."""
        return self.controls[bisect_left(self.controls, text) % len(self.controls)]

    def _spelling_at(self, text: str, start: int, last: int) -> str | None:
        """The shortest control token that starts here, or the start of one that reaches `last`."""
        shortest, length = self._shortest, _WINDOW
        while True:
            window = text[start : start + length] if start + length < last else text[start : max(last, start + 1)]
            place = bisect_right(shortest, window)
            if window.startswith(before := shortest[place - 1]):
                return before
            if place == len(shortest) or not shortest[place].startswith(window):
                return None
            if start + length >= last:
                return window
            length *= 2

    def _spellings(self, text: str) -> Iterator[tuple[int, str]]:
        """Each with its position. A template could trim the text, and join an unfinished one to the rest of it."""
        last = len(text.rstrip())
        for match in self._starts.finditer(text):
            if spelt := self._spelling_at(text, match.start(), last):
                yield match.start(), spelt

    def spelt_in(self, text: str) -> set[str]:
        shortest = tuple({spelt for _, spelt in self._spellings(text)})
        return {control for control in self.controls if control.startswith(shortest) and control in text}

    def quote(self, text: str) -> str:
        text = escape(text)
        return _marked(text, (start + 1 for start, _ in self._spellings(text)), _BREAK, replaces=0)

    def owe_spaces(self, text: str) -> str:
        """Takes out the space after each control token, for a tokenizer that puts one there itself."""
        ends = (start + len(spelt) for start, spelt in self._spellings(text) if self._first_from(spelt) == spelt)
        return _marked(text, sorted({end for end in ends if text.startswith(" ", end)}), OWED_SPACE, replaces=1)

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


def _any_of(characters: Iterable[str]) -> str:
    listed = "".join(map(re.escape, set(characters)))
    return f"[{listed}]" if listed else r"[^\s\S]"


def _marked(text: str, places: Iterable[int], mark: str, replaces: int) -> str:
    marked, done = StringIO(), 0
    for place in places:
        marked.write(text[done:place] + mark)
        done = place + replaces
    return marked.getvalue() + text[done:]
