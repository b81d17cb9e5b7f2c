"""x86's dot-product instructions, at either width."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from lanewise.compiler.targets.avx2 import Avx2
from lanewise.compiler.targets.portable import Run
from lanewise.compiler.targets.schedule import TileShape
from lanewise.compiler.targets.wide_sums import WideSums
from lanewise.compiler.types import I16, I32
from lanewise.compiler.values import Value, add_neighbours, intrinsic


class Vnni(WideSums, Avx2):
    centred_runs: ClassVar[Mapping[int, tuple[Run, ...]]] = {
        256: (Run(8, 128), Run(4, 128)),
        32: (Run(8, 8), Run(8, 16), Run(8, 128)),
    }

    def multiply_words(self, total: Value, left: Value, right: Value) -> Value:
        return intrinsic(
            f"x86.avx512.vpdpwssd.{8 * self.width}", self.vector(I32), total, left.view(I16), right.view(I16)
        )

    def longest_run(self, top: int) -> int:
        return (2**31 - 1) // (4 * top * 128)

    def run_starts(self, pair_sums: Value, bias: int) -> Value:
        return add_neighbours(pair_sums).to(I32) * -bias

    def accumulate(self, partial: Value, unsigned: Value, signed: Value) -> Value:
        return intrinsic(f"x86.avx512.vpdpbusd.{8 * self.width}", self.vector(I32), partial, unsigned, signed)


class AvxVnni(Vnni):
    """Intel's 12th generation and later."""

    name = "avxvnni"
    features = (*Avx2.features, "avxvnni")
    schedule = replace(Avx2.schedule, tiles=dict.fromkeys((256, 32), TileShape(panels=2, tokens=3)))


class AvxVnniGather(AvxVnni):
    name = "avxvnni-gather"
    gathers = True
