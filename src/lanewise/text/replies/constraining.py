"""The grammar of a reply: only texts that the parser takes, with arguments that fit their tool's schema."""

from collections.abc import Callable, Mapping
from typing import Any

from lanewise.text.failures import SchemaError
from lanewise.text.replies.lark import Alphabet, Rules, quoted
from lanewise.text.replies.offer import Offer
from lanewise.text.replies.schemas import BareText, Schema
from lanewise.text.replies.style import Stage, Style
from lanewise.text.replies.syntaxes import END, FINAL, GEMMA_QUOTE, HARMONY, START, Arguments, Group, Tags
from lanewise.text.replies.values import BARE_KEY

_COMMA = '"," " "?'
_DEEPEST = 6  # below this, Gemma's values are JSON, so that a schema may refer to itself


class ReplyGrammar:
    def __init__(self, style: Style, offer: Offer, alphabet: Alphabet) -> None:
        self._syntax, self._thinking, self._offer = style.syntax, style.thinking, offer
        self._rules = Rules(alphabet)

    def write(self, stage: Stage, has_answer: bool) -> str:
        rules = self._rules
        is_harmony = self._syntax is HARMONY
        is_in_message = is_harmony and stage is Stage.CONTENT
        endings = []
        if self._offer.schemas:
            endings.append(rules.rule(rules.marker(END + START) if is_in_message else "", self._calls()))
        if not self._offer.is_required:
            needs_header = is_harmony and not is_in_message
            content = "@answer" if has_answer else self._free_content()
            endings.append(rules.rule(rules.marker(FINAL) if needs_header else "", content))
        return rules.grammar(rules.rule(self._reasoning(stage), rules.choice(endings)))

    def _free_content(self) -> str:
        """Any text in which the parser finds no call; and then calls, where a marker can tell them from it."""
        rules, syntax = self._rules, self._syntax
        if syntax is HARMONY:
            return rules.text_without(END)
        if not (syntax.opening or syntax.before_name):
            return rules.text_without('{"name"', first_not="{")
        return rules.rule(rules.text_before(syntax.trigger), rules.rule(self._calls()) + "?")

    def _reasoning(self, stage: Stage) -> str:
        rules, thinking = self._rules, self._thinking
        if thinking is None or stage is Stage.CONTENT:
            return ""
        triggers = [self._syntax.trigger] if self._syntax.ends_reasoning else []
        rest = rules.rule(rules.text_until(thinking.closing, without=triggers), rules.marker(thinking.after_closing))
        return rest if stage is Stage.REASONING else rules.rule(rules.marker(thinking.opening), rest) + "?"

    def _calls(self) -> str:
        rules, syntax = self._rules, self._syntax
        call = rules.choice(self._call(name, root) for name, root in self._offer.schemas.items())
        opening, closing, between = map(rules.marker, (syntax.opening, syntax.closing, syntax.between))
        match syntax.group:
            case Group.LIST:
                return rules.rule(opening, '" "? "["', self._repeated(call, _COMMA), '"]"', closing)
            case Group.RUN:
                return rules.rule(opening, self._repeated(call, between), closing)
            case Group.ONE:
                return self._repeated(rules.rule(opening, call, closing), between)

    def _repeated(self, call: str, separator: str) -> str:
        is_many = self._offer.is_parallel and not self._syntax.is_single
        return f"{call} ({separator} {call})*" if is_many else call

    def _call(self, name: str, root: Mapping[str, Any]) -> str:
        rules, syntax = self._rules, self._syntax
        try:
            arguments = self._arguments(Schema(root, root))
        except RecursionError:
            raise SchemaError(f"the parameters of the tool {name!r} are nested too deeply") from None
        except SchemaError as error:
            raise SchemaError(f"calls to the tool {name!r} cannot be constrained: {error}") from None
        if syntax.arguments is Arguments.WITH_NAME:
            before, after = rules.marker('{"name": '), rules.marker(f', "{syntax.arguments_key}": ')
            return rules.rule(before, quoted(quoted(name)), after, arguments, '"}"')
        call_id = f"({rules.marker(syntax.before_id)} /[a-zA-Z0-9]{{9}}/)?" if syntax.before_id else ""
        before, after, end = map(rules.marker, (syntax.before_name, syntax.after_name, syntax.after_arguments))
        return rules.rule(before, quoted(name), call_id, after, arguments, end)

    def _arguments(self, schema: Schema) -> str:
        match self._syntax.arguments:
            case Tags():
                return self._members(schema, self._parameter, "")
            case Arguments.PYTHON:
                return self._rules.rule('"("', self._members(schema, self._keyword, _COMMA), '")"')
            case Arguments.GEMMA if _has_bare_keys(schema):
                return self._gemma_object(schema, 0)
        # A model that is forced to call would make up further arguments, if the schema left it free to.
        is_closed = schema.is_plain_object() and "properties" in schema.limits
        extras = {"additionalProperties": False} if is_closed and _declares_required(schema) else {}
        return self._rules.json(extras | schema.standalone() | {"type": "object"})

    def _members(self, schema: Schema, member: Callable[[str, Schema], str], separator: str) -> str:
        if not schema.is_plain_object():
            raise SchemaError(
                f"this model's syntax cannot enforce {schema.unusual_limits()[0]!r} on all the parameters"
            )
        required, members = set(schema.required()), []
        for key, value in schema.properties().items():
            if _is_bare(key) and not value.is_impossible:
                members.append((member(key, value), key in required))
            elif key in required:
                raise SchemaError(f"this model's syntax cannot write the parameter {key!r:.80}")
        return self._rules.members(members, separator)

    def _parameter(self, key: str, schema: Schema) -> str:
        rules, tags = self._rules, self._syntax.arguments
        assert isinstance(tags, Tags)
        closing = tags.after_value.strip()
        if bare := schema.bare_text():
            text = _pattern(bare) + (' | "null"' if bare.may_be_null else "")
            value = rules.text_until(closing, text, tags.padding, without=[tags.before_key])
        else:
            value = rules.rule(self._constant_or_json(schema), rules.marker(tags.padding + closing))
        before, after = rules.marker(tags.before_key), rules.marker(tags.after_key + tags.padding)
        return rules.rule(before, quoted(key), after, value, rules.marker(tags.after_value.removeprefix(closing)))

    def _keyword(self, key: str, schema: Schema) -> str:
        return self._rules.rule(quoted(key), '"="', self._constant_or_json(schema))

    def _constant_or_json(self, schema: Schema) -> str:
        """Templates write a boolean in JSON's way or in Python's, and their models follow them."""
        if schema.limits == {"type"} and schema.fields["type"] == "boolean":
            return self._rules.choice(map(quoted, ("true", "false", "True", "False")))
        return self._rules.json(schema.standalone())

    def _gemma_object(self, schema: Schema, depth: int) -> str:
        def member(key: str, value: Schema) -> str:
            return self._rules.rule(quoted(key), '":"', self._gemma_value(value, depth + 1))

        in_order = schema.part({**schema.fields, "properties": _sorted_properties(schema)})
        return self._rules.rule('"{"', self._members(in_order, member, '","'), '"}"')

    def _gemma_value(self, schema: Schema, depth: int) -> str:
        """What its own notation cannot enforce is written as JSON, which the parser takes too."""
        rules, kind = self._rules, schema.fields.get("type")
        if bare := schema.bare_text():
            text = rules.rule(rules.marker(GEMMA_QUOTE), rules.text_until(GEMMA_QUOTE, _pattern(bare)))
            return rules.choice([text, '"null"']) if bare.may_be_null else text
        if depth < _DEEPEST and kind == "object" and _has_bare_keys(schema):
            return self._gemma_object(schema, depth)
        if depth < _DEEPEST and kind == "array" and schema.limits == {"type", "items"}:
            item = self._gemma_value(schema.part(schema.fields["items"]), depth + 1)
            return rules.rule(f'"[" ({item} ("," {item})*)? "]"')
        return rules.json(schema.standalone())


def _pattern(text: BareText) -> str:
    if text.choices:
        return " | ".join(map(quoted, text.choices))
    return f"/(?s:.{{{text.shortest},{'' if text.longest is None else text.longest}}})/"


def _is_bare(key: object) -> bool:
    return isinstance(key, str) and key != "" and key == key.strip() and BARE_KEY.fullmatch(key) is not None


def _has_bare_keys(schema: Schema) -> bool:
    return schema.is_plain_object() and "properties" in schema.limits and all(map(_is_bare, schema.properties()))


def _declares_required(schema: Schema) -> bool:
    return schema.properties().keys() == schema.declared().keys()


def _sorted_properties(schema: Schema) -> dict[str, Any]:
    """As Gemma's template sorts them, and so as the model writes them."""
    return dict(sorted(schema.declared().items(), key=lambda item: item[0].lower()))
