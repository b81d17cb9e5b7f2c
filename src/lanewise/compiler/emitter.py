"""Collects the LLVM IR of the one function that is being traced."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

ENTRY_POINT = "lanewise_kernel"


class Emitter:
    def __init__(self) -> None:
        self.declarations: set[str] = set()
        self.tables: dict[bytes, str] = {}
        self.frame: list[str] = []  # stack slots go first, or LLVM will not promote them to registers
        self.body: list[str] = []
        self._numbers = itertools.count()

    def name(self) -> str:
        return f"v{next(self._numbers)}"

    def statement(self, text: str) -> None:
        self.body.append(text)

    def expression(self, text: str) -> str:
        name = "%" + self.name()
        self.body.append(f"{name} = {text}")
        return name

    def module(self) -> str:
        """The function, with the signature that every kernel has."""
        tables = [
            f'{name} = private constant [{len(data)} x i8] c"\\{data.hex(chr(92))}", align 64'
            for data, name in self.tables.items()
        ]
        # No library may be called, and a full-width vector must stay one register.
        attributes = 'nounwind "no-builtins" "min-legal-vector-width"="512" "prefer-vector-width"="512"'
        header = f"define void @{ENTRY_POINT}(ptr %arguments, i64 %begin, i64 %end) {attributes} {{"
        return "\n".join([*tables, *sorted(self.declarations), header, *self.frame, *self.body, "ret void", "}"])


_current: ContextVar[Emitter] = ContextVar("emitter")
current = _current.get


@contextmanager
def tracing() -> Iterator[Emitter]:
    """Operations on values inside this block are recorded in a new function."""
    token = _current.set(Emitter())
    try:
        yield current()
    finally:
        _current.reset(token)
