"""The memory for all of a model's sequences, inside a budget.

A page lives while a running sequence holds it, or while the arena keeps it in case. The prefix cache only points at it.
"""

import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from lanewise.runtime import address, fresh_pages
from lanewise.runtime.arrays import discard

RECENT_REQUESTS = 128
_SLAB, _SMALLEST_IN_A_SLAB = 32 << 20, 256 << 10


class Page:
    """Keys and values, or a recurrent state. Python counts its references, and the last to go gives its memory back."""

    __slots__ = "__weakref__", "address", "blocks", "filled", "is_open", "memory"

    def __init__(self, memory: NDArray[np.uint8]) -> None:
        self.memory, self.address = memory, address(memory)
        self.blocks: list[object] = []  # of the prefix cache, which last as long as a page of theirs does
        self.filled = 0  # positions that the prefix cache offers, and that must not be overwritten
        self.is_open = True  # whether a sequence may be writing to it


class _Lease(weakref.ref[Page]):
    memory: NDArray[np.uint8]


class Arena:
    """It never takes more than `limit` bytes. Pages that are only kept in case give way once it has `plenty`.

    If that is less than the limit, the memory is not its own to fill. So they also go once they are no longer recent.
    """

    def __init__(self, limit: int, plenty: int) -> None:
        self.limit, self.plenty, self.nbytes = limit, plenty, 0
        self._requests_ended = 0
        self._leases: set[_Lease] = set()
        self._ended: list[_Lease] = []
        self._free: defaultdict[int, list[NDArray[np.uint8]]] = defaultdict(list)  # by size
        self._kept: OrderedDict[Page, int] = OrderedDict()  # with when they were last used, the oldest first

    def keep(self, pages: Iterable[Page]) -> None:
        """Until the room is needed. The last of them is the last to go."""
        for page in pages:
            self._kept[page] = self._requests_ended
            self._kept.move_to_end(page)

    def count_request(self) -> None:
        """One has ended."""
        self._requests_ended += 1
        oldest = self._requests_ended - RECENT_REQUESTS if self.plenty < self.limit else 0
        while self._kept and next(iter(self._kept.values())) < oldest:
            self._kept.popitem(last=False)

    def check_room(self, size: int, in_use: Iterable[Page]) -> None:
        """Raises `MemoryError` if evicting every other page would not leave this much."""
        if self.nbytes + size > self.limit:
            self._check_limit(sum(len(page.memory) for page in set(in_use)) + size)

    def _check_limit(self, total: int) -> None:
        if total > self.limit:
            raise MemoryError(f"the cache has reached its limit of {self.limit:,} bytes")

    def allocate(self, size: int) -> Page:
        """Raises `MemoryError` if running sequences hold too much."""
        self._make_room(size)
        if not self._free[size]:
            self._grow(size)
        page = Page(memory := self._free[size].pop())
        lease = _Lease(page, self._ended.append)  # a callback with no Python in it cannot swallow a Ctrl-C
        lease.memory = memory
        self._leases.add(lease)
        return page

    def _grow(self, size: int) -> None:
        """While there is plenty of room, by a slab: the OS then gives huge pages, which are far quicker to fault in."""
        self._check_limit(self.nbytes + size)
        count = _SLAB // size if _SMALLEST_IN_A_SLAB <= size < _SLAB and self.nbytes + _SLAB <= self.plenty else 1
        self._free[size] += reversed(np.split(fresh_pages(count * size), count))
        self.nbytes += count * size

    def _drop(self, free: list[NDArray[np.uint8]]) -> None:
        discard(memory := free.pop())  # others may hold the rest of its slab
        self.nbytes -= len(memory)

    def give_back(self) -> None:
        """All that no sequence holds goes back to the OS."""
        self._kept.clear()
        self._collect()
        for free in self._free.values():
            while free:
                self._drop(free)

    def _collect(self) -> None:
        while self._ended:
            lease = self._ended.pop()
            self._leases.remove(lease)
            self._free[len(lease.memory)].append(lease.memory)

    def _make_room(self, size: int) -> None:
        while True:
            self._collect()
            if self._free[size] or self.nbytes + size <= self.plenty:
                return
            if other_size := next((each for each in self._free.values() if each), None):
                self._drop(other_size)
            elif self._kept:
                self._kept.popitem(last=False)
            else:
                return
