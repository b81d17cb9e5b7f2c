"""The plan for one shape of `moe`."""

from collections.abc import Iterator

import numpy as np

from lanewise.compiler import CACHE_LINE
from lanewise.kernels import experts
from lanewise.kernels.multiply import MAX_TOKENS
from lanewise.kernels.swiglu import swiglu
from lanewise.ops.panels import Panels
from lanewise.ops.precisions import Precision, choose_precision
from lanewise.runtime import WORKSPACE, Input, Plan, Step, address

X, IDS, WEIGHTS, OUT = range(4)  # the plan's inputs
_MOST_SLOTS = 8192  # at a time, which bounds the workspace


class Mixture:
    def __init__(
        self, gate: list[Panels], up: list[Panels], down: list[Panels], tokens: int, slots_in_token: int
    ) -> None:
        self._tables: list[np.ndarray] = []  # that the plan points to
        self._peak = 0
        steps, batch = list[Step](), max(1, _MOST_SLOTS // max(1, slots_in_token))
        for first in range(0, tokens if slots_in_token and down[0].rows else 0, batch):
            steps += self._batch(gate, up, down, first, min(batch, tokens - first), slots_in_token)
        self.plan = Plan(steps, inputs=4, workspace=self._peak)

    def _room(self, size: int) -> Input:
        """With a cache line to spare, so that a vector load may run past the end."""
        place = Input(WORKSPACE, self._used)
        self._used += (size // CACHE_LINE + 2) * CACHE_LINE
        self._peak = max(self._peak, self._used)
        return place

    def _table(self, words: list[int] | range) -> int:
        self._tables.append(np.array(words, np.int64))
        return address(self._tables[-1])

    def _batch(
        self, gate: list[Panels], up: list[Panels], down: list[Panels], first: int, tokens: int, k: int
    ) -> Iterator[Step]:
        target, slots, cols, hidden, rows = gate[0].target, tokens * k, gate[0].cols, gate[0].rows, down[0].rows
        tile_count, self._used = min(slots, len(gate) + slots // MAX_TOKENS), 0
        tiles, order, places = self._room(tile_count * experts.TILE_SIZE), self._room(8 * slots), self._room(8 * slots)
        routing = (
            Input(IDS, 8 * k * first),
            slots,
            k,
            len(gate),
            self._room(8 * len(gate)),
            tiles,
            tile_count,
            order,
            places,
        )
        yield Step(experts.route.address(target), 0, 1, 0, routing)

        def prepare(w: Panels, precision: Precision, x: Input, order: Input | int, records: Input) -> Step:
            blocks, (kernel,), work = (
                precision.blocks(w.cols),
                precision.preparer(w),
                precision.work * slots // tile_count,
            )
            arguments = tiles, blocks, kernel, x, w.cols, order, records, precision.size(w.cols, 1)
            return Step(experts.prepare_tiles.address(target), 0, tile_count * blocks, work, arguments)

        def layer(stacks: list[list[Panels]], x: Input, order: Input | int, out: Input) -> Iterator[Step]:
            w, records, operands = stacks[0][0], dict[Precision, Input](), list[Input | int]()
            for stack in stacks:
                if (precision := choose_precision(stack[0])) not in records:
                    records[precision] = self._room(precision.size(w.cols, slots))
                    yield prepare(w, precision, x, order, records[precision])
                operands += self._describe(stack, precision, tokens), records[precision]
            operands += [swiglu.address(target)] if len(stacks) == 2 else [0, 0, 0]
            work = sum(stack[0].panel_size for stack in stacks) * (slots // tile_count + 1)
            kernel, together = (
                experts.multiply_tiles.address(target, len(stacks) == 2),
                max(p.panels_together for p in records),
            )
            yield Step(kernel, 0, tile_count * w.count, work, (tiles, w.rows, out, *operands), together)

        activations, results = self._room(4 * slots * hidden), self._room(4 * slots * rows)
        yield from layer([gate, up], Input(X, 4 * cols * first), order, activations)
        yield from layer([down], activations, self._table(range(slots)), results)
        mixing = results, places, Input(WEIGHTS, 4 * k * first), k, rows, Input(OUT, 4 * rows * first)
        yield Step(experts.mix.address(target), 0, tokens, 8 * k * rows, mixing)

    def _describe(self, stack: list[Panels], precision: Precision, tokens: int) -> int:
        """An expert has more slots than there are tokens only if a token repeats it, which is not worth a kernel."""
        w, counts = stack[0], (count if 0 < count <= tokens else MAX_TOKENS for count in range(MAX_TOKENS + 1))
        kernels, matrices = [precision.multiplier(w, count) for count in counts], [(p.body, p.aside) for p in stack]
        return self._table(experts.describe_stack(w.blocks, precision.size(w.cols, 1), kernels, matrices))
