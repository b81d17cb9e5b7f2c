"""Chat templates, in the dialect of Jinja that transformers renders.

The unused imports are those that Jinja would make later. A child that was forked during one would hang on it.
"""

import encodings.unicode_escape  # noqa: F401
import json
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2.debug  # noqa: F401
from jinja2 import TemplateError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from lanewise.files.errors import ModelFileError
from lanewise.text.quoting import CUT, MARKS
from lanewise.text.sandbox import Sandbox, render_within_limits

_LONGEST_DATE_FORMAT = 1000  # each character can become hundreds


class ChatTemplate:
    def __init__(self, source: str) -> None:
        sandbox = Sandbox(
            filters={"tojson": _tojson}, trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
        )
        sandbox.globals.update(raise_exception=_raise_exception)
        try:
            tree = sandbox.checked_tree(source)
            self._template = sandbox.from_string(tree)
            self.variables = meta.find_undeclared_variables(tree) - {"strftime_now"}  # those that it reads
        except Exception as error:  # Python's own parser even raises MemoryError for deep nesting
            raise ModelFileError(f"the chat template cannot be compiled: {error!s:.200}") from None
        self.strings = {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}

    def render(self, variables: Mapping[str, Any], clock: Callable[[], datetime] = datetime.now) -> str:
        def strftime_now(format: str) -> str:
            if len(format) > _LONGEST_DATE_FORMAT:
                raise TemplateError("the format of a date is too long")
            return clock().strftime(format)

        try:
            return render_within_limits(self._template, {"strftime_now": strftime_now, **variables})
        except ModelFileError, MemoryError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise ValueError(f"the chat template does not accept these messages: {error!s:.500}") from None


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    text = json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    for mark in (*MARKS, CUT):  # which must reach the tokenizer as they are
        text = text.replace(json.dumps(mark).strip('"'), mark)
    return text


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)
