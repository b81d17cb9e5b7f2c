"""Records attention, and chooses for each batch how threads share it."""

from collections.abc import Sequence
from typing import NamedTuple

from lanewise.compiler import Target
from lanewise.kernels.attention.attend import SEGMENT, attend, merge_segments
from lanewise.kernels.attention.heads import PAGE, Heads
from lanewise.kernels.attention.partials import partial_size
from lanewise.kernels.attention.softmax import QUERIES_TOGETHER
from lanewise.runtime import Argument, Count, Input, Recording, Step, derive, divide_up, value_at

_SHARES_FOR_A_THREAD = 4  # with fewer, contexts are split
_ROOM, _ROOM_FOR_A_THREAD = 64 << 20, 4 << 20  # the segments' partial results may take whichever is more


class Scores(NamedTuple):
    """Which of them count, and how. They are powers of two, not of e."""

    window: int
    is_causal: bool
    cap: float  # or 0 for none
    sinks: int  # the address of one more for each head, or 0

    @property
    def span(self) -> int:
        """The most positions that a query sees."""
        return self.window if self.is_causal else 2 * self.window - 1


def record_attention(
    recording: Recording,
    target: Target,
    heads: Heads,
    cache_slot: Sequence[Argument],
    scores: Scores,
    tokens: Input,
    count: Count,
    context: Count,
    queries: Input,
    out: Input,
) -> None:
    """For the `count` tokens of a table, none of which lies past `context`."""
    threads = recording.threads
    segments = derive(min, derive(divide_up, context, SEGMENT), divide_up(scores.span - 1, SEGMENT) + 1)
    most_queries = (_SHARES_FOR_A_THREAD * threads if threads > 1 else 0) * QUERIES_TOGETHER
    room = max(_ROOM, _ROOM_FOR_A_THREAD * threads)
    capacity = min(most_queries * value_at(segments, recording.largest), room // partial_size(heads))
    splits = derive(_splits, heads, threads, capacity, count, segments)
    shared = {"tokens": tokens, "sinks": scores.sinks, "window": scores.window, "splits": splits, "out": out}
    with recording.temporary():
        partials = recording.room(capacity * partial_size(heads))
        call = attend.bind(
            target, heads, scores.cap, count=count, queries=queries, partials=partials, rest=cache_slot, **shared
        )
        positions = derive(min, context, scores.span + PAGE) // splits
        together = derive(_together, heads, threads, count, splits)
        recording.add(Step(call, count * splits * heads.queries, positions * (8 * heads.size), together))
        call = merge_segments.bind(target, heads, partials=partials, **shared)
        merged = count * derive(min, splits + -1, 1) * heads.queries
        recording.add(Step(call, merged, splits * (4 * partial_size(heads))))


def _splits(heads: Heads, threads: int, capacity: int, count: int, segments: int) -> int:
    shares = heads.keys * divide_up(count * heads.group, QUERIES_TOGETHER)
    fits = count * heads.queries * segments <= capacity
    return segments if shares < _SHARES_FOR_A_THREAD * threads and fits else 1


def _together(heads: Heads, threads: int, count: int, splits: int) -> int:
    """Queries that may read the same keys go together, as far as every thread still has two shares.

    Those of one token are sure to, so for them one share is enough.
    """
    items = count * heads.queries * splits
    share = max(divide_up(items, 2 * threads), min(heads.group, items // threads))
    return min(count * heads.group, QUERIES_TOGETHER, share)
