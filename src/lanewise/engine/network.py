"""A model's layers, and the forward pass: recorded once for each shape of batch, then run with no Python in it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lanewise.compiler import Target
from lanewise.engine.layers import Embedding, Experts, Head, Norm, Pass, Residual, Rows, State
from lanewise.engine.layers.base import OUT
from lanewise.runtime import Plan, address

_PLANS_KEPT = 128
_LEAST_ROOM = 64


class History:
    """The tokens that a sequence has fed, and what each layer remembers of them."""

    def __init__(self, states: list[State | None]) -> None:
        self.tokens: list[int] = []
        self._states, self._room = states, 0
        self.addresses = np.zeros(len(states), np.int64)

    def reserve(self, length: int) -> None:
        if length > self._room:
            room = max(length, 2 * self._room, _LEAST_ROOM)
            self._room = 0  # so that an interrupt here leaves no stale address in use
            self.addresses[:] = [state.reserve(room) if state else 0 for state in self._states]
            self._room = room

    def rewind(self, tokens: Sequence[int]) -> None:
        """Keeps only the start that it shares with `tokens`, less their last, whose logits need it fed again."""
        shared = min(len(self.tokens), len(tokens) - 1)
        if self.tokens[:shared] != tokens[:shared]:
            shared = next(index for index, token in enumerate(self.tokens) if token != tokens[index])
        del self.tokens[shared:]


class Feed(NamedTuple):
    """A sequence's next tokens, of which the last `outputs` give results."""

    history: History
    tokens: Sequence[int]
    outputs: int


class Layers(NamedTuple):
    embedding: Embedding
    blocks: Sequence[Sequence[Residual]]
    norm: Norm
    head: Head


class Network:
    """It trusts its callers to give it tokens in the vocabulary."""

    def __init__(self, layers: Layers, target: Target, threads: int) -> None:
        self.layers, self.target, self.threads = layers, target, threads
        self.size, self.vocabulary = len(layers.norm.weight), layers.head.matrix.matrices[0].rows
        self._residuals = [residual for block in layers.blocks for residual in block]
        # The most tokens in a pass. A product takes 64 at a time, but an expert sees only some of a pass's tokens.
        self.batch = 512 if any(isinstance(each.mixer, Experts) for each in self._residuals) else 64
        self._plans: dict[tuple[int, int, int, int | None], Plan] = {}

    def new_history(self) -> History:
        return History([residual.mixer.new_state() for residual in self._residuals])

    def forward(
        self, feeds: Sequence[Feed], depth: int | None = None, out: NDArray[np.float32] | None = None
    ) -> NDArray[np.float32]:
        """The feeds' logits in order; with a `depth`, their hidden states after that many blocks."""
        silent: list[int] = []
        wanted: list[int] = []  # these go last, so that the last layers can leave the others out
        longest = 0
        for history, tokens, outputs in feeds:
            start, stop = len(history.tokens), len(history.tokens) + len(tokens)
            history.reserve(stop)
            states, longest = address(history.addresses), max(longest, stop)
            for position, token in enumerate(tokens, start):
                (wanted if position >= stop - outputs else silent).extend((token, position, states))
        table = np.array(silent + wanted, np.int64)
        shape = len(table) // 3, len(wanted) // 3, 1 << max(6, (longest - 1).bit_length()), depth
        plan = self._plans.pop(shape, None) or self._record(*shape)
        self._plans[shape] = plan  # the most recently used are last
        for stale in [*self._plans][:-_PLANS_KEPT]:
            self._plans.pop(stale, None)
        if out is None:
            out = np.empty((shape[1], self.vocabulary if depth is None else self.size), np.float32)
        plan.run(self.threads, address(table), address(out))
        for history, tokens, _ in feeds:  # only now, so that an interrupted pass leaves them as they were
            history.tokens += tokens
        return out

    def _record(self, tokens: int, outputs: int, context: int, depth: int | None) -> Plan:
        run, (embedding, blocks, norm, head) = Pass(self.target, self.threads, tokens, context), self.layers
        residuals = [residual for block in blocks[:depth] for residual in block]
        is_inner = depth is not None and depth < len(blocks)
        assert not is_inner or outputs == tokens
        x = Rows(OUT, tokens, self.size) if is_inner else run.rows(tokens, self.size)
        embedding.record(run, x)
        for residual in residuals:
            residual.mixer.prepare(run)
        last_to_remember = max((i for i, each in enumerate(residuals) if each.mixer.new_state()), default=0)
        for index, residual in enumerate(residuals):
            wanted = tokens if index < last_to_remember else outputs
            residual.record(run, x, wanted, index)
            x = x.last(wanted)
        if depth is None:
            head.record(run, norm.record(run, x), OUT)
        elif not is_inner:
            norm.record(run, x, OUT)
        return run.plan(inputs=2, from_ram=True)
