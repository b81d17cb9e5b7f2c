"""The pool's native code: the caller's side, which runs a plan, and the workers' side.

The caller deals a step's items out in equal ranges, and posts each as a *ticket* at a thread's seat: one word, holding
how many threads may join and how many items are left. A thread takes bands from its own ticket by compare-and-swap,
then from the others', and reads the step only once it holds a band. So a worker that wakes late finds nothing and
touches nothing, and the caller never waits for one that has not started.
"""

from collections.abc import Callable

from lanewise.compiler import (
    I32,
    I64,
    Index,
    Kernel,
    Pointer,
    Target,
    Value,
    Variable,
    constant,
    forever,
    loop,
    maximum,
    minimum,
    scratch,
    when,
)
from lanewise.compiler.system import fence, ieee_float_mode, pause

# Byte offsets in a step, in the pool, and in a thread's seat. The caller has seat 0.
KERNEL, BEGIN, END, TOGETHER, GRAIN, ARGUMENTS = range(0, 48, 8)
RECORDED_COUNT, RECORDED_PAIRS = ARGUMENTS, ARGUMENTS + 8  # in place of the arguments, in a step as a plan has it
UNFINISHED, BUSY, ACQUIRE, RELEASE, SEATS = 0, 128, 256, 264, 384
POOL_ADDRESS, INDEX, LOCK, ASLEEP = range(0, 32, 8)
TICKET, STEP, RANGE_END, LEAST_BAND = range(128, 160, 8)  # which change often, so have cache lines of their own
SEAT_SIZE = 256
MAX_ARGUMENTS = 28
_THREADS_SHIFT = 48
_ITEMS = (1 << _THREADS_SHIFT) - 1
_DONE = -1 << 32  # as a count of arrivals: still negative after the last thread has counted itself
_SPINS = 8192  # about 0.2 ms


def _seat(pool: Pointer, index: Index) -> Pointer:
    return pool + (SEATS + index * SEAT_SIZE)


def _wake(pool: Pointer, seat: Pointer) -> None:
    with when((seat + ASLEEP).atomic_load().equals(1)), when((seat + ASLEEP).atomic_update("xchg", 0).equals(1)):
        (pool + RELEASE).load_pointer().call((seat + LOCK).load_pointer())


def _wait_until(target: Target, pool: Pointer, seat: Pointer, ready: Callable[[], Value]) -> None:
    """Spins, then sleeps. Whoever makes `ready` true should call `_wake` afterwards."""
    spins = Variable(constant(I64, 0))
    with forever() as break_if:
        break_if(ready())
        pause(target)
        spins.value += 1
        with when(spins.value.equals(_SPINS)):
            (seat + ASLEEP).atomic_update("xchg", 1)
            with when(ready()):  # it came true just too early for the other thread to see this one asleep
                _wake(pool, seat)
            (pool + ACQUIRE).load_pointer().call((seat + LOCK).load_pointer(), constant(I32, 1))
            spins.value = constant(I64, 0)


def _has_work(ticket: Value, index: Index) -> Value:
    return (ticket & _ITEMS).differs(0) & (ticket >> _THREADS_SHIFT > index)


