"""`@Kernel`: a Python function in the vector language, compiled on first use.

Every kernel has one native signature, `void (int64 *arguments, int64 begin, int64 end)`, and does the work items
from `begin` up to `end`. That is what lets the pool share out any kernel, and one kernel call another.
"""

import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from lanewise.compiler import cache, llvm
from lanewise.compiler.emitter import tracing
from lanewise.compiler.memory import Pointer, scratch
from lanewise.compiler.targets import Target
from lanewise.compiler.types import I64
from lanewise.compiler.values import Index, Value, coerce
from lanewise.compiler.words import WORD, in_declared_order, load_word


class Call(NamedTuple):
    """A compiled kernel, and the words that it is to be given."""

    name: str
    address: Any
    arguments: Sequence[Any]


class Kernel:
    """Positional parameters are fixed when compiling: the target first, then anything with a stable `repr`.

    Keyword-only parameters arrive at run time. `begin` and `end` are the work items; the others, each a `Pointer`,
    an int64 `Value` or a `Float`, are read from `arguments` in the order in which they are declared. A last one named
    `rest` points at whatever follows them.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self.body, self.name = body, body.__name__
        self._addresses: dict[tuple[Target, tuple[Hashable, ...]], int] = {}
        parameters = inspect.signature(body).parameters.values()
        self._run_time = {p.name: p.annotation for p in parameters if p.kind is p.KEYWORD_ONLY}
        self._kinds = {name: kind for name, kind in self._run_time.items() if name not in ("begin", "end", "rest")}

    def emit(self, target: Target, *options: Hashable) -> None:
        """Its body, into the function that is being traced."""
        values: dict[str, Value | Pointer] = {
            name: Value(I64, f"%{name}") for name in ("begin", "end") if name in self._run_time
        }
        for position, (name, kind) in enumerate(self._kinds.items()):
            values[name] = load_word(Pointer("%arguments") + WORD * position, kind)
        if "rest" in self._run_time:
            values["rest"] = Pointer("%arguments") + WORD * len(self._kinds)
        self.body(target, *options, **values)

    def trace(self, target: Target, *options: Hashable) -> str:
        with tracing() as emitter:
            self.emit(target, *options)
        emitter.end_kernel()
        return emitter.text()

    def describe(self, target: Target, *options: Hashable) -> str:
        return f"{self.name}({', '.join(map(str, (target.name, *options)))})"

    def object_file(self, target: Target, *options: Hashable) -> bytes:
        machine = target.machine
        definitions: list[Callable[..., object]] = [self.body, type(target)]
        sources = [cache.source_digest(definition) for definition in definitions]
        description = repr((self.body.__module__, self.body.__qualname__, sources, target, machine, options))
        return cache.cached(description, lambda: llvm.compile_object(self.trace(target, *options), machine))

    def identify(self, address: int) -> str | None:
        """Describes the compiled form that is at this address, if there is one."""
        return next((self.describe(key[0], *key[1]) for key, at in self._addresses.items() if at == address), None)

    def address(self, target: Target, *options: Hashable) -> int:
        key = target, options
        if key not in self._addresses:
            with llvm.lock:
                if key not in self._addresses:
                    target.require_usable()
                    self._addresses[key] = llvm.load_object(self.object_file(target, *options), target.machine)
        return self._addresses[key]

    def bind(self, target: Target, /, *options: Hashable, **named: Any) -> Call:
        """For a plan's step. `rest`, if it takes that, is a list of words."""
        rest = named.pop("rest", ()) if "rest" in self._run_time else ()
        arguments = [*in_declared_order(self.name, self._kinds, named), *rest]
        return Call(self.name, self.address(target, *options), arguments)

    def call(
        self, address: Pointer, begin: Index, end: Index, rest: Sequence[Value | Pointer] = (), **named: Index | Pointer
    ) -> None:
        """From inside another kernel, calls the compiled form of this one that is at `address`."""
        assert named.keys() == self._kinds.keys(), f"{self.name} takes {', '.join(self._kinds)}"
        words = scratch(WORD * (len(named) + len(rest)))
        for position, argument in enumerate((*(named[name] for name in self._kinds), *rest)):
            (words + WORD * position).store(coerce(I64, argument) if isinstance(argument, int) else argument)
        address.call(words, coerce(I64, begin), coerce(I64, end))
