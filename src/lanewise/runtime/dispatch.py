"""The pool's native code: the caller's side, which runs a plan, and the workers' side.

The caller posts a step on one *board*, whatever the number of threads. Its items fall into equal ranges, one for each
*rank*, and each range has a *cursor* from which threads take bands by compare-and-swap. Items are numbered on from
those of all earlier steps, so cursors only ever rise, and nobody resets them. A thread reads the step only once it
holds a band: one that wakes late finds nothing and touches nothing, and the caller never waits for it.

Ranks form a grid with a *cluster* in each row. A thread helps only its own row and column, and finished items are
counted by cluster first. So no line of memory is written by every thread, and no thread reads every other's.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from lanewise.compiler import (
    CACHE_LINE,
    I32,
    I64,
    WORD,
    Index,
    Kernel,
    Pointer,
    Struct,
    Target,
    Value,
    Variable,
    constant,
    forever,
    loop,
    maximum,
    minimum,
    scratch,
    select,
    when,
)
from lanewise.compiler.system import fence, ieee_float_mode, pause

# Byte offsets. What changes often has 128 bytes to itself, since CPUs fetch lines in pairs.
FIRST_ITEM, ITEMS, TEAM, LEAST_BAND, MOST_BAND, EAGER, STEP, CONTROL = range(0, 64, WORD)  # the board
UNFINISHED, BUSY, NEXT_ITEM, ACQUIRE, RELEASE, NODES, SEATS = 128, 256, 264, 384, 392, 400, 512  # the rest of the pool
POOL_ADDRESS, INDEX, LOCK, ASLEEP = range(0, 32, WORD)  # a thread's seat; the caller has seat 0
CURSOR, CLUSTER_FINISHED, SEAT_SIZE = 128, 256, 384  # these two belong to the rank with the seat's number
STOP, EXCEPTION, CONTROL_SIZE = 0, WORD, 128  # just before the workspace

MAX_ARGUMENTS = 96
PLACE_BITS = 14
_USUAL_STEP_SIZE = 6 * CACHE_LINE
CLUSTER = 8
_WAKES_EACH = 4  # threads wake one another as a tree
MOST_WORK_IN_A_BAND = 1 << 29  # some milliseconds, after which a thread sees the stop word
_WORK_BETWEEN_SIGNALS = 1 << 31  # some tens of milliseconds
_SPINS_BEFORE_SWEEP = 512
_SPINS_BEFORE_SLEEP = 8192  # about 0.2 ms
_DONE = -1 << 32  # as a count of arrivals: still negative after the last thread has counted itself


class StepHeader(Struct):
    """The kernel's arguments follow it."""

    kernel: Pointer
    begin: Value
    end: Value
    together: Value
    work: Value


class Interpreter(Struct):
    """Functions of CPython's."""

    take_gil: Pointer
    check_signals: Pointer
    fetch_exception: Pointer
    release_gil: Pointer


@dataclass
class _Posted:
    """What the board says. Here an item is `together` of the step's."""

    first_item: Value
    items: Value
    team: Value
    least_band: Value
    most_band: Value
    eager: Value
    step: Pointer
    control: Pointer

    def post(self, pool: Pointer) -> None:
        (pool + UNFINISHED).store(self.items)
        (pool + FIRST_ITEM).publish(0)  # so that a reader can tell if it has mixed two steps
        fence("release")
        (pool + STEP).store(self.step)
        (pool + CONTROL).store(self.control)
        numbers = self.items, self.team, self.least_band, self.most_band, self.eager
        for offset, number in zip((ITEMS, TEAM, LEAST_BAND, MOST_BAND, EAGER), numbers, strict=True):
            (pool + offset).store(number)
        (pool + FIRST_ITEM).publish(self.first_item)
        fence("seq_cst")  # a worker that is falling asleep either sees the step, or is seen to be asleep

    @staticmethod
    def read(pool: Pointer) -> tuple[_Posted, Value]:
        """And whether it is whole."""
        first_item = (pool + FIRST_ITEM).atomic_load()
        items, team, least, most, eager = ((pool + at).load(I64) for at in (ITEMS, TEAM, LEAST_BAND, MOST_BAND, EAGER))
        step, control = (pool + STEP).load_pointer(), (pool + CONTROL).load_pointer()
        fence("acquire")
        is_whole = first_item.differs(0) & (pool + FIRST_ITEM).atomic_load().equals(first_item)
        return _Posted(first_item, items, team, least, most, eager, step, control), is_whole

    def start_of(self, rank: Value) -> Value:
        return self.first_item + self.items * minimum(rank, self.team) // self.team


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
        with when(spins.value.equals(_SPINS_BEFORE_SLEEP)):
            (seat + ASLEEP).atomic_update("xchg", 1)
            with when(ready()):  # it came true just too early for the other thread to see this one asleep
                _wake(pool, seat)
            (pool + ACQUIRE).load_pointer().call((seat + LOCK).load_pointer(), constant(I32, 1))
            spins.value = constant(I64, 0)


