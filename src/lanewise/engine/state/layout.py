"""What a sequence's state is made of. Layers declare their parts as they are traced."""

from dataclasses import dataclass

from lanewise.compiler import CACHE_LINE
from lanewise.engine.loading.settings import MAX_COUNT
from lanewise.kernels.attention.heads import PAGE
from lanewise.runtime import divide_up

NO_WINDOW = MAX_COUNT


@dataclass
class Group:
    """The attention layers that have one window. They share pages."""

    window: int
    page_size: int = 0

    def first_visible(self, position: int) -> int:
        """The first page that the token at this position reads."""
        return max(position - self.window + 1, 0) // PAGE


class StateLayout:
    """Unless attention `is_causal`, a text is read whole in one pass, and nothing of it is of use to another."""

    def __init__(self, is_causal: bool = True, is_int8: bool = False) -> None:
        self.is_causal, self.is_int8 = is_causal, is_int8
        self.groups: list[Group] = []
        self.recurrent_size = 0

    def add_attention(self, window: int, size: int) -> tuple[int, int]:
        """Returns the layer's group, and its offset in that group's pages."""
        if not self.is_causal:  # each layer is done with its keys before the next has any, so they share a place
            self.groups = [Group(NO_WINDOW, max([size, *(group.page_size for group in self.groups)]))]
            return 0, 0
        if all(group.window != window for group in self.groups):
            self.groups.append(Group(window))
        index = [group.window for group in self.groups].index(window)
        offset = self.groups[index].page_size
        self.groups[index].page_size += size
        return index, offset

    def add_recurrent(self, size: int) -> int:
        """Returns the layer's offset in a recurrent state."""
        offset = self.recurrent_size
        self.recurrent_size += divide_up(size, CACHE_LINE) * CACHE_LINE
        return offset

    def least_size(self, tokens: int) -> int:
        """The bytes that a sequence of this length cannot do without."""
        return sum(divide_up(min(tokens, group.window), PAGE) * group.page_size for group in self.groups)

    def size_for(self, tokens: int, in_a_pass: int) -> int:
        """The most bytes that a sequence of this length holds at once."""
        total = 2 * self.recurrent_size  # a pass reads one state, and writes another
        for group in self.groups:
            pages = min(divide_up(tokens, PAGE), divide_up(group.window + in_a_pass, PAGE) + 2)
            total += pages * group.page_size
        return total
