"""Attention, and its cache of keys and values."""

from dataclasses import dataclass
from math import e, log2

import numpy as np

from lanewise.engine.layers.base import Mixer, Pass, Rows
from lanewise.engine.layers.basic import Linear, Norm
from lanewise.engine.layers.rope import Rope
from lanewise.kernels.attention.attend import QUERIES_TOGETHER, attend
from lanewise.kernels.attention.heads import TILE, Heads
from lanewise.kernels.attention.store import store_heads
from lanewise.runtime import Step, address, fresh_pages


class KeyValueCache:
    """Its pages take memory only once they are written to."""

    def __init__(self, heads: Heads) -> None:
        self._tile_size, self._memory = heads.tile_size, np.empty(0, np.uint8)

    def reserve(self, length: int) -> int:
        if (size := -(-length // TILE) * self._tile_size) > len(self._memory):
            larger = fresh_pages(size)
            larger[: len(self._memory)] = self._memory
            self._memory = larger
        return address(self._memory)


@dataclass
class Attention(Mixer):
    heads: Heads
    projection: Linear  # to queries, keys and values
    output: Linear
    rope: Rope
    rotates_neighbours: bool
    scale: float
    window: int
    norms: tuple[Norm, Norm] | None = None  # of each query and each key

    def new_state(self) -> KeyValueCache:
        return KeyValueCache(self.heads)

    def prepare(self, run: Pass) -> None:
        self.rope.record(run)

    def record(self, run: Pass, x: Rows, wanted: int, layer: int) -> Rows:
        heads, rows = self.heads, self.projection.record(run, x)
        norms = (*(address(norm.weight) for norm in self.norms), self.norms[0].epsilon) if self.norms else (0, 0, 0)
        kernel = store_heads.address(run.target, heads, self.rotates_neighbours, self.norms is not None)
        storing = run.last_tokens(x.count), x.count, layer, rows.start, run.shared[self.rope], self.scale * log2(e)
        work = 32 * heads.size * (heads.group + 4)
        run.add(Step(kernel, 0, heads.keys * x.count, work, (*storing, *norms), min(x.count, TILE)))

        out, queries = run.rows(wanted, heads.queries * heads.size), wanted * heads.queries
        # Queries that read the same keys go together, as far as every thread still has some.
        together = max(1, min(wanted * heads.group, QUERIES_TOGETHER, -(-queries // run.threads)))
        work = 8 * heads.size * min(run.context, self.window + TILE)
        attending = run.last_tokens(wanted), wanted, layer, rows.last(wanted).start, self.window, out.start
        run.add(Step(attend.address(run.target, heads), 0, queries, work, attending, together))
        return self.output.record(run, out)
