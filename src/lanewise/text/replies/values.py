"""Reads a value in JSON, in Python's notation or in Gemma 4's, and gives it as JSON. A number keeps its digits."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from lanewise.text.replies.cursor import WHITESPACE, Cursor, MismatchError, Reading
from lanewise.text.replies.syntaxes import GEMMA_QUOTE

BARE_KEY = re.compile(r"""[^\n=:,(){}\[\]<>"']*""")
CONSTANTS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}

_DEEPEST = 100  # well within Python's limit on recursion
_SCALAR = re.compile(r"[\w.+-]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|.)", re.DOTALL)
_ESCAPED = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))


@dataclass(frozen=True)
class Notation:
    quotes: tuple[str, ...] = ('"', "'")
    has_bare_keys: bool = False
    breaks_lines: bool = True  # within a string, as models do although JSON forbids it


USUAL_NOTATION = Notation()
GEMMA_NOTATION = Notation((GEMMA_QUOTE, '"'), has_bare_keys=True)


def as_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def as_object(members: Mapping[str, str]) -> str:
    return "{" + ", ".join(f"{as_json(key)}: {value}" for key, value in members.items()) + "}"


class Values:
    def __init__(self, cursor: Cursor, notation: Notation = USUAL_NOTATION) -> None:
        self._cursor, self._notation = cursor, notation

    def value(self, depth: int = 0) -> Reading[str]:
        if depth > _DEEPEST:
            raise MismatchError
        yield from self._cursor.run(WHITESPACE)
        match (yield from self._cursor.peek("{", "[", *self._notation.quotes)):
            case "{":
                return (yield from self.mapping(depth))
            case "[":
                items = yield from self.items("[]", partial(self.value, depth + 1))
                return f"[{', '.join(items)}]"
            case None:
                return _scalar((yield from self._cursor.run(_SCALAR)))
        return as_json((yield from self._string()))

    def mapping(self, depth: int = 0) -> Reading[str]:
        members = yield from self.items("{}", partial(self._member, self.key, ":", depth))
        return as_object(dict(members))

    def keywords(self) -> Reading[str]:
        """The arguments of a call in Python."""
        members = yield from self.items("()", partial(self._member, self._bare_key, "=", 0))
        return as_object(dict(members))

    def items[T](self, brackets: str, item: Callable[[], Reading[T]]) -> Reading[list[T]]:
        opening, closing = brackets[0], brackets[1]
        items = []
        yield from self._cursor.expect(opening)
        while not (yield from self._cursor.take_after_space(closing)):
            items.append((yield from item()))
            if not (yield from self._cursor.take_after_space(",")):
                yield from self._cursor.expect(closing)
                break
        return items

    def key(self) -> Reading[str]:
        if self._notation.has_bare_keys and not (yield from self._cursor.peek(*self._notation.quotes)):
            return (yield from self._bare_key())
        return (yield from self._string())

    def _member(self, key: Callable[[], Reading[str]], sign: str, depth: int) -> Reading[tuple[str, str]]:
        name = yield from key()
        yield from self._cursor.expect(sign)
        return name, (yield from self.value(depth + 1))

    def _bare_key(self) -> Reading[str]:
        if not (key := (yield from self._cursor.run(BARE_KEY)).strip()):
            raise MismatchError
        return key

    def _string(self) -> Reading[str]:
        cursor = self._cursor
        if not (quote := (yield from cursor.take(*self._notation.quotes))):
            raise MismatchError
        has_escapes = quote != GEMMA_QUOTE
        stops = [quote, "\\"] if has_escapes else [quote]
        if not self._notation.breaks_lines:
            stops.append("\n")
        start = cursor.mark()
        while (found := (yield from cursor.until(*stops))) == "\\":
            yield from cursor.take(found)
            yield from cursor.character()
        if found != quote:
            raise MismatchError
        text = cursor.since(start)
        yield from cursor.take(quote)
        return _unescaped(text) if has_escapes else text


def _scalar(word: str) -> str:
    if word not in CONSTANTS and not _NUMBER.fullmatch(word):
        raise MismatchError
    return CONSTANTS.get(word, word)


def _unescaped(text: str) -> str:
    def meaning(escape: re.Match[str]) -> str:
        code = escape[1]
        return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPED.get(code, escape[0])

    units = _ESCAPE.sub(meaning, text).encode("utf-16", "surrogatepass")
    return units.decode("utf-16", "replace")  # which joins JSON's surrogate pairs
