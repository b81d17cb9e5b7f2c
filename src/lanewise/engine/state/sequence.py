"""One sequence's state. It changes only between passes: `reserve` before one, and `commit` after it has ended."""

from array import array
from collections.abc import Iterable, Sequence

from lanewise.engine.state.arena import Arena, Page
from lanewise.engine.state.layout import NO_WINDOW, StateLayout
from lanewise.engine.state.prefixes import Block, Prefix, Snapshot
from lanewise.kernels.attention.heads import PAGE
from lanewise.runtime import divide_up

WINDOWS_KEPT = 4096  # positions; shared prompts lie at the start, so pages that a window has left are kept up to here


class SequenceState:
    """It forks from a cached prefix: full pages are shared, and one that it must write to is copied."""

    def __init__(self, layout: StateLayout, arena: Arena, root: Block, prefix: Prefix) -> None:
        self._layout, self._arena = layout, arena
        self.length = prefix.length  # of what has been fed
        self.page_table = array("q")
        self.snapshot = prefix.blocks[-1].snapshot if prefix.blocks else None
        self.next_snapshot: Page | None = None  # which the coming pass writes
        self._pages: list[dict[int, Page]] = [{} for _ in layout.groups]  # for each group, by number
        self._reserved = self._published = prefix.length // PAGE  # pages
        self._block = prefix.blocks[self._published - 1] if self._published else root
        for index, group in enumerate(layout.groups):
            for number in range(group.first_visible(prefix.length), len(prefix.blocks)):
                self._set_page(index, number, prefix.blocks[number].page(index))
        if prefix.blocks:
            self._arena.keep(self.pages)  # where one has forked, others will
        if len(prefix.blocks) > self._published:
            for index in range(len(layout.groups)):
                self._open_last_page(index)

    @property
    def pages(self) -> list[Page]:
        """All that it holds. A page is no use without those before it, so they come later."""
        states = self.snapshot and self.snapshot.page, self.next_snapshot
        return [*filter(None, states), *(page for pages in self._pages for page in reversed(pages.values()))]

    @property
    def room(self) -> int:
        """How many more positions its pages have."""
        return self._reserved * PAGE - self.length

    def _set_page(self, group: int, number: int, page: Page | None) -> None:
        assert page
        place = number * len(self._pages) + group
        self.page_table.extend([0] * (place + 1 - len(self.page_table)))
        self.page_table[place], self._pages[group][number] = page.address, page

    def _open_last_page(self, group: int) -> None:
        """It takes the page over, if no other sequence is writing to it and none has left more in it."""
        page = self._pages[group].get(self._published)
        if page and (page.is_open or page.filled > self.length % PAGE):
            copy = self._arena.allocate(len(page.memory))
            copy.memory[:] = page.memory
            self._set_page(group, self._published, page := copy)
        if page:
            page.is_open = True

    def reserve_prompt(self, length: int, others: Iterable[SequenceState]) -> None:
        """Takes at once the pages that no window will give back. If it cannot, it evicts nothing.

        Raises `MemoryError`.
        """
        groups, pages = self._layout.groups, divide_up(length, PAGE)
        unbounded = [index for index, group in enumerate(groups) if group.window == NO_WINDOW]
        needed = sum((pages - len(self._pages[index])) * groups[index].page_size for index in unbounded)
        self._arena.check_room(needed, (page for state in (self, *others) for page in state.pages))
        for index in unbounded:
            self._allocate(index, pages)

    def reserve(self, count: int) -> None:
        """For a pass that feeds this many tokens. Raises `MemoryError`."""
        if self._layout.recurrent_size and not self.next_snapshot:  # first, since a page may be only for guesses
            self.next_snapshot = self._arena.allocate(self._layout.recurrent_size)
        if self.length + count > self._reserved * PAGE:
            pages = divide_up(self.length + count, PAGE)
            for index in range(len(self._pages)):
                self._allocate(index, pages)
            self._reserved = pages

    def _allocate(self, group: int, stop: int) -> None:
        for number in range(self._reserved, stop):
            if number not in self._pages[group]:
                self._set_page(group, number, self._arena.allocate(self._layout.groups[group].page_size))

    def commit(self, tokens: Sequence[int], settled: int, right: int) -> None:
        """The pass fed `settled` tokens, and then guesses, of which `right` stand. The others are rolled back."""
        self.length += settled + right
        if self.next_snapshot:
            self.snapshot, self.next_snapshot = Snapshot(self.next_snapshot, right), None
        if self.length // PAGE > self._published and self._layout.is_causal:
            self._publish_full_pages(tokens)
            self._leave_windows()

    def _publish_full_pages(self, tokens: Sequence[int]) -> None:
        for number in range(self._published, self.length // PAGE):
            self._block = self._block.add_child(tuple(tokens[number * PAGE : (number + 1) * PAGE]))
            for index, pages in enumerate(self._pages):
                self._set_page(index, number, self._block.offer_page(index, pages[number], PAGE))
        self._published = self.length // PAGE

    def _leave_windows(self) -> None:
        for group, pages in zip(self._layout.groups, self._pages, strict=True):
            if first := group.first_visible(self.length):
                for number in [number for number in pages if number < first]:
                    page = pages.pop(number)
                    self._arena.keep([page] if number * PAGE < WINDOWS_KEPT else [])

    def checkpoint(self, tokens: Sequence[int]) -> None:
        """Lets other sequences fork from here, for as long as there is room."""
        block, kept = self._block, list[Page]()
        if filled := self.length % PAGE:
            block = block.add_child(tuple(tokens[self.length - filled : self.length]))
            kept += (block.offer_page(i, pages[self._published], filled) for i, pages in enumerate(self._pages))
        if self.snapshot:
            kept.append(block.offer_snapshot(self.snapshot).page)
        numbers = range(self._published - 1, -1, -1)
        self._arena.keep([*kept, *(pages[number] for number in numbers for pages in self._pages if number in pages)])

    def release(self) -> None:
        for pages in self._pages:
            for page in pages.values():
                page.is_open = False
        self._pages, self.snapshot, self.next_snapshot = [], None, None
