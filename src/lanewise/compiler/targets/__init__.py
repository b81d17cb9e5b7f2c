"""The instruction sets that kernels are compiled for, and the choice between them."""

import os

from lanewise.compiler.targets.avx2 import Avx2, Avx2Gather
from lanewise.compiler.targets.avx512 import Avx512, Avx512Bw, Avx512Vnni
from lanewise.compiler.targets.neon import I8mm, Neon
from lanewise.compiler.targets.portable import Run, Target
from lanewise.compiler.targets.vnni import AvxVnni, AvxVnniGather

PORTABLE = Target()
_FOR_X86 = Avx512(), Avx512Vnni(), Avx512Bw(), AvxVnni(), AvxVnniGather(), Avx2(), Avx2Gather()
_FASTEST_FIRST = *_FOR_X86, I8mm(), Neon(), PORTABLE
TARGETS = {target.name: target for target in _FASTEST_FIRST}

__all__ = ["PORTABLE", "TARGETS", "Run", "Target", "choose_target", "find_target", "usable_targets"]


def usable_targets() -> list[Target]:
    return [target for target in TARGETS.values() if not target.missing_features]


def choose_target(name: str | None = None) -> Target:
    """The target of this name; without one, that of LANEWISE_TARGET and LANEWISE_GATHER, or else the fastest."""
    if name is None:
        name = os.environ.get("LANEWISE_TARGET") or usable_targets()[0].name
        if os.environ.get("LANEWISE_GATHER") == "1" and f"{name}-gather" in TARGETS:
            name += "-gather"
    target = find_target(name)
    target.require_usable()
    return target


def find_target(name: str) -> Target:
    """This CPU need not be able to run it."""
    if name not in TARGETS:
        raise ValueError(f"unknown target {name!r}: the targets are {', '.join(TARGETS)}")
    return TARGETS[name]
