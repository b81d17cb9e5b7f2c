"""What `runtime.dispatch` does with a step: the bands that it cuts, and which thread takes each of them."""

import heapq
from collections import deque
from collections.abc import Iterator, Sequence

from lanewise.runtime import Step, divide_up, value_at
from lanewise.runtime.dispatch import CLUSTER, MOST_WORK_IN_A_BAND

_TRANSFERS_IN_A_BARRIER = 4  # of lines between cores: the board and the count of unfinished items, each both ways


def cut_into_bands(step: Step, shape: Sequence[int], threads: int, work_for_a_thread: int) -> list[list[range]]:
    """The items of each band of each rank. A step that is not shared has one rank."""
    end, together = value_at(step.end, shape), max(value_at(step.together, shape), 1)
    items, work = divide_up(end - step.begin, together), value_at(step.work, shape) * together + 1
    grain, most = work_for_a_thread // work + 1, MOST_WORK_IN_A_BAND // work + 1
    team = min(threads, items // divide_up(grain, 4)) if items * (threads - 1) >= grain * threads else 1
    least = divide_up(grain, 4) if team > 1 else most

    def bands(first: int, stop: int) -> Iterator[range]:
        while left := stop - first:
            count = min(left, most, max(left // 4, least))
            yield range(step.begin + first * together, min(step.begin + (first + count) * together, end))
            first += count

    return [list(bands(items * rank // team, items * (rank + 1) // team)) for rank in range(team)]


def _row_and_column(rank: int, team: int) -> list[int]:
    width, height = min(team, CLUSTER), divide_up(team, CLUSTER)
    row, column = divmod(rank, CLUSTER)
    in_row = [row * CLUSTER + (column + turn) % width for turn in range(width)]
    in_column = [(row + turn) % height * CLUSTER + column for turn in range(1, height)]
    return [other for other in in_row + in_column if other < team]


def duration(times: Sequence[Sequence[float]], barrier: float) -> float:
    """Of a step whose ranks' bands take these times. To take another rank's band, a thread must fetch its cursor."""
    team = len(times)
    if team == 1:
        return sum(times[0])
    waiting, helped = [deque(own) for own in times], [_row_and_column(rank, team) for rank in range(team)]
    threads, now = [(0.0, rank) for rank in range(team)], 0.0
    while threads:
        now, rank = heapq.heappop(threads)
        owner = next((other for other in helped[rank] if waiting[other]), None)
        if owner is not None:
            fetch = 0 if owner == rank else barrier / _TRANSFERS_IN_A_BARRIER
            heapq.heappush(threads, (now + fetch + waiting[owner].popleft(), rank))
    return now + barrier
