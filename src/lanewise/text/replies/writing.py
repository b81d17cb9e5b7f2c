"""Writes calls and tools as text, for a template that has no form for them."""

from collections.abc import Mapping, Sequence
from typing import Any

from lanewise.text.messages import as_text
from lanewise.text.replies.syntaxes import Arguments, Group, Syntax, Tags

Function = Mapping[str, Any]  # a name, and arguments as a dict

_EXAMPLE = {"name": "tool_name", "arguments": {"parameter": "value"}}


def write_calls(syntax: Syntax, functions: Sequence[Function]) -> str:
    calls = [_call(syntax, function) for function in functions]
    if syntax.group is Group.LIST:
        calls = [f"[{', '.join(calls)}]"]
    elif syntax.group is Group.RUN:
        calls = [syntax.between.join(calls)]
    return syntax.between.join(syntax.opening + each + syntax.closing for each in calls)


def describe_tools(syntax: Syntax, functions: Sequence[Function]) -> str:
    listed = "\n".join(map(as_text, functions))
    return (
        f"You can call these tools:\n{listed}\n\n"
        f"To call one, reply in exactly this form, and then wait for its result:\n{write_calls(syntax, [_EXAMPLE])}\n"
        "If you need no tool, answer in plain words."
    )


def _call(syntax: Syntax, function: Function) -> str:
    name: str = function["name"]
    arguments = function["arguments"]
    match syntax.arguments:
        case Arguments.WITH_NAME:
            return as_text({"name": name, syntax.arguments_key: arguments})
        case Arguments.PYTHON:
            written = "({})".format(", ".join(f"{key}={_python(value)}" for key, value in arguments.items()))
        case Tags() as tags:
            written = "".join(_tagged(tags, key, value) for key, value in arguments.items())
        case _:
            written = as_text(arguments)
    return syntax.before_name + name + syntax.after_name + written + syntax.after_arguments


def _tagged(tags: Tags, key: str, value: Any) -> str:
    return tags.before_key + key + tags.after_key + tags.padding + as_text(value) + tags.padding + tags.after_value


def _python(value: Any) -> str:
    """As LFM2.5's templates write it: JSON, but for a constant that stands alone."""
    return repr(value) if isinstance(value, bool | None) else as_text([value])[1:-1]
