"""`ReplyParser`: a reply's text to its parts, as it comes."""

import re
from functools import partial

from lanewise.text.replies.calls import Calls
from lanewise.text.replies.cursor import WHITESPACE, Cursor, MismatchError, Reading
from lanewise.text.replies.offer import NAME, Offer
from lanewise.text.replies.parts import Call, Content, Part, Reasoning
from lanewise.text.replies.style import Stage, Style
from lanewise.text.replies.syntaxes import CHANNEL, END, HARMONY, MESSAGE, START, Syntax, Thinking
from lanewise.text.replies.values import Values

type _Kind = type[Content | Reasoning]

_RECIPIENT = re.compile(rf"to=(functions\.)?({NAME.pattern})")


class ReplyParser:
    """Whatever has been read and has not become a call or a marker is given as text, so nothing is lost."""

    def __init__(self, style: Style, stage: Stage, offer: Offer) -> None:
        self._cursor = Cursor()
        self._parts: list[Part] = []
        self._calls = Calls(self._cursor, offer, self._parts.append)
        variants = () if offer.is_strict else style.syntax.variants  # the grammar does not hold these to a schema
        self._syntaxes = (style.syntax, *variants) if offer.schemas else ()
        self._reading = self._channels(stage) if style.syntax is HARMONY else self._reply(style.thinking, stage)

    def push(self, text: str) -> list[Part]:
        """The parts that are now certain. Control tokens are spelt out in the text."""
        self._cursor.add(text)
        next(self._reading, None)
        parts = self._parts.copy()
        self._parts.clear()
        return parts

    def finish(self) -> list[Part]:
        """Those that were held back."""
        self._cursor.has_ended = True
        return self.push("")

    def _flush(self, kind: _Kind) -> None:
        if text := self._cursor.release():
            self._parts.append(kind(text))

    def _stream(self, kind: _Kind, *markers: str) -> Reading[str | None]:
        return self._cursor.until(*markers, flush=partial(self._flush, kind))

    def _reply(self, thinking: Thinking | None, stage: Stage) -> Reading[None]:
        if thinking and stage is Stage.START and (yield from self._cursor.take_after_space(thinking.opening)):
            yield from self._cursor.take_start(thinking.after_opening)
            self._cursor.release()
            stage = Stage.REASONING
        if thinking and stage is Stage.REASONING:
            yield from self._reasoning(thinking)
        yield from self._content()

    def _reasoning(self, thinking: Thinking) -> Reading[None]:
        closings = _with_margin(thinking.before_closing, thinking.closing)
        triggers = {f"\n{syntax.trigger}": syntax for syntax in self._syntaxes if syntax.ends_reasoning}
        while found := (yield from self._stream(Reasoning, *closings, *triggers)):
            if found in closings:
                yield from self._cursor.take(found)
                yield from self._cursor.take_start(thinking.after_closing)
                self._cursor.release()
                return
            if (yield from self._try_calls(triggers[found])):
                return

    def _content(self) -> Reading[None]:
        marked = [syntax for syntax in self._syntaxes if not syntax.is_alone]
        triggers = {text: syntax for syntax in marked for text in _with_margin(syntax.margin, syntax.trigger)}
        yield from self._calls_in_a_row(self._syntaxes)
        while found := (yield from self._stream(Content, *triggers)):
            if (yield from self._try_calls(triggers[found])):
                yield from self._calls_in_a_row(self._syntaxes)

    def _calls_in_a_row(self, syntaxes: tuple[Syntax, ...]) -> Reading[None]:
        """Whitespace before, between and after them is no content."""
        by_trigger = {syntax.trigger: syntax for syntax in syntaxes}
        while by_trigger:
            yield from self._cursor.run(WHITESPACE)
            found = yield from self._cursor.peek(*by_trigger)
            if self._calls.count and (yield from self._cursor.is_at_end()):
                self._cursor.release()
            if not found or not (yield from self._try_calls(by_trigger[found])):
                return

    def _try_calls(self, syntax: Syntax) -> Reading[bool]:
        """If it fails, what it has read since the last call stays in the cursor. A last, lone marker is dropped."""
        try:
            yield from self._calls.read_group(syntax)
        except MismatchError:
            opening = syntax.opening.strip() if syntax is self._syntaxes[0] else None
            is_lone_marker = opening and self._cursor.since(0).strip() == opening
            if not is_lone_marker or not (yield from self._cursor.is_at_end()):
                return False
        self._cursor.release()
        return True

    def _channels(self, stage: Stage) -> Reading[None]:
        """gpt-oss's reply is a series of messages, each with a header that says what it is."""
        cursor = self._cursor
        kind: _Kind = Reasoning if stage is Stage.REASONING else Content
        if stage is Stage.START:
            kind = yield from self._header()
        while (yield from self._stream(kind, END)):
            yield from cursor.take(END)
            yield from cursor.take(START)
            cursor.release()
            kind = yield from self._header()

    def _header(self) -> Reading[_Kind]:
        """What the text after it is. If it begins a call, that is read too."""
        cursor = self._cursor
        if not (yield from cursor.peek(CHANNEL, " to=")) or (yield from cursor.until(MESSAGE, END)) != MESSAGE:
            return Content
        header = cursor.since(0)
        yield from cursor.take(MESSAGE)
        recipient = _RECIPIENT.search(header)
        if recipient is None or recipient[0] == "to=assistant":
            cursor.release()
            return Reasoning if f"{CHANNEL}analysis" in header else Content
        try:
            name = self._calls.check_name(recipient[2])
            self._calls.accept(Call(name, (yield from Values(cursor).mapping())))
        except MismatchError:
            return Content
        yield from cursor.run(WHITESPACE)
        cursor.release()
        return Content


def _with_margin(margin: str, marker: str) -> list[str]:
    return [margin[start:] + marker for start in range(len(margin) + 1)]
