"""Control flow in the vector language. The body of each construct is traced once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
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


@contextmanager
def _while_repeating() -> Iterator[Callable[[Value], None]]:
    """A loop with one branch. Gives `repeat_if(condition)`, which must end the body."""
    top, done = current().name(), current().name()
    _jump(top, then_start=top)
    yield lambda condition: current().statement(f"br {condition}, label %{top}, label %{done}\n{done}:")


def loop(start: Index, stop: Index | None = None) -> Iterator[Value]:
    """`range`, as a loop in the kernel. The range must not be empty: the test comes after the body."""
    if stop is None:
        start, stop = 0, start
    counter = Variable(coerce(I64, start))
    with _while_repeating() as repeat_if:
        index = counter.value
        yield index
        counter.value = following = index + 1
        repeat_if(following < stop)


def each(count: Index) -> Iterable[Index]:
    """Unrolled where the count is known while tracing, and a loop where it is not."""
    return loop(count) if isinstance(count, Value) else range(count)


def pieces(total: int, length: int) -> Iterator[tuple[Index, int]]:
    """Cuts `total` elements up, giving each piece's start and length: a loop over the whole ones, then the rest."""
    whole, rest = divmod(total, length)
    for index in loop(whole) if whole > 1 else range(whole):
        yield index * length, length
    if rest:
        yield total - rest, rest


def new_block() -> None:
    """Emits no instruction, but ends LLVM's basic block: its compile time grows faster than a block's length."""
    following = current().name()
    current().statement(f'callbr void asm sideeffect "", ""() to label %{following} []\n{following}:')


def in_batches(count: Index, size: int) -> Iterator[Sequence[Index]]:
    """`each`, up to `size` indices at a time."""
    if not isinstance(count, Value):
        batches = -(-count // size)
        for i in range(batches):
            yield range(count * i // batches, count * (i + 1) // batches)
            if batches > 1:
                new_block()
        return
    done = Variable(coerce(I64, 0))
    while size:  # what whole batches leave over goes in batches of half the size
        with when(done.value + size <= count), _while_repeating() as repeat_if:
            first = done.value
            yield [first + i for i in range(size)]
            done.value = first + size
            repeat_if(first + 2 * size <= count)
        size = (size + 1) // 2 if size > 1 else 0
