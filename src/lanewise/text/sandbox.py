"""Jinja's immutable sandbox, with limits on time and size, since a template comes from a downloaded file."""

import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any

from jinja2 import Template, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from lanewise.files.errors import ModelFileError

MAX_SOURCE = 200_000  # characters
MAX_SECONDS = 5.0  # of the rendering thread's CPU time
MAX_SIZE = 1_000_000  # characters of output, or of any one value, plus
MAX_GROWTH = 16  # this many for each character of input
_MAX_INTEGER_BITS = 1024

# One call of these could run far past the limits, and chat templates have no use for them.
_BARRED = {"batch", "center", "lipsum", "pprint", "slice", "striptags", "urlize", "wordwrap"}
_BARRED_METHODS = {"center", "expandtabs", "format_map", "ljust", "rjust", "to_bytes", "translate", "zfill"}
_WIDE_FIELD = re.compile(r"%(\([^%]*\))?[-+ #.\d]{0,9}(\*|\d{3})|%[-+ #.\d]{10}|\{[^{}]*:[^{}]*(\{|\d{3})")


@dataclass
class _Budget:
    deadline: float
    size: float
    written: int = 0

    def check(self, size: float = 0) -> None:
        if size > self.size:
            raise ModelFileError(f"the chat template makes more than its limit of {self.size:,.0f} characters")
        if time.thread_time() > self.deadline:
            raise ModelFileError(f"the chat template runs for more than its limit of {MAX_SECONDS:g} seconds")


_budget: ContextVar[_Budget] = ContextVar("budget")


def render_within_limits(template: Template, variables: Mapping[str, Any]) -> str:
    previous = _budget.set(_Budget(time.thread_time() + MAX_SECONDS, MAX_SIZE + MAX_GROWTH * _size(variables)))
    try:
        return template.render(variables)
    finally:
        _budget.reset(previous)


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(optimized=False, **options)
        offered = {**self.filters, **filters}
        self.filters = {name: _limited(name, filter) for name, filter in offered.items() if name not in _BARRED}
        self.filters.update(_built=_built, _looped=_looped, _written=_written)
        self.globals = {name: value for name, value in self.globals.items() if name not in _BARRED}
        self.globals["namespace"] = _OpaqueNamespace

    def load(self, source: str) -> Template:
        if len(source) > MAX_SOURCE:
            raise ModelFileError(f"it has {len(source):,} characters, and the limit is {MAX_SOURCE:,}")
        return self.from_string(_Checkpoints().visit(self.parse(source)).set_environment(self))

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return not (attr in _BARRED_METHODS and callable(value)) and super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # Jinja wraps `str.format`
        if isinstance(text := getattr(method, "__self__", None), str | bytes):
            args = tuple(list(arg) if isinstance(arg, Iterator) else arg for arg in args)
            options = [value for name, value in kwargs.items() if name not in ("_loop_vars", "_block_vars")]
            operands = [*args[:1], text] if method.__name__ == "join" else [text, *args, *options]
            _budget.get().check(_forecast(method.__name__, *operands))
        return _checked(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        _budget.get().check(_forecast(operator, left, right))
        return _checked(super().call_binop(context, operator, left, right))


class _OpaqueNamespace(Namespace):
    """A namespace can grow after it is measured, so it does not print its contents."""

    def __repr__(self) -> str:
        return "<Namespace>"


class _Checkpoints(NodeTransformer):
    """Routes loops, output and the values that no operator or call makes through the filters below."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("_looped", node.iter)
        elif isinstance(node, nodes.Output):
            node.nodes = [_through("_written", child) for child in node.nodes]
        elif isinstance(node, nodes.Concat | nodes.List | nodes.Dict) or (
            isinstance(node, nodes.Tuple) and node.ctx == "load"
        ):
            return _through("_built", node)
        return node


def _through(filter: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, filter, [], [], None, None, lineno=node.lineno)


# Asking for the context stops Jinja from running a filter at compile time.
@pass_context
def _built(_: Context, value: Any) -> Any:
    return _checked(value)


@pass_context
def _looped(_: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _budget.get().check()
        yield item


@pass_context
def _written(_: Context, value: Any) -> str:
    text, budget = str(value), _budget.get()
    budget.written += len(text)
    budget.check(budget.written)
    return text


def _limited(name: str, filter: Callable[..., Any]) -> Callable[..., Any]:
    skipped = int(hasattr(filter, "jinja_pass_arg"))  # such a filter gets Jinja's state before its operands

    @wraps(filter)
    def limited(*args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        if name == "join":
            args = (*args[:skipped], list(args[skipped]), *args[skipped + 1 :])
        budget.check(_forecast(name, *args[skipped:], *kwargs.values()))
        return _checked(filter(*args, **kwargs))

    return limited


def _checked(value: Any) -> Any:
    budget = _budget.get()
    too_wide = isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS
    budget.check(float("inf") if too_wide else _size(value, budget.size))
    return value


def _size(value: Any, enough: float = float("inf")) -> int:
    """About how many characters a value prints as. Shared parts count each time, so counting stops at `enough`."""
    size, pending = 0, [value]
    while pending and size <= enough:
        value = pending.pop()
        size += 1
        if isinstance(value, str | bytes):
            size += len(value)
        elif isinstance(value, dict):
            pending += [*value, *value.values()]
        elif isinstance(value, list | tuple):
            pending += value
    return size


def _forecast(operation: str, *operands: Any) -> float:
    """The size of the result, for the operations that can make far more than they are given."""
    match operation, operands:
        case "*", (int(count), items) | (items, int(count)) if isinstance(items, Sequence):
            return count * _size(items)
        case "**" | "round", (int() | float(), int(exponent), *_) if abs(exponent) > _MAX_INTEGER_BITS:
            return float("inf")
        case "%" | "format", (str() | bytes() as text, *values):
            fields = str(text).count("%") + str(text).count("{")
            return float("inf") if _WIDE_FIELD.search(str(text)) else fields * max(map(_size, values), default=0)
        case "replace", (text, old, new, *_):
            return str(text).count(str(old)) * _size(new)
        case "join", (items, separator, *_):
            return len(items) * _size(separator)
        case "indent" | "tojson", (value, *options):
            width = max((option if isinstance(option, int) else _size(option) for option in options), default=0)
            return width * (str(value).count("\n") + 1 if operation == "indent" else str(value).count(",") + 1)
    return 0
