"""The tiled microkernel, on whatever this CPU runs. `.ci/emulate` runs it with Arm's own instructions."""

import numpy as np
import pytest

import lanewise as lw
from lanewise.compiler import I8, I32, add_neighbours
from lanewise.compiler.targets import TARGETS
from lanewise.compiler.targets.portable import Target, TileShape
from lanewise.compiler.targets.wide_sums import WideSums
from lanewise.formats import FORMATS
from lanewise.gates.weights import random_weights


class Tiled(Target):
    name, tile = "tiled", TileShape(panels=2, tokens=3)


class Paired(WideSums):
    """Like `i8mm`, with each instruction's plain meaning."""

    name, tile = "paired", TileShape(panels=1, tokens=4, in_pairs=True)
    signed_run, centred_runs = 8, ()

    def longest_run(self, top):
        return self.signed_run if top < 128 else 0

    def accumulate_pairs(self, partial, weights, activations):
        sums = range(partial.type.length)
        rows = weights.view(I8).shuffle(lane // 2 * 8 + column for lane in sums for column in range(8))
        tokens = activations.shuffle(lane // 4 * 16 + lane % 2 * 8 + column for lane in sums for column in range(8))
        return partial + add_neighbours(add_neighbours(add_neighbours(rows.to(I32) * tokens.to(I32))))


LARGE = [name for name, format in FORMATS.items() if getattr(format, "activation_block", 0) == 256]


@pytest.mark.parametrize(
    ("kind", "name"), [*((Tiled, name) for name in LARGE), *((Paired, name) for name in ("Q2_K", "Q6_K"))]
)
def test_it_gives_the_same_bits(kind, name, monkeypatch, rng):
    """An odd count of panels, and tokens that leave every size of batch."""
    monkeypatch.setitem(TARGETS, kind.name, kind())
    weights, x = random_weights(name, 85, 512, rng), rng.standard_normal((15, 512), np.float32)
    expected = lw.linear(x, lw.Matrix(*weights, "compact"))
    assert lw.linear(x, lw.Matrix(*weights, "compact", target=kind.name)).tobytes() == expected.tobytes()
