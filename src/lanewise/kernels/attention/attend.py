"""Attention, by *segments* of 256 absolute positions. Each is summed from zero, and they are merged in order.

So one thread may take a query's whole context, or many may take a segment each, with the same bits. Queries whose
sequences share a page read it together.
"""

from typing import NamedTuple

from lanewise.compiler import (
    I64,
    Array,
    Kernel,
    Pointer,
    Struct,
    Target,
    Value,
    Variable,
    constant,
    forever,
    in_batches,
    loop,
    maximum,
    minimum,
    scratch,
    select,
    when,
)
from lanewise.kernels.attention.halves import HalfSoftmax
from lanewise.kernels.attention.heads import PAGE, CacheSlot, Heads, visible
from lanewise.kernels.attention.int8 import Int8Softmax
from lanewise.kernels.attention.partials import Partial, partial_size
from lanewise.kernels.attention.softmax import QUERIES_TOGETHER
from lanewise.kernels.tokens import Token

SEGMENT = 256
_PAGES = SEGMENT // PAGE


def _visible_pages(token: Token, window: Value) -> tuple[Value, Value]:
    first, last = visible(token, window)
    return first // PAGE, last // PAGE


class _Item(NamedTuple):
    key_head: Value
    split: Value
    row: Value  # of its token
    query: Value  # among all those of the pass
    token: Token
    oldest: Value  # page
    newest: Value

    @staticmethod
    def find(item: Value, heads: Heads, tokens: Pointer, count: Value, splits: Value, window: Value) -> _Item:
        run, row = item // (count * heads.group), item // heads.group % count
        key_head, token = run // splits, Token.load(tokens, row)
        query = row * heads.queries + key_head * heads.group + item % heads.group
        return _Item(key_head, run % splits, row, query, token, *_visible_pages(token, window))

    @property
    def segment(self) -> Value:
        """The first that it takes."""
        return self.oldest // _PAGES + self.split

    def part(self, heads: Heads, cache: CacheSlot, page: Value) -> Pointer:
        """That of the nearest page that it sees."""
        return cache.part(heads, self.token, minimum(maximum(page, self.oldest), self.newest), self.key_head)


class _Visit(Struct):
    """Some neighbouring queries, and a part that they all read."""

    part: Pointer
    origin: Value  # its first position
    first: Value
    count: Value


@Kernel
def attend(
    target: Target,
    heads: Heads,
    cap: float = 0.0,
    *,
    begin: Value,
    end: Value,
    tokens: Pointer,
    count: Value,
    queries: Pointer,
    sinks: Pointer,
    window: Value,
    splits: Value,
    partials: Pointer,
    out: Pointer,
    rest: Pointer,
) -> None:
    """Items go by KV head, split, token and member of the group. `rest` is a `CacheSlot`.

    With one split, an item is a query's whole context. With more, it is one segment, and `merge_segments` must follow.
    """
    cache, is_split = CacheSlot.load(rest), splits > 1
    softmax = Int8Softmax(target, heads, cap) if heads.is_int8 else HalfSoftmax(target, heads, cap)
    merged = Partial(heads, scratch(QUERIES_TOGETHER * partial_size(heads)))
    rows, places = Array(I64, QUERIES_TOGETHER), Array(I64, QUERIES_TOGETHER)
    visits, done = scratch((_PAGES * QUERIES_TOGETHER + 1) * _Visit.size), Variable(begin)

    def find(item: Value) -> _Item:
        return _Item.find(item, heads, tokens, count, splits, window)

    def gather_queries(leader: _Item) -> tuple[Value, Value]:
        """Takes the next items that start at the leader's part. Returns how many, and the last page that they see."""
        first, in_row, newest = done.value, count * heads.group, Variable(leader.newest)
        stop = minimum(minimum(end, first + QUERIES_TOGETHER), first - first % in_row + in_row)
        start = leader.part(heads, cache, leader.oldest)
        with forever() as enough_if:
            enough_if(done.value >= stop)
            item, member = find(done.value), done.value - first
            enough_if(item.part(heads, cache, item.oldest).address.differs(start.address))
            softmax.start(member, queries + item.query * 4 * heads.size, *visible(item.token, window))
            merged.after(member).open(target, sinks, item.query)
            rows[member], places[member] = item.row, item.query
            newest.value = maximum(newest.value, item.newest)
            done.value += 1
        return done.value - first, newest.value

    def list_visits(key_head: Value, taken: Value, first_page: Value, stop_page: Value) -> Value:
        """They are numbered from 1. Returns how many there are."""
        listed = Variable(constant(I64, 0))
        for page in loop(first_page, stop_page):
            before = Variable(constant(I64, 0))  # the address that the query before reads
            for member in loop(taken):
                token = Token.load(tokens, rows[member])
                sees = page <= _visible_pages(token, window)[1]
                part = cache.part(heads, token, select(sees, page, 0), key_head)
                with when(sees):
                    is_new = part.address.differs(before.value)
                    listed.value += is_new.to(I64)
                    first = select(is_new, member, _Visit.load(visits, listed.value).first)
                    _Visit(part, page * PAGE, first, member + 1 - first).store(visits, listed.value)
                before.value = select(sees, part.address, 0)
        return listed.value

    with forever() as break_if:
        break_if(done.value >= end)
        leader = find(done.value)
        taken, newest = gather_queries(leader)
        upcoming = find(done.value)
        last_segment = select(is_split, leader.segment, newest // _PAGES)
        with when(leader.segment <= newest // _PAGES):
            for segment in loop(leader.segment, last_segment + 1):
                stop_page = minimum((segment + 1) * _PAGES, newest + 1)
                listed = list_visits(leader.key_head, taken, maximum(segment * _PAGES, leader.oldest), stop_page)
                afterwards = leader.part(heads, cache, stop_page)
                afterwards = afterwards.unless(
                    segment.equals(last_segment), upcoming.part(heads, cache, upcoming.segment * _PAGES)
                )
                for member in loop(taken):
                    softmax.partials.after(member).clear()
                for number in loop(1, listed + 1):
                    visit, following = _Visit.load(visits, number), _Visit.load(visits, minimum(number + 1, listed))
                    ahead = following.part.unless(number.equals(listed), afterwards)
                    values = softmax.values_of(visit.part)
                    for batch in in_batches(visit.count, softmax.batch):
                        softmax.advance(visit.first + batch[0], len(batch), visit.part, values, visit.origin, ahead)
                for member in loop(taken):
                    with when(is_split):
                        kept = Partial(heads, partials).after(places[member] * splits + leader.split)
                        kept.copy(softmax.partials.after(member))
                    with when(~is_split):
                        merged.after(member).merge(softmax.partials.after(member))
        with when(~is_split):
            for member in loop(taken):
                merged.after(member).divide_into(out + places[member] * 4 * heads.value_size)


@Kernel
def merge_segments(
    target: Target,
    heads: Heads,
    *,
    begin: Value,
    end: Value,
    tokens: Pointer,
    sinks: Pointer,
    window: Value,
    splits: Value,
    partials: Pointer,
    out: Pointer,
) -> None:
    """An item is a query."""
    merged = Partial(heads, scratch(partial_size(heads)))
    for query in loop(begin, end):
        oldest, newest = _visible_pages(Token.load(tokens, query // heads.queries), window)
        merged.open(target, sinks, query)
        for split in loop(newest // _PAGES - oldest // _PAGES + 1):
            merged.merge(Partial(heads, partials).after(query * splits + split))
        merged.divide_into(out + query * 4 * heads.value_size)
