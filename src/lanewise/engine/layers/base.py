"""What layers have in common."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import NamedTuple, Protocol

from lanewise.compiler import Kernel, Target
from lanewise.kernels.tokens import TOKEN_SIZE
from lanewise.runtime import Argument, Input, Recording, Step

TOKENS, OUT = Input(0), Input(1)  # the inputs of a pass's plan


class Rows(NamedTuple):
    """float32 `[count, size]`, for the last `count` tokens of a pass."""

    start: Input
    count: int  # type: ignore[assignment]
    size: int

    def last(self, count: int) -> "Rows":
        return Rows(self.start.plus((self.count - count) * 4 * self.size), count, self.size)


class Pass(Recording):
    """The recording of a forward pass over this many tokens, none of which has more than about `context` before it."""

    def __init__(self, target: Target, threads: int, tokens: int, context: int) -> None:
        super().__init__()
        self.target, self.threads, self.tokens, self.context = target, threads, tokens, context
        self.shared: dict[Hashable, Input] = {}  # what is worked out once for several layers

    def rows(self, count: int, size: int) -> Rows:
        return Rows(self.room(4 * count * size), count, size)

    def last_tokens(self, count: int) -> Input:
        return TOKENS.plus((self.tokens - count) * TOKEN_SIZE)

    def for_each(self, rows: Rows, kernel: Kernel, *arguments: Argument, cost: int = 1) -> None:
        """A kernel whose items are rows, compiled for their size."""
        self.add(Step(kernel.address(self.target, rows.size), 0, rows.count, 16 * cost * rows.size, arguments))


class State(Protocol):
    """What a layer remembers of one sequence."""

    def reserve(self, length: int) -> int:
        """Makes room for this many tokens. Returns the address that the layer's kernels are to be given."""


class Mixer(ABC):
    """The part of a layer between its norm and its residual addition."""

    def new_state(self) -> State | None:
        """None if it treats each token alone."""
        return None

    def prepare(self, run: Pass) -> None:  # noqa: B027
        """Records what it shares with other layers."""

    @abstractmethod
    def record(self, run: Pass, x: Rows, wanted: int, layer: int) -> Rows:
        """The results for the last `wanted` rows. `layer` is the index of its state."""
