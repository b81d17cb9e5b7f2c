"""Control flow in the vector language. The body of each construct is traced once."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from lanewise.compiler.emitter import current
from lanewise.compiler.memory import Variable
from lanewise.compiler.types import I64
from lanewise.compiler.values import Index, Value, coerce


def _jump(label: str, *, then_start: str) -> None:
    current().statement(f"br label %{label}\n{then_start}:")


def _leave_if(condition: Value, label: str) -> None:
    otherwise = current().name()
    current().statement(f"br {condition}, label %{label}, label %{otherwise}\n{otherwise}:")


@contextmanager
def when(condition: Value) -> Iterator[None]:
    done = current().name()
    _leave_if(~condition, done)
    yield
    _jump(done, then_start=done)


@contextmanager
def forever() -> Iterator[Callable[[Value], None]]:
    """Repeats the body. Gives `break_if(condition)`."""
    top, done = current().name(), current().name()
    _jump(top, then_start=top)
    yield lambda condition: _leave_if(condition, done)
    _jump(top, then_start=done)


def loop(start: Index, stop: Index | None = None) -> Iterator[Value]:
    """`range`, as a loop in the kernel. The range must not be empty: the test comes after the body."""
    if stop is None:
        start, stop = 0, start
    counter = Variable(coerce(I64, start))
    top, done = current().name(), current().name()
    _jump(top, then_start=top)
    index = counter.value
    yield index
    counter.value = following = index + 1
    current().statement(f"br {following < stop}, label %{top}, label %{done}\n{done}:")


def each(count: Index) -> Iterable[Index]:
    """Unrolled where the count is known while tracing, and a loop where it is not."""
    return loop(count) if isinstance(count, Value) else range(count)


def in_batches(count: Index, size: int) -> Iterator[list[Index]]:
    """`each`, up to `size` indices at a time. A count that is not known while tracing must be at least `size`."""
    if not isinstance(count, Value):
        batches = -(-count // size)
        yield from (list(range(count * i // batches, count * (i + 1) // batches)) for i in range(batches))
        return
    for batch in loop(count // size):
        yield [batch * size + i for i in range(size)]
    if size > 1:
        with when((count % size).differs(0)):
            yield from ([index] for index in loop(count - count % size, count))
