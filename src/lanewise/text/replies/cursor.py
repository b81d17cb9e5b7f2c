"""Reads text that comes in pieces.

A reader is a generator that yields when it needs more text. Each of these waits until more could not change its answer,
so no reader can tell how the text was cut. None goes back, so the time is linear.
"""

import re
from collections.abc import Callable, Generator
from functools import cache

type Reading[T] = Generator[None, None, T]

WHITESPACE = re.compile(r"[ \t\r\n]*")
_WORD = re.compile(r"<[^<>\s]*>|\S[^<\s]*")


class MismatchError(Exception):
    """The text is not what the syntax calls for."""


class Cursor:
    def __init__(self) -> None:
        self.has_ended = False
        self._text, self._at = "", 0
        self._kept: list[str] = []

    def add(self, text: str) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0

    def release(self) -> str:
        """What has been read since the last release."""
        text = "".join(self._kept)
        self._kept.clear()
        return text

    def mark(self) -> int:
        return len(self._kept)

    def since(self, mark: int, end: int | None = None) -> str:
        return "".join(self._kept[mark:end])

    def is_at_end(self) -> Reading[bool]:
        while self._at == len(self._text) and not self.has_ended:
            yield
        return self._at == len(self._text)

    def peek(self, *options: str) -> Reading[str | None]:
        """The first of the options that comes next."""
        for option in options:
            while self._may_become(option, self._at):
                yield
            if self._text.startswith(option, self._at):
                return option
        return None

    def is_all_that_remains(self, text: str) -> Reading[bool]:
        if not (yield from self.peek(text)):
            return False
        while len(self._text) - self._at == len(text) and not self.has_ended:
            yield
        return len(self._text) - self._at == len(text)

    def take(self, *options: str) -> Reading[str | None]:
        if found := (yield from self.peek(*options)):
            self._advance(self._at + len(found))
        return found

    def take_start(self, text: str) -> Reading[None]:
        """As much of the text's start as comes next."""
        yield from self.take(*(text[:length] for length in range(len(text), 0, -1)))

    def take_after_space(self, *options: str) -> Reading[str | None]:
        yield from self.run(WHITESPACE)
        return (yield from self.take(*options))

    def expect(self, marker: str) -> Reading[None]:
        """Any whitespace may come before each of the marker's words and tags."""
        for word in words_of(marker):
            if not (yield from self.take_after_space(word)):
                raise MismatchError

    def character(self) -> Reading[str]:
        if (yield from self.is_at_end()):
            raise MismatchError
        return self._advance(self._at + 1)

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """The pattern is a class of characters with a star."""
        mark = self.mark()
        while True:
            if found := characters.match(self._text, self._at):
                self._advance(found.end())
            if self._at < len(self._text) or self.has_ended:
                return self.since(mark)
            yield

    def until(self, *markers: str, flush: Callable[[], None] | None = None) -> Reading[str | None]:
        """Reads up to the next marker and returns it, or to the end. It calls `flush` as it goes."""
        while True:
            found = _any_of(markers).search(self._text, self._at)
            start = found.start() if found else len(self._text)
            unsure = self._first_unfinished(markers)
            is_settled = self.has_ended or start < unsure
            self._advance(min(start, unsure))
            if flush:
                flush()
            if is_settled:
                return found[0] if found else None
            yield

    def _first_unfinished(self, markers: tuple[str, ...]) -> int:
        """Where the text ends in what may be the start of a marker, or else its length."""
        end = len(self._text)
        near = max(self._at, end - max(map(len, markers), default=0))
        for found in _any_of(tuple(marker[0] for marker in markers)).finditer(self._text, near):
            if any(self._may_become(marker, found.start()) for marker in markers):
                return found.start()
        return end

    def _may_become(self, marker: str, start: int) -> bool:
        is_short = len(self._text) - start < len(marker)
        return is_short and not self.has_ended and marker.startswith(self._text[start:])

    def _advance(self, end: int) -> str:
        if text := self._text[self._at : end]:
            self._kept.append(text)
        self._at = end
        return text


@cache
def words_of(marker: str) -> tuple[str, ...]:
    return tuple(_WORD.findall(marker))


@cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)) or "(?!)")
