"""The prefix cache: a tree that finds the pages of tokens that have been fed before.

It only finds pages, and holds none. A page holds its blocks, and a block its parent, so the tree prunes itself.
"""

import weakref
from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from itertools import compress, count
from operator import ne
from typing import NamedTuple

from lanewise.engine.state.arena import Page
from lanewise.engine.state.layout import StateLayout
from lanewise.kernels.attention.heads import PAGE

Key = tuple[int, ...]


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    return next(compress(count(), map(ne, first, second, strict=False)), min(len(first), len(second)))


class Snapshot(NamedTuple):
    """A recurrent state, and how many of the guesses in its log were right."""

    page: Page
    replay: int


class Block:
    """A page's worth of tokens after those of its parent; or fewer, and then it has no children."""

    def __init__(self, parent: Block | None = None) -> None:
        self.parent = parent
        self._pages: dict[int, weakref.ref[Page]] = {}  # by group
        self._snapshot: tuple[weakref.ref[Page], int] | None = None  # after its last token
        self._children: dict[Key, weakref.ref[Block]] = {}
        self._sorted: list[Key] = []
        self._tidy_at = 0

    def page(self, group: int) -> Page | None:
        return self._pages[group]() if group in self._pages else None

    def offer_page(self, group: int, page: Page, filled: int) -> Page:
        """Returns the one that it then has, which is its own if another sequence was here first."""
        if own := self.page(group):
            return own
        self._pages[group] = weakref.ref(page)
        page.blocks.append(self)
        page.filled = max(page.filled, filled)
        return page

    @property
    def snapshot(self) -> Snapshot | None:
        page = self._snapshot and self._snapshot[0]()
        return Snapshot(page, self._snapshot[1]) if page and self._snapshot else None

    def offer_snapshot(self, snapshot: Snapshot) -> Snapshot:
        """As `offer_page`."""
        if own := self.snapshot:
            return own
        self._snapshot = weakref.ref(snapshot.page), snapshot.replay
        snapshot.page.blocks.append(self)
        return snapshot

    def child(self, tokens: Key) -> Block | None:
        return self._children[tokens]() if tokens in self._children else None

    def add_child(self, tokens: Key) -> Block:
        if found := self.child(tokens):
            return found
        if len(self._children) >= self._tidy_at:
            self._children = {key: child for key, child in self._children.items() if child()}
            self._sorted, self._tidy_at = sorted(self._children), 2 * len(self._children) + 8
        if tokens not in self._children:
            insort(self._sorted, tokens)
        self._children[tokens] = weakref.ref(child := Block(self))
        return child

    def nearest_children(self, tokens: Key) -> list[tuple[int, Block]]:
        """With how many of the tokens each starts with, the most first. Sorting puts the best beside them."""
        place, found = bisect_left(self._sorted, tokens), []
        for side in range(place, len(self._sorted)), range(place - 1, -1, -1):
            key = next((self._sorted[i] for i in side if self.child(self._sorted[i])), ())
            if (shared := common_length(key, tokens)) and (child := self.child(key)):
                found.append((shared, child))
        return sorted(found, key=lambda each: -each[0])


class Prefix(NamedTuple):
    """The first `length` tokens of a request. The last block may be one that they fill only in part."""

    blocks: list[Block]
    length: int


class PrefixCache:
    def __init__(self, layout: StateLayout) -> None:
        self.root, self._layout = Block(), layout

    def seen(self, tokens: Sequence[int]) -> int:
        """How far some earlier sequence began in the same way, whether or not its state is still there."""
        chain, rest = self._descend(tokens)
        nearest = (chain[-1] if chain else self.root).nearest_children(rest)
        return len(chain) * PAGE + (nearest[0][0] if nearest else 0)

    def longest(self, tokens: Sequence[int]) -> Prefix:
        """The longest start of these tokens from which a sequence can go on."""
        return next(filter(self._is_whole, self._candidates(tokens)), Prefix([], 0))

    def _descend(self, tokens: Sequence[int]) -> tuple[list[Block], Key]:
        """The full blocks that they start with, and a page's worth of what follows."""
        chain, block = list[Block](), self.root
        while True:
            key = tuple(tokens[len(chain) * PAGE : (len(chain) + 1) * PAGE])
            if len(key) < PAGE or not (child := block.child(key)):
                return chain, key
            chain.append(block := child)

    def _candidates(self, tokens: Sequence[int]) -> Iterator[Prefix]:
        """The longest first."""
        chain, rest = self._descend(tokens)
        while True:
            parent, start = chain[-1] if chain else self.root, len(chain) * PAGE
            if self._layout.recurrent_size:  # a snapshot serves only the very tokens that it was taken after
                lengths = range(min(len(rest), PAGE - 1), 0, -1)
                partial = [(length, child) for length in lengths if (child := parent.child(rest[:length]))]
            else:
                partial = parent.nearest_children(rest[: PAGE - 1])
            yield from (Prefix([*chain, child], start + length) for length, child in partial)
            if not chain:
                return
            yield Prefix(chain, start)
            chain, rest = chain[:-1], tuple(tokens[start - PAGE : start])

    def _is_whole(self, prefix: Prefix) -> bool:
        if self._layout.recurrent_size and not prefix.blocks[-1].snapshot:
            return False
        return all(
            block.page(index)
            for index, group in enumerate(self._layout.groups)
            for block in reversed(prefix.blocks[group.first_visible(prefix.length) :])
        )
