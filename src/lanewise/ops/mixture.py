"""Records a mixture of experts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lanewise.compiler import CACHE_LINE, WORD, Target
from lanewise.kernels import experts
from lanewise.kernels.epilogue import Epilogue
from lanewise.kernels.multiply import MAX_TOKENS
from lanewise.kernels.panels.layout import Layout
from lanewise.ops.panels import Panels
from lanewise.ops.precisions import Precision, choose_precision
from lanewise.ops.projection import Residual, record_preparation
from lanewise.ops.stack import Stack
from lanewise.runtime import Argument, Count, Input, Recording, Step, address, as_words, derive, divide_up, value_at

_Prepare = Callable[[Panels, Precision], Input]


class _Biases(NamedTuple):
    biases: Argument
    expert_stride: int
    slot_stride: int


_NO_BIASES = _Biases(0, 0, 0)


def record_mixture(
    recording: Recording,
    stacks: Sequence[Stack],
    tokens: Count,
    k: int,
    x: Input,
    ids: Input | int,
    weights: Input | int,
    out: Input,
    residual: Residual | None = None,
    activation: str = "silu",
) -> None:
    """`stacks` are the gates, the ups and the downs, or only the last one or two of those.

    `ids` and `weights` have `k` entries for each token.
    """
    down = stacks[-1].matrices[0]
    with recording.temporary():
        slots = _Slots(recording, stacks[0], tokens, k, ids)
        prepare = partial(slots.prepare_tokens, x)
        if len(stacks) > 1:
            prepare = partial(slots.prepare_slots, slots.multiply(stacks[:-1], prepare, activation))
        call = experts.mix.bind(
            down.target,
            residual is not None,
            results=slots.multiply(stacks[-1:], prepare),
            places=slots.places,
            weights=weights,
            slots_in_token=k,
            rows=down.rows,
            residual=residual.start if residual else 0,
            residual_scale=residual.scale if residual else 0,
            out=out,
        )
        items = tokens * divide_up(down.rows, experts.MIXED_TOGETHER)
        recording.add(Step(call, items, 8 * k * experts.MIXED_TOGETHER))


class _Slots:
    """Some tokens' slots, sorted into tiles."""

    def __init__(self, recording: Recording, stack: Stack, tokens: Count, k: int, ids: Input | int) -> None:
        self._recording, self._target, self._token_count = recording, stack.matrices[0].target, tokens
        self.count = tokens * k
        self._most_tiles = derive(min, self.count, self.count // MAX_TOKENS + len(stack.matrices))
        self._in_tile = self.count // derive(max, self._most_tiles, 1)  # about
        self._tiles = recording.room(self._most_tiles * experts.Tile.size + WORD)
        self.tokens, self.places = recording.room(self.count * WORD), recording.room(self.count * WORD)
        call = experts.route.bind(
            self._target,
            ids=ids,
            slots=self.count,
            slots_in_token=k,
            experts=len(stack.matrices),
            cursors=recording.room(WORD * len(stack.matrices)),
            tiles=self._tiles,
            tokens=self.tokens,
            places=self.places,
        )
        recording.add(Step(call, derive(min, tokens, 1), self.count * 64 + 32 * len(stack.matrices)))

    def multiply(self, stacks: Sequence[Stack], prepare: _Prepare, activation: str | None = None) -> Input:
        """By one stack, or by gates and ups. `prepare` gives the sorted slots' records."""
        recording, w = self._recording, stacks[0].matrices[0]
        out = recording.room(self.count * 4 * w.rows)
        with recording.temporary():
            precisions = [choose_precision(stack.matrices[0]) for stack in stacks]
            records = {each: prepare(w, each) for each in dict.fromkeys(precisions)}
            is_biased = any(stack.adds for stack in stacks)
            described = [
                self._describe(stack, each, records[each], self._biases(stack, prepare) if is_biased else _NO_BIASES)
                for stack, each in zip(stacks, precisions, strict=True)
            ]
            group = max(each.panels_together for each in precisions)
            call = experts.multiply_tiles.bind(
                self._target,
                Epilogue(is_biased, activation, gated=len(stacks) == 2),
                tiles=self._tiles,
                most_tiles=self._most_tiles,
                group=group,
                nodes=recording.nodes,
                rows=w.rows,
                out=out,
                rest=[word for words in described for word in words],
            )
            size = group * sum(stack.matrices[0].panel_size for stack in stacks)
            recording.add(Step(call, self._most_tiles * divide_up(w.count, group), (self._in_tile + 1) * size))
        return out

    def _biases(self, stack: Stack, prepare: _Prepare) -> _Biases:
        size = 4 * stack.matrices[0].rows
        if stack.adapter:
            a, b = stack.adapter
            low_rank = partial(self.prepare_slots, self.multiply([a], prepare))
            return _Biases(self.multiply([replace(b, biases=stack.biases)], low_rank), 0, size)
        if stack.biases is None:
            return _Biases(self._recording.constant(np.zeros(size + CACHE_LINE, np.uint8)), 0, 0)
        return _Biases(address(stack.biases), size, 0)

    def prepare_tokens(self, x: Input, w: Panels, precision: Precision) -> Input:
        """From a row for each token, which is rounded once for all its slots."""
        count = self._token_count
        records = record_preparation(self._recording, w, precision, x, count, tiles=count)
        copier = experts.copy_records.address(self._target, precision.block, precision.record_size)
        return self._prepare(w, precision, copier, 4 * precision.record_size, records, self.tokens)

    def prepare_slots(self, x: Input, w: Panels, precision: Precision) -> Input:
        """From a row for each sorted slot."""
        in_order = np.arange(value_at(self.count, self._recording.largest), dtype=np.int64)
        return self._prepare(w, precision, precision.preparer(w), precision.work, x, self._recording.constant(in_order))

    def _prepare(self, w: Panels, precision: Precision, preparer: int, work: int, x: Input, order: Argument) -> Input:
        blocks, slot_size = precision.blocks(w.cols), precision.token_size(w.cols)
        records = self._recording.room(self.count * slot_size)
        call = experts.prepare_tiles.bind(
            self._target,
            tiles=self._tiles,
            most_tiles=self._most_tiles,
            blocks=blocks,
            preparer=preparer,
            x=x,
            cols=w.cols,
            order=order,
            records=records,
            slot_size=slot_size,
        )
        self._recording.add(Step(call, self._most_tiles * blocks, self._in_tile * work))
        return records

    def _describe(self, stack: Stack, precision: Precision, records: Input, biases: _Biases) -> list[Argument]:
        w = stack.matrices[0]
        return experts.Experts.words(
            table=self._recording.constant(stack.table),
            blocks=w.blocks,
            kernels=derive(_multipliers, precision, w.target, w.layout, derive(min, self._token_count, MAX_TOKENS)),
            records=records,
            slot_size=precision.token_size(w.cols),
            **biases._asdict(),
        )


def _multipliers(precision: Precision, target: Target, layout: Layout, tokens: int) -> int:
    """An expert has more slots than there are tokens only if a token repeats it, which is not worth a kernel."""
    return address(_multiplier_table(precision, target, layout, min(tokens, precision.most_unrolled(target, layout))))


@cache
def _multiplier_table(precision: Precision, target: Target, layout: Layout, unrolled: int) -> NDArray[np.int64]:
    counts = (count if count <= unrolled else MAX_TOKENS for count in range(MAX_TOKENS + 1))
    return as_words(precision.multiplier(target, layout, count) for count in counts)
