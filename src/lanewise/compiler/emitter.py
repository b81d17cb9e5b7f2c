"""Collects the LLVM IR of a module, one function at a time."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

ENTRY_POINT = "lanewise_kernel"
SYSTEM_ATTRIBUTES = "#0"  # a group that every function has, and that is empty unless an OS needs something


def byte_array(data: bytes) -> str:
    return f'[{len(data)} x i8] c"\\{data.hex(chr(92))}"'


class Emitter:
    def __init__(self) -> None:
        self.declarations: set[str] = set()
        self.tables: dict[bytes, str] = {}
        self.frame: list[str] = []  # stack slots go first, or LLVM will not promote them to registers
        self.body: list[str] = []
        self._functions: list[str] = []
        self._numbers = itertools.count()

    def name(self) -> str:
        return f"v{next(self._numbers)}"

    def statement(self, text: str) -> None:
        self.body.append(text)

    def expression(self, text: str) -> str:
        name = "%" + self.name()
        self.body.append(f"{name} = {text}")
        return name

    def end_function(self, signature: str, result: str = "void") -> None:
        # No library may be called, and a full-width vector must stay one register.
        attributes = 'nounwind "no-builtins" "min-legal-vector-width"="512" "prefer-vector-width"="512"'
        head = f"define {signature} {attributes} {SYSTEM_ATTRIBUTES} {{"
        self._functions += head, *self.frame, *self.body, f"ret {result}", "}"
        self.frame, self.body = [], []

    def end_kernel(self, name: str = ENTRY_POINT, linkage: str = "external") -> None:
        """With the signature that every kernel has."""
        self.end_function(f"{linkage} void @{name}(ptr %arguments, i64 %begin, i64 %end)")

    def text(self) -> str:
        tables = [f"{name} = private constant {byte_array(data)}, align 64" for data, name in self.tables.items()]
        return "\n".join([*tables, *sorted(self.declarations), *self._functions])


_current: ContextVar[Emitter] = ContextVar("emitter")
current = _current.get


@contextmanager
def tracing(emitter: Emitter | None = None) -> Iterator[Emitter]:
    """Operations on values inside this block are recorded, by default in a new module."""
    token = _current.set(emitter or Emitter())
    try:
        yield current()
    finally:
        _current.reset(token)
