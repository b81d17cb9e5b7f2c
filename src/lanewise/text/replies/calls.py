"""Reads calls in any of the table's syntaxes. Where the text does not fit, it raises `MismatchError`."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from lanewise.text.replies.cursor import WHITESPACE, Cursor, MismatchError, Reading, words_of
from lanewise.text.replies.offer import NAME, Offer
from lanewise.text.replies.parts import Call
from lanewise.text.replies.schemas import Schema, type_of_json
from lanewise.text.replies.syntaxes import Arguments, Group, Syntax, Tags
from lanewise.text.replies.values import BARE_KEY, CONSTANTS, GEMMA_NOTATION, Notation, Values, as_json, as_object

_ARGUMENT_KEYS = "arguments", "parameters"
_IN_TAGS = Notation(breaks_lines=False)  # or a stray quote would swallow the closing tag


class Calls:
    """`give` gets each call as soon as it is whole."""

    def __init__(self, cursor: Cursor, offer: Offer, give: Callable[[Call], None]) -> None:
        self._cursor, self._offer, self._give = cursor, offer, give
        self._values = Values(cursor)
        self.count = 0

    def read_group(self, syntax: Syntax) -> Reading[None]:
        cursor = self._cursor
        yield from cursor.expect(syntax.opening)
        yield from cursor.run(WHITESPACE)
        if syntax.group is Group.RUN:
            yield from self._read_run(syntax)
        elif not syntax.before_name and (yield from cursor.peek("[")):  # models mix up one call and a list of them
            before = self.count
            yield from self._values.items("[]", partial(self._read_call, syntax))
            if self.count == before:
                raise MismatchError
            cursor.release()
            yield from cursor.expect(syntax.closing)
        else:
            yield from self._read_call(syntax, syntax.closing)

    def check_name(self, name: str) -> str:
        if name not in self._offer.schemas or (self.count and not self._offer.is_parallel):
            raise MismatchError
        return name

    def accept(self, call: Call) -> None:
        self._cursor.release()
        self.count += 1
        self._give(call)

    def _read_run(self, syntax: Syntax) -> Reading[None]:
        yield from self._read_call(syntax)
        while not (yield from self._cursor.take_after_space(syntax.closing)):
            yield from self._read_call(syntax)

    def _read_call(self, syntax: Syntax, closing: str = "") -> Reading[None]:
        is_object = syntax.arguments is Arguments.WITH_NAME
        call = yield from (self._object(syntax) if is_object else self._name_and_arguments(syntax))
        yield from self._cursor.expect(syntax.after_arguments + closing)
        self.accept(call)

    def _object(self, syntax: Syntax) -> Reading[Call]:
        fields = dict((yield from self._values.items("{}", self._field)))
        arguments = next((fields[key] for key in _ARGUMENT_KEYS if key in fields), None)
        if "name" not in fields or (arguments is None and not syntax.opening):  # with no marker, it may be mere data
            raise MismatchError
        return Call(fields["name"], arguments or "{}")

    def _field(self) -> Reading[tuple[str, str]]:
        """It gives up at the first sign that this is no call, so that other JSON is not held back."""
        key = yield from self._values.key()
        if key not in ("name", "id", "type", *_ARGUMENT_KEYS):
            raise MismatchError
        yield from self._cursor.expect(":")
        value = yield from self._values.value()
        if key == "name":
            return key, self.check_name(json.loads(value) if type_of_json(value) == "string" else "")
        return key, _as_arguments(value) if key in _ARGUMENT_KEYS else value

    def _name_and_arguments(self, syntax: Syntax) -> Reading[Call]:
        cursor = self._cursor
        yield from cursor.expect(syntax.before_name)
        yield from cursor.run(WHITESPACE)
        name = self.check_name((yield from cursor.run(NAME)))
        if syntax.before_id and (yield from cursor.take(syntax.before_id)):
            yield from cursor.run(NAME)
        yield from cursor.expect(syntax.after_name)
        match syntax.arguments:
            case Tags() as tags:
                root = self._offer.schemas[name]
                ending = syntax.after_arguments + syntax.closing
                arguments = yield from _Parameters(cursor, tags, ending, Schema(root, root)).read()
            case Arguments.PYTHON:
                arguments = yield from self._values.keywords()
            case Arguments.GEMMA:
                arguments = yield from Values(cursor, GEMMA_NOTATION).mapping()
            case _:
                arguments = yield from self._values.mapping()
        return Call(name, arguments)


class _Parameters:
    """XML-like parameters, up to `ending`, which closes the call."""

    def __init__(self, cursor: Cursor, tags: Tags, ending: str, schema: Schema) -> None:
        self._cursor, self._tags, self._schema = cursor, tags, schema
        self._closing = tags.after_value.strip()
        self._ending = tags.padding + ending
        self._followers = tags.before_key, words_of(ending)[0]
        self._members: dict[str, str] = {}

    def read(self) -> Reading[str]:
        while (yield from self._cursor.take_after_space(self._tags.before_key)):
            key = (yield from self._cursor.run(BARE_KEY)).strip()
            yield from self._cursor.expect(self._tags.after_key)
            yield from self._cursor.take_start(self._tags.padding)
            self._members[key] = yield from self._value(self._schema.member(key))
        return as_object(self._members)

    def _value(self, schema: Schema) -> Reading[str]:
        start = self._cursor.mark()
        bare = schema.bare_text()
        if bare is None and (value := (yield from self._typed())):
            types = schema.types()
            if type_of_json(value) in types or "string" not in types:
                yield from self._cursor.take(self._closing)
                return value
        text = yield from self._text(start)
        return "null" if bare and bare.may_be_null and CONSTANTS.get(text) == "null" else as_json(text)

    def _typed(self) -> Reading[str | None]:
        with suppress(MismatchError):
            value = yield from Values(self._cursor, _IN_TAGS).value()
            yield from self._cursor.run(WHITESPACE)
            if (yield from self._cursor.peek(self._closing, *self._followers)):
                return value
        return None

    def _text(self, start: int) -> Reading[str]:
        """Nothing is escaped in it, so a closing tag ends it only if the call goes on from there."""
        cursor, tags = self._cursor, self._tags
        while found := (yield from cursor.until(self._closing, tags.padding + tags.before_key, self._ending)):
            end = cursor.mark()
            if found != self._closing and (yield from self._lacks_closing()):
                return cursor.since(start)
            yield from cursor.take(found)
            if found == self._closing:
                yield from cursor.run(WHITESPACE)
                if (yield from cursor.peek(*self._followers)):
                    return cursor.since(start, end).removesuffix(tags.padding)
        raise MismatchError

    def _lacks_closing(self) -> Reading[bool]:
        """Models forget that tag. The signs are a parameter that is still to come, or the end of call and reply."""
        tags = self._tags
        awaited = [key for key in self._schema.declared() if key not in self._members]
        if (
            yield from self._cursor.peek(*(f"{tags.padding}{tags.before_key}{key}{tags.after_key}" for key in awaited))
        ):
            return True
        return (yield from self._cursor.is_all_that_remains(self._ending))


def _as_arguments(value: str) -> str:
    """Some models write them as OpenAI's API does, as JSON within a string."""
    if type_of_json(value) == "string":
        with suppress(ValueError, RecursionError):
            value = json.dumps(json.loads(json.loads(value)), ensure_ascii=False, allow_nan=False)
    if type_of_json(value) != "object":
        raise MismatchError
    return value
