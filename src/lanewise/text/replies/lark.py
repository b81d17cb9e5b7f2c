"""Writes the rules of a grammar in llguidance's Lark."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lanewise.text.failures import SchemaError

ANY_TEXT = "/(?s:.*)/"
# llguidance's lexer never goes back, so alternatives that start alike must be cut at the same places.
_LEXEME = re.compile(r"""<[^<>\s]+>|\[[A-Z_/]+\]|"\w*"|\s+|\w+|.""", re.DOTALL)


@dataclass(frozen=True)
class Alphabet:
    controls: Mapping[str, int]  # by their spellings
    gap: str  # a regular expression for a bounded run of whitespace


class Rules:
    """Each method returns an expression, and keeps the rules that it refers to."""

    def __init__(self, alphabet: Alphabet) -> None:
        self._alphabet = alphabet
        self._names: dict[str, str] = {}

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(f"{name}: {body}" for body, name in self._names.items())])

    def rule(self, *sequence: str) -> str:
        return self._named("rule", " ".join(filter(None, sequence)) or '""')

    def choice(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(options))

    def marker(self, text: str) -> str:
        """Its control tokens are those tokens."""
        return " ".join(self._control(lexeme) or quoted(lexeme) for lexeme in _LEXEME.findall(text))

    def json(self, schema: Mapping[str, Any]) -> str:
        options = {"x-guidance": {"whitespace_pattern": self._alphabet.gap}}
        try:
            return self.rule("%json " + json.dumps({**schema, **options}, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise SchemaError(f"a tool's parameters are not JSON: {error}") from None

    def text_until(self, closing: str, text: str = ANY_TEXT, padding: str = "", without: Sequence[str] = ()) -> str:
        """Text, padding and the closing marker. The parser sees no tokens, so the text may not even spell a marker."""
        body = f"(({text}) & /{_free_of([closing, *without])}/)"
        if control := self._control(closing):
            return f"{self._named('TEXT', f'{body} {quoted(padding)}')} {control}"
        return self._named("TEXT", f"{body} {quoted(padding + closing)}")

    def text_without(self, marker: str, first_not: str = "") -> str:
        """`first_not` is a character that may not be the first, after any whitespace."""
        start = rf" & /\s*([^\s{_coded(first_not)}](?s:.*))?/" if first_not else ""
        return self._named("TEXT", f"/{_free_of([marker])}/{start}")

    def text_before(self, marker: str) -> str:
        """Any text, up to a marker that is one lexeme."""
        if self._control(marker):
            return self.text_without(marker)
        # The lexer takes the longest match, so a start of the marker counts as text only if the rest does not follow.
        starts = [quoted(marker[:length]) for length in range(1, len(marker))]
        return self.choice([f"/[^{_coded(marker[0])}]+/", *starts]) + "*"

    def members(self, members: Sequence[tuple[str, bool]], separator: str) -> str:
        """Expressions in their order, each with whether it is required."""
        first = later = '""'  # the remaining members: before any has been written, and after one has
        for member, is_required in reversed(members):
            as_first, as_later = self.rule(member, later), self.rule(separator, member, later)
            first = as_first if is_required else self.choice([as_first, first])
            later = as_later if is_required else self.choice([as_later, later])
        return first

    def _control(self, spelling: str) -> str | None:
        token = self._alphabet.controls.get(spelling)
        return None if token is None else f"<[{token}]>"

    def _named(self, kind: str, body: str) -> str:
        return self._names.setdefault(body, f"{kind}_{len(self._names)}")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _free_of(markers: Sequence[str]) -> str:
    """A regular expression for text with none of the markers, which have one first character and never repeat it.

    With llguidance's own negation, a long `maxLength` exhausts its lexer.
    """
    first = _coded(markers[0][0])

    def after(rests: Sequence[str]) -> str:
        heads = sorted({rest[0] for rest in rests})
        options = [f"[^{first}{''.join(map(_coded, heads))}][^{first}]*"]
        for head in heads:
            if head not in rests:
                options.append(_coded(head) + after([rest[1:] for rest in rests if rest[0] == head]))
        return f"({'|'.join(options)})?"

    return f"[^{first}]*({first}{after([marker[1:] for marker in markers])})*"


def _coded(character: str) -> str:
    return character if character.isalnum() else rf"\x{{{ord(character):x}}}"
