"""The tables that tell one forward pass what to feed. They are laid out for each token: this is a hot path."""

from array import array
from collections.abc import Sequence

from lanewise.engine.state.sequence import SequenceState
from lanewise.kernels.attention.heads import PAGE
from lanewise.kernels.sampling import Draw
from lanewise.kernels.tokens import Span, Token
from lanewise.runtime import divide_up

_token = Token.layout("id", "position", "row", "page_table", "last", "type").pack
_span = Span.layout("first", "count", "settled", "replay", "source", "destination").pack
draw = Draw.layout("settings", "history", "length", "token", "mask").pack


class Batch:
    def __init__(self) -> None:
        self.tokens: list[bytes] = []
        self.outputs: list[bytes] = []
        self.spans: list[bytes] = []
        self.draws: list[bytes] = []
        self.sequences = self.longest = 0

    def add(self, state: SequenceState, ids: Sequence[int], settled: int, draws: Sequence[bytes]) -> None:
        """A sequence's next tokens, with guesses after the `settled` ones. Each of the last has one of the `draws`."""
        tokens, first, table = self.tokens, len(self.tokens), state.page_table.buffer_info()[0]
        to_position = state.length - first
        for row, id in enumerate(ids, first):
            tokens.append(_token(id, row + to_position, row, table, row + to_position, 0))
        if draws:
            self.outputs += tokens[-len(draws) :]
            self.draws += draws
        if state.next_snapshot:
            source, replay = (state.snapshot.page.address, state.snapshot.replay) if state.snapshot else (0, 0)
            self.spans.append(_span(first, len(ids), settled, replay, source, state.next_snapshot.address))
        self.sequences += 1
        self.longest = max(self.longest, state.length + len(ids))

    def add_guess(self, state: SequenceState, id: int, position: int, last: int, draw: bytes) -> None:
        """For a pass of the `Prediction`. It sees the keys up to the `last` position."""
        token = _token(id, position, len(self.tokens), state.page_table.buffer_info()[0], last, 0)
        self.tokens.append(token)
        self.outputs.append(token)
        self.draws.append(draw)
        self.sequences += 1
        self.longest = max(self.longest, position + 1)

    def add_whole(self, state: SequenceState, ids: Sequence[int], second: int, outputs: slice) -> None:
        """A text whose tokens all see each other. Those from `second` on have the second type."""
        first, table, last = len(self.tokens), state.page_table.buffer_info()[0], len(ids) - 1
        own = [_token(id, at, first + at, table, last, at >= second) for at, id in enumerate(ids)]
        self.tokens += own
        self.outputs += own[outputs]
        self.sequences += 1
        self.longest = max(self.longest, len(ids))

    def lay_out(self) -> tuple[tuple[int, int, int, int], tuple[int, int, int, int]]:
        """The addresses of its four tables, which last as long as it does, and its `Shape`."""
        self._tables = array("q", b"".join([*self.tokens, *self.outputs, *self.spans, *self.draws]))
        tokens = self._tables.buffer_info()[0]
        outputs = tokens + len(self.tokens) * Token.size
        spans = outputs + len(self.outputs) * Token.size
        draws = spans + len(self.spans) * Span.size
        shape = len(self.tokens), len(self.outputs), self.sequences, divide_up(self.longest, PAGE) * PAGE
        return (tokens, outputs, spans, draws), shape
