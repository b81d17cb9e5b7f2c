"""`Request`: what the scheduler needs to know of any kind of work."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence

from lanewise.engine.graph.network import Network
from lanewise.engine.graph.rows import Rows
from lanewise.engine.scheduling.guessing.draft import Draft
from lanewise.engine.state.sequence import SequenceState


class Request(ABC):
    """Tokens to feed. Its state can always be computed again from them.

    `first_output` is the first token whose result it has yet to get. So those before it may come from the cache.
    """

    def __init__(self, tokens: list[int], first_output: int, result: Rows) -> None:
        self.tokens, self.first_output, self.result = tokens, first_output, result
        self.is_done = False
        self.reader: weakref.ref[object] | None = None  # if that is dropped, it is cancelled
        self.draft: Draft | None = None
        self.guesses: Sequence[int] = ()  # to follow the tokens in the next pass
        self.shares_state = True  # through the prefix cache
        self.checkpoints: set[int] = set()  # lengths at which other requests may want to fork from it
        self.first_turn_end = 0  # which is likely to be one
        self.keeps_its_end = True  # and so is where it ends
        self.cached_tokens: int | None = None  # that it did not have to feed, when it first ran
        # For a network that reads whole texts.
        self.second_text = len(tokens)  # where that of a pair starts
        self.reads_first = False  # whether its one output is the first token's, in place of the last's
        # The scheduler's own.
        self.state: SequenceState | None = None  # while it runs
        self.follows: tuple[Request, int] | None = None  # one that is feeding this many of the same tokens
        self.last_pass = 0

    @property
    def is_paused(self) -> bool:
        """Whether it is far ahead of its reader."""
        return False

    @property
    def guesses_ahead(self) -> bool:
        return False

    @property
    def room_for_guesses(self) -> int:
        return 0

    def forced_tokens(self) -> Sequence[int]:
        """Those that are sure to come next."""
        return ()

    def before_drawing(self) -> None:  # noqa: B027
        """The coming pass feeds its last token and its guesses, of which it may drop some."""

    @abstractmethod
    def draws(self, start: int, stop: int) -> list[bytes]:
        """A `Draw` for the logits of each token in this range, which may run on into the guesses."""

    @abstractmethod
    def accept(self, network: Network, row: int, drawn: Sequence[tuple[int, float]]) -> int:
        """Takes what those gave, from this row of the pass's outputs on. Returns how many guesses were right."""

    @abstractmethod
    def fail(self, error: Exception) -> None: ...

    @abstractmethod
    def cancel(self) -> None:
        """From any thread."""

    @abstractmethod
    def recover(self) -> None:
        """Makes it whole, after an interrupt that may have come anywhere in `accept`."""
