"""Jinja's immutable sandbox, with limits on time and size, since a template comes from a downloaded file."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from inspect import signature
from sys import getsizeof
from typing import Any

from jinja2 import Template, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from lanewise.files.errors import ModelFileError
from lanewise.text.sizes import MAX_INTEGER_BITS, forecast, size_of

MAX_SOURCE = 200_000  # characters
MAX_COMPLEXITY = 2_000_000  # statements times variables, which is what compiling takes time in proportion to
MAX_SECONDS = 5.0  # of the rendering thread's CPU time
MAX_SIZE = 1_000_000  # characters of output, or of any one value, plus
MAX_GROWTH = 16  # this many for each character of input
MAX_TURNOVER = 64  # all the values that it handles, as a multiple of that limit; which bounds its memory

# One call of these could run far past the limits, and chat templates have no use for them.
_BARRED = {"batch", "center", "lipsum", "pprint", "slice", "striptags", "urlize", "wordwrap"}
_BARRED_METHODS = {"center", "encode", "expandtabs", "format_map", "ljust", "rjust", "to_bytes", "translate", "zfill"}


@dataclass
class _Budget:
    deadline: float
    size: float
    written: int = 0
    handled: int = 0

    def check(self, size: float = 0) -> None:
        if size > self.size:
            raise ModelFileError(f"the chat template makes more than its limit of {self.size:,.0f} characters")
        if self.handled > (most := MAX_TURNOVER * self.size):
            raise ModelFileError(f"the chat template handles more than its limit of {most:,.0f} characters")
        if time.thread_time() > self.deadline:
            raise ModelFileError(f"the chat template runs for more than its limit of {MAX_SECONDS:g} seconds")


_budget: ContextVar[_Budget] = ContextVar("budget")
_deadline: ContextVar[float] = ContextVar("deadline")


@contextmanager
def sharing_time() -> Iterator[None]:
    """All the renderings inside it have one limit on time between them."""
    previous = _deadline.set(_deadline.get(time.thread_time() + MAX_SECONDS))
    try:
        yield
    finally:
        _deadline.reset(previous)


@sharing_time()
def render_within_limits(template: Template, variables: Mapping[str, Any]) -> str:
    previous = _budget.set(_Budget(_deadline.get(), MAX_SIZE + MAX_GROWTH * size_of(variables)))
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
        self.filters.update(_built=_built, _joined=_joined, _looped=_looped, _written=_written)
        self.tests = {name: _timed(test) for name, test in self.tests.items()}
        self.globals = {name: value for name, value in self.globals.items() if name not in _BARRED}
        self.globals["namespace"] = _OpaqueNamespace

    def checked_tree(self, source: str) -> nodes.Template:
        if len(source) > MAX_SOURCE:
            raise ModelFileError(f"it has {len(source):,} characters, and the limit is {MAX_SOURCE:,}")
        tree = self.parse(source)
        statements, names = len([*tree.find_all(nodes.Stmt)]), len({name.name for name in tree.find_all(nodes.Name)})
        if statements * names > MAX_COMPLEXITY:
            raise ModelFileError(f"its {statements:,} statements and {names:,} variables are past the limit")
        _Checkpoints().visit(tree).set_environment(self)
        return tree

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return not (attr in _BARRED_METHODS and callable(value)) and super().is_safe_attribute(obj, attr, value)

    def getitem(self, obj: Any, argument: Any) -> Any:
        """Filters call this for each item, and each part of an `attribute`."""
        return _checked([super().getitem(obj, argument)])[0]  # in a list, a user's integer may have any width

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # Jinja wraps `str.format`
        options = [value for name, value in kwargs.items() if name not in ("_loop_vars", "_block_vars")]
        _budget.get().check(size_of([*args, *options], _budget.get().size))
        if isinstance(text := getattr(method, "__self__", None), str | bytes):
            args = tuple(_checked(list(arg)) if isinstance(arg, Iterator) else arg for arg in args)
            name = "str.format" if method.__name__ == "format" else method.__name__
            operands = [*args[:1], text] if name == "join" else [text, *args, *options]
            _budget.get().check(forecast(name, *operands))
        return _checked(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        _budget.get().check(forecast(operator, left, right))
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
        elif isinstance(node, nodes.Concat):  # its parts are measured before they are joined
            return _through("_joined", nodes.List(node.nodes, lineno=node.lineno))
        elif (
            isinstance(node, nodes.List | nodes.Dict | nodes.Compare)
            or (isinstance(node, nodes.Const) and _is_too_wide(node.value))
            or (isinstance(node, nodes.Tuple) and node.ctx == "load")
            or (isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice))
        ):
            return _through("_built", node)
        return node


def _through(filter: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, filter, [], [], None, None, lineno=node.lineno)


# Asking for the context stops Jinja from running a filter at compile time.
@pass_context
def _built(_: Context, value: Any) -> Any:
    return _checked(value, getsizeof(value))  # whatever it holds was there already


@pass_context
def _joined(_: Context, parts: list[Any]) -> str:
    return "".join(map(str, _checked(parts)))


@pass_context
def _looped(_: Context | None, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _budget.get().check()
        yield item


@pass_context
def _written(_: Context, value: Any) -> str:
    text, budget = str(value), _budget.get()
    budget.written += len(text)
    budget.check(budget.written)
    return text


def _timed(test: Any) -> Callable[..., Any]:
    @wraps(test)
    def timed(*args: Any, **kwargs: Any) -> Any:
        _budget.get().check()
        return test(*args, **kwargs)

    return timed


def _limited(name: str, filter: Callable[..., Any]) -> Callable[..., Any]:
    skipped = int(hasattr(filter, "jinja_pass_arg"))  # such a filter gets Jinja's state before its operands
    places = {parameter: place for place, parameter in enumerate(signature(filter).parameters)}

    @wraps(filter)
    def limited(*args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        if name == "join" or (name == "tojson" and isinstance(args[skipped], Iterator)):
            args = (*args[:skipped], _checked(list(args[skipped])), *args[skipped + 1 :])
        options = [kwargs[key] for key in sorted(kwargs, key=lambda key: places.get(key, 0))]
        budget.check(forecast(name, *args[skipped:], *options))
        result = filter(*args, **kwargs)
        return _looped(None, result) if isinstance(result, Iterator) else _checked(result)

    return limited


def _is_too_wide(value: Any) -> bool:
    return isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS


def _checked(value: Any, new_bytes: int | None = None) -> Any:
    budget = _budget.get()
    size = size_of(value, budget.size)
    budget.handled += new_bytes or size
    budget.check(float("inf") if _is_too_wide(value) else size)
    return value
