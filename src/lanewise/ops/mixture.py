"""Records a mixture of experts."""

from collections.abc import Sequence

import numpy as np

from lanewise.kernels import experts
from lanewise.kernels.gated import gated_product
from lanewise.kernels.multiply import MAX_TOKENS
from lanewise.ops.panels import Panels
from lanewise.ops.precisions import Precision, choose_precision
from lanewise.ops.stack import Stack
from lanewise.runtime import Argument, Input, Recording, Step

_MOST_SLOTS = 8192  # at a time, which bounds the workspace


def record_mixture(
    recording: Recording, stacks: Sequence[Stack], tokens: int, k: int, x: Input, ids: Input, weights: Input, out: Input
) -> None:
    """`stacks` are the gates, the ups and the downs. `ids` and `weights` have `k` entries for each token."""
    gate, down, most = stacks[0].matrices[0], stacks[2].matrices[0], max(1, _MOST_SLOTS // max(1, k))
    for first in range(0, tokens if k and down.rows else 0, most):
        with recording.temporary():
            batch = _Batch(recording, stacks[0], min(most, tokens - first), k, ids.plus(8 * k * first))
            hidden = batch.multiply(stacks[:2], x.plus(4 * gate.cols * first), batch.order)
            results = batch.multiply(stacks[2:], hidden, recording.constant(np.arange(batch.slots, dtype=np.int64)))
            rows = down.rows
            mixing = results, batch.places, weights.plus(4 * k * first), k, rows, out.plus(4 * rows * first)
            recording.add(Step(experts.mix.address(down.target), 0, batch.tokens, 8 * k * rows, mixing))


class _Batch:
    """Some tokens' slots, sorted into tiles."""

    def __init__(self, recording: Recording, stack: Stack, tokens: int, k: int, ids: Input) -> None:
        self.recording, self.target, self.tokens, self.slots = recording, stack.matrices[0].target, tokens, tokens * k
        count, room = len(stack.matrices), recording.room
        self.tile_count = min(self.slots, count + self.slots // MAX_TOKENS)
        self.tiles = room(self.tile_count * experts.TILE_SIZE)
        self.order, self.places = room(8 * self.slots), room(8 * self.slots)
        routing = ids, self.slots, k, count, room(8 * count), self.tiles, self.tile_count, self.order, self.places
        recording.add(Step(experts.route.address(self.target), 0, 1, 0, routing))

    def multiply(self, stacks: Sequence[Stack], x: Input, order: Argument) -> Input:
        """By one stack, or by gates and ups. `order` has each sorted slot's row of `x`."""
        w, gated = stacks[0].matrices[0], len(stacks) == 2
        out = self.recording.room(4 * self.slots * w.rows)
        records = dict[Precision, Input]()
        operands = list[Argument]()
        for stack in stacks:
            if (precision := choose_precision(stack.matrices[0])) not in records:
                records[precision] = self._prepare(w, precision, x, order)
            operands += [self._describe(stack, precision), records[precision]]
        operands += [gated_product.address(self.target, "silu")] if gated else [0, 0, 0]
        kernel, items = experts.multiply_tiles.address(self.target, gated), self.tile_count * w.count
        work = sum(stack.matrices[0].panel_size for stack in stacks) * (self.slots // self.tile_count + 1)
        together = max(precision.panels_together for precision in records)
        self.recording.add(Step(kernel, 0, items, work, (self.tiles, w.rows, out, *operands), together))
        return out

    def _prepare(self, w: Panels, precision: Precision, x: Input, order: Argument) -> Input:
        records, blocks = self.recording.room(precision.size(w.cols, self.slots)), precision.blocks(w.cols)
        arguments = self.tiles, blocks, *precision.preparer(w), x, w.cols, order, records, precision.size(w.cols, 1)
        kernel, work = experts.prepare_tiles.address(self.target), precision.work * self.slots // self.tile_count
        self.recording.add(Step(kernel, 0, self.tile_count * blocks, work, arguments))
        return records

    def _describe(self, stack: Stack, precision: Precision) -> int:
        """An expert has more slots than there are tokens only if a token repeats it, which is not worth a kernel."""
        w = stack.matrices[0]
        kernels = [precision.multiplier(w, MAX_TOKENS)] * (MAX_TOKENS + 1)
        for count in range(1, self.tokens + 1):
            if not precision.unrolled(w, count):
                break
            kernels[count] = precision.multiplier(w, count)
        matrices = self.recording.constant(stack.table)
        return self.recording.table(experts.describe_stack(w.blocks, precision.size(w.cols, 1), matrices, kernels))