def _take_bands(pool: Pointer, index: Index, team: Value) -> None:
    """Bands shrink as a range nears its end, so that the threads finish together."""
    finished = Variable(constant(I64, 0))
    for turn in loop(team):
        seat = _seat(pool, (index + turn) % team)
        with forever() as break_if:
            ticket = (seat + TICKET).atomic_load()
            break_if(~_has_work(ticket, index))
            left = ticket & _ITEMS
            band = minimum(left, maximum(left // 4, (seat + LEAST_BAND).atomic_load()))
            with when((seat + TICKET).compare_and_swap(ticket, ticket - band)):
                step, first = (seat + STEP).load_pointer(), (seat + RANGE_END).load(I64) - left
                begin, end, together = ((step + field).load(I64) for field in (BEGIN, END, TOGETHER))
                stop = minimum(begin + (first + band) * together, end)
                (step + KERNEL).load_pointer().call(step + ARGUMENTS, begin + first * together, stop)
                finished.value += band
    with (
        when(finished.value > 0),
        when((pool + UNFINISHED).atomic_update("sub", finished.value).equals(finished.value)),
    ):
        _wake(pool, _seat(pool, 0))


@Kernel
def serve(target: Target, *, pool: Pointer, index: Value) -> None:
    """A worker's whole life. Its arguments are the start of its seat."""
    seat = _seat(pool, index)
    with ieee_float_mode(target), forever():
        _wait_until(target, pool, seat, lambda: _has_work((seat + TICKET).atomic_load(), index))
        _take_bands(pool, index, (seat + TICKET).atomic_load() >> _THREADS_SHIFT)


@Kernel
def take_part(target: Target, *, run_plan: Pointer, pool: Pointer, arrived: Pointer, rest: Pointer) -> None:
    """For borrowed threads. The first to arrive runs the plan, whose arguments are `rest`; the others serve it."""
    index = arrived.atomic_update("add", 1)
    with when(index.equals(0)):
        run_plan.call(rest, index, index)
        arrived.publish(_DONE)
    with ieee_float_mode(target), forever() as break_if:
        break_if(arrived.atomic_load() < 0)
        ticket = (_seat(pool, index) + TICKET).atomic_load()
        with when(_has_work(ticket, index)):
            _take_bands(pool, index, ticket >> _THREADS_SHIFT)
        pause(target)


def _fill_in(recorded: Pointer, inputs: Pointer, step: Pointer) -> Value:
    """Copies a step, working out its arguments: each is recorded as an input's number, and an offset to add.

    Returns the recorded step's size.
    """
    step.store(recorded.load(I64[ARGUMENTS // 8]))
    count = (recorded + RECORDED_COUNT).load(I64)
    for index in loop(count):
        number, offset = ((recorded + (RECORDED_PAIRS + 8 * i) + 16 * index).load(I64) for i in range(2))
        (step + ARGUMENTS + 8 * index).store((inputs + 8 * number).load(I64) + offset)
    return RECORDED_PAIRS + 16 * count


@Kernel
def run_plan(
    target: Target, *, pool: Pointer, threads: Value, eager: Value, steps: Pointer, size: Value, rest: Pointer
) -> None:
    """Runs the `size` bytes of `steps`. Without `eager`, workers that are asleep are left so.

    `rest` has what a recorded argument can be added to: a zero, the workspace, and then the inputs.
    """
    position, step = Variable(constant(I64, 0)), scratch(ARGUMENTS + 8 * MAX_ARGUMENTS)
    with ieee_float_mode(target), forever() as break_if:
        break_if(position.value >= size)
        position.value += _fill_in(steps + position.value, rest, step)
        begin, end, together, grain = ((step + field).load(I64) for field in (BEGIN, END, TOGETHER, GRAIN))
        items = (end - begin + together - 1) // together  # as the tickets count them
        team, shared = minimum(threads, items // grain), Variable(constant(I64, 0))
        # While another caller has the pool, this one works alone.
        with when(team > 1), when((pool + BUSY).compare_and_swap(0, 1)):
            shared.value = constant(I64, 1)
            (pool + UNFINISHED).store(items)
            for index in loop(team):
                seat, first, stop = _seat(pool, index), *(items * i // team for i in (index, index + 1))
                (seat + STEP).store(step)
                (seat + RANGE_END).store(stop)
                (seat + LEAST_BAND).store((grain + 3) // 4)
                (seat + TICKET).publish(team << _THREADS_SHIFT | stop - first)
            fence()  # a worker that is falling asleep either sees its ticket, or is seen to be asleep
            with when(eager.differs(0)):
                for index in loop(1, team):
                    _wake(pool, _seat(pool, index))
            _take_bands(pool, 0, team)
            _wait_until(target, pool, _seat(pool, 0), lambda: (pool + UNFINISHED).atomic_load().equals(0))
            (pool + BUSY).publish(0)
        with when(shared.value.equals(0) & (begin < end)):
            (step + KERNEL).load_pointer().call(step + ARGUMENTS, begin, end)
