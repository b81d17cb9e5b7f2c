"""The tiled microkernel, on whatever this CPU runs. `.ci/emulate` runs it with Arm's own instructions."""

import numpy as np
import pytest

import lanewise as lw
from lanewise.compiler import I8, I32, add_neighbours
from lanewise.compiler.targets import TARGETS
from lanewise.compiler.targets.neon import I8mm
from lanewise.compiler.targets.portable import Target
from lanewise.compiler.targets.schedule import Schedule, TileShape
from lanewise.compiler.targets.wide_sums import WideSums
from lanewise.formats import FORMATS, BlockFormat
from lanewise.gates.weights import random_weights


class Tiled(Target):
    name = "tiled"
    schedule = Schedule(tiles=dict.fromkeys((256, 32), TileShape(panels=2, tokens=3)))


class Paired(WideSums):
    """Like `i8mm`, with each instruction's plain meaning."""

    name = "paired"
    schedule = Schedule(tiles=I8mm.schedule.tiles)
    signed_run, centred_runs = I8mm.signed_run, I8mm.centred_runs

    def longest_run(self, top):
        return self.signed_run if top < 128 else 0

    def accumulate_pairs(self, partial, weights, activations):
        sums = range(partial.type.length)
        rows = weights.view(I8).shuffle(lane // 2 * 8 + column for lane in sums for column in range(8))
        tokens = activations.shuffle(lane // 4 * 16 + lane % 2 * 8 + column for lane in sums for column in range(8))
        return partial + add_neighbours(add_neighbours(add_neighbours(rows.to(I32) * tokens.to(I32))))


BLOCK_FORMATS = [name for name, format in FORMATS.items() if isinstance(format, BlockFormat)]
IN_PAIRS = "Q2_K", "Q6_K", "Q4_1", "Q8_0", "NVFP4"


@pytest.mark.parametrize(
    ("kind", "name"), [*((Tiled, name) for name in BLOCK_FORMATS), *((Paired, name) for name in IN_PAIRS)]
)
def test_it_gives_the_same_bits(kind, name, monkeypatch, rng):
    """An odd count of panels, tokens that leave every size of batch, and small blocks that end in a short stretch."""
    monkeypatch.setitem(TARGETS, kind.name, kind())
    cols = 640 // FORMATS[name].block * FORMATS[name].block
    weights, x = random_weights(name, 85, cols, rng), rng.standard_normal((15, cols), np.float32)
    expected = lw.linear(x, lw.Matrix(*weights, "compact"))
    assert lw.linear(x, lw.Matrix(*weights, "compact", target=kind.name)).tobytes() == expected.tobytes()