def _run_band(step: Pointer, control: Pointer, first: Value, count: Value) -> None:
    header = StepHeader.load(step)
    begin = header.begin + first * header.together
    with when((control + STOP).atomic_load().equals(0)):
        header.kernel.call(step + StepHeader.size, begin, minimum(begin + count * header.together, header.end))


def _count_finished(pool: Pointer, posted: _Posted, rank: Value, count: Value) -> None:
    """The first cluster counts straight down from the whole. Any other does so once, when it has finished."""
    leader, total = rank - rank % CLUSTER, Variable(count)
    with when(leader > 0):
        counter = _seat(pool, leader) + CLUSTER_FINISHED
        whole = posted.start_of(leader + CLUSTER) - posted.start_of(leader)
        is_last = (counter.atomic_update("add", count) + count).equals(whole)
        total.value = select(is_last, whole, 0)
        with when(is_last):
            counter.publish(0)
    with when(total.value > 0), when((pool + UNFINISHED).atomic_update("sub", total.value).equals(total.value)):
        _wake(pool, _seat(pool, 0))


def _drain(pool: Pointer, posted: _Posted, rank: Value, after_band: Callable[[Value], None]) -> None:
    """Takes bands from a rank's range. They shrink as it nears its end, so that the threads finish together."""
    cursor, start, stop = _seat(pool, rank) + CURSOR, posted.start_of(rank), posted.start_of(rank + 1)
    finished = Variable(constant(I64, 0))
    with forever() as break_if:
        seen = cursor.atomic_load()
        first = maximum(seen, start)
        break_if(first >= stop)
        left = stop - first
        band = minimum(minimum(left, posted.most_band), maximum(left // 4, posted.least_band))
        with when(cursor.compare_and_swap(seen, first + band)):
            _run_band(posted.step, posted.control, first - posted.first_item, band)
            finished.value += band
            after_band(band)
    with when(finished.value > 0):
        _count_finished(pool, posted, rank, finished.value)


def _rank_of(pool: Pointer, index: Value, team: Value) -> Value:
    """Seats go to the memory nodes in turn, and a node's ranks lie together: so it gets one part of the items."""
    nodes = maximum((pool + NODES).load(I64), 1)
    node = index % nodes
    return node * (team // nodes) + minimum(node, team % nodes) + index // nodes


def _row_and_column(rank: Value, team: Value) -> Iterator[Value]:
    """A loop over the ranks that this one helps, itself first."""
    width, height = minimum(team, CLUSTER), (team + CLUSTER - 1) // CLUSTER
    row, column = rank // CLUSTER, rank % CLUSTER
    for turn in loop(width + height - 1):
        in_row = row * CLUSTER + (column + turn) % width
        in_column = (row + turn - width + 1) % height * CLUSTER + column
        other = select(turn < width, in_row, in_column)
        with when(other < team):
            yield other


def _take_part(pool: Pointer, posted: _Posted, index: Value, after_band: Callable[[Value], None]) -> None:
    with when(posted.eager.differs(0)):
        for child in loop(index * _WAKES_EACH + 1, (index + 1) * _WAKES_EACH + 1):
            with when(child < posted.team):
                _wake(pool, _seat(pool, child))
    for rank in _row_and_column(_rank_of(pool, index, posted.team), posted.team):
        _drain(pool, posted, rank, after_band)


class _Worker:
    def __init__(self, pool: Pointer, index: Value) -> None:
        self._pool, self._index, self._last_step = pool, index, Variable(constant(I64, 0))

    def has_work(self) -> Value:
        is_new = (self._pool + FIRST_ITEM).atomic_load() > self._last_step.value
        return is_new & (self._index < (self._pool + TEAM).atomic_load())

    def work(self) -> None:
        posted, is_whole = _Posted.read(self._pool)
        with when(is_whole & (self._index < posted.team)):
            self._last_step.value = posted.first_item
            for offset in range(0, _USUAL_STEP_SIZE, CACHE_LINE):  # together, not each as the kernel comes to it
                (posted.step + offset).prefetch()
            _take_part(self._pool, posted, self._index, lambda _: None)


@Kernel
def serve(target: Target, *, pool: Pointer, index: Value) -> None:
    """A worker's whole life. Its arguments are the start of its seat."""
    worker = _Worker(pool, index)
    with ieee_float_mode(target), forever():
        _wait_until(target, pool, _seat(pool, index), worker.has_work)
        worker.work()


@Kernel
def serve_as_guest(target: Target, *, run_plan: Pointer, pool: Pointer, arrived: Pointer, rest: Pointer) -> None:
    """For borrowed threads. The first to arrive runs the plan, whose arguments are `rest`; the others serve it."""
    index = arrived.atomic_update("add", 1)
    with when(index.equals(0)):
        run_plan.call(rest, index, index)
        arrived.publish(_DONE)
    worker = _Worker(pool, index)
    with ieee_float_mode(target), forever() as break_if:
        break_if(arrived.atomic_load() < 0)
        with when(worker.has_work()):
            worker.work()
        pause(target)


class _Signals:
    """Python handles signals only on its main thread, so that thread lets it between bands, while the others go on."""

    def __init__(self, interpreter: Pointer, control: Pointer) -> None:
        self._interpreter, self._control, self._work = interpreter, control, Variable(constant(I64, 0))

    def after(self, work: Value) -> None:
        self._work.value += work
        is_due = (self._work.value > _WORK_BETWEEN_SIGNALS) & self._interpreter.address.differs(0)
        with when(is_due), when((self._control + STOP).atomic_load().equals(0)):
            self._work.value = constant(I64, 0)
            python = Interpreter.load(self._interpreter)
            state = python.take_gil.call_for(I32)
            with when(python.check_signals.call_for(I32) < 0):
                python.fetch_exception.call(*(self._control + (EXCEPTION + WORD * part) for part in range(3)))
                (self._control + STOP).publish(1)
            python.release_gil.call(state)


def _fill_in(recorded: Pointer, inputs: Pointer, step: Pointer) -> Value:
    """Works out a step's words. Each is recorded as an offset, over an input's place. Returns the record's size."""
    count = recorded.load(I64)
    for offset in range(0, _USUAL_STEP_SIZE, CACHE_LINE):  # the weights push a plan out of every cache
        (recorded + (_USUAL_STEP_SIZE + offset)).prefetch()
    for index in loop(count):
        word = (recorded + WORD + WORD * index).load(I64)
        base = (inputs + WORD * (word & ((1 << PLACE_BITS) - 1))).load(I64)
        (step + WORD * index).store(base + (word >> PLACE_BITS))
    return WORD + WORD * count


def _lead(target: Target, pool: Pointer, posted: _Posted, after_band: Callable[[Value], None]) -> None:
    """The caller's part in a shared step, which has ended when this does."""

    def is_finished() -> Value:
        return (pool + UNFINISHED).atomic_load().equals(0)

    posted.post(pool)
    _take_part(pool, posted, constant(I64, 0), after_band)
    with when(posted.team > CLUSTER):  # there may be a range that no thread in its row or column has come to
        spins = Variable(constant(I64, 0))
        with forever() as break_if:
            break_if(is_finished() | spins.value.equals(_SPINS_BEFORE_SWEEP))
            pause(target)
            spins.value += 1
        with when(~is_finished()):
            for rank in loop(posted.team):
                _drain(pool, posted, rank, after_band)
    _wait_until(target, pool, _seat(pool, 0), is_finished)


@Kernel
def run_plan(
    target: Target,
    *,
    pool: Pointer,
    threads: Value,
    eager: Value,
    interpreter: Pointer,
    steps: Pointer,
    size: Value,
    work_for_a_thread: Value,
    rest: Pointer,
) -> None:
    """Runs the `size` bytes of `steps`. Without `eager`, workers that are asleep are left so.

    `rest` has what a recorded word can be added to: a zero, the workspace, the inputs, and the symbols' values.
    `interpreter` is null unless this thread is to handle signals.
    """
    position, step = Variable(constant(I64, 0)), scratch(StepHeader.size + WORD * MAX_ARGUMENTS)
    control = (rest + WORD).load_pointer() + -CONTROL_SIZE
    (control + EXCEPTION).store(constant(I64, 0))
    (control + STOP).publish(0)
    signals = _Signals(interpreter, control)
    with ieee_float_mode(target), forever() as break_if:
        break_if((position.value >= size) | (control + STOP).atomic_load().differs(0))
        position.value += _fill_in(steps + position.value, rest, step)
        header = StepHeader.load(step)
        together = maximum(header.together, 1)  # a step that has no items may say 0
        items = (maximum(header.end - header.begin, 0) + together - 1) // together
        work = header.work * together + 1
        grain, most_band = work_for_a_thread // work + 1, MOST_WORK_IN_A_BAND // work + 1
        least_band, done = (grain + 3) // 4, Variable(constant(I64, 0))
        # Sharing must spare the caller a grain. The barrier is then paid for, and more threads cost little.
        is_worth_sharing = items * (threads - 1) >= grain * threads
        team = select(is_worth_sharing, minimum(threads, items // least_band), 1)
        # While another caller has the pool, this one works alone.
        with when(team > 1), when((pool + BUSY).compare_and_swap(0, 1)):
            first_item = (pool + NEXT_ITEM).load(I64) + 1
            (pool + NEXT_ITEM).store(first_item + items)
            posted = _Posted(first_item, items, team, least_band, most_band, eager, step, control)
            _lead(target, pool, posted, lambda band: signals.after(band * work))
            (pool + BUSY).publish(0)
            done.value = items
        with forever() as enough_if:
            enough_if(done.value >= items)
            band = minimum(items - done.value, most_band)
            _run_band(step, control, done.value, band)
            done.value += band
            signals.after(band * work)
