"""The few instructions that concern the processor's state, not data."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from lanewise.compiler.emitter import current
from lanewise.compiler.memory import Array
from lanewise.compiler.targets import Target
from lanewise.compiler.types import I32, I64
from lanewise.compiler.values import constant, intrinsic


def fence(ordering: Literal["acquire", "release", "seq_cst"]) -> None:
    """As C's `atomic_thread_fence`."""
    current().statement(f"fence {ordering}")


def pause(target: Target) -> None:
    """Idles for some tens of nanoseconds, in a spin loop."""
    if target.is_x86:
        intrinsic("x86.sse2.pause", None)
    else:
        intrinsic("aarch64.isb", None, constant(I32, 15))


@contextmanager
def ieee_float_mode(target: Target) -> Iterator[None]:
    """Round to nearest, keep subnormals and trap nothing, whatever the calling thread had set."""
    if target.is_x86:
        saved, default = Array(I32, 1), Array.of([constant(I32, 0x1F80)])
        intrinsic("x86.sse.stmxcsr", None, saved.start)
        intrinsic("x86.sse.ldmxcsr", None, default.start)
        yield
        intrinsic("x86.sse.ldmxcsr", None, saved.start)
    else:
        mode = intrinsic("aarch64.get.fpcr", I64)
        intrinsic("aarch64.set.fpcr", None, constant(I64, 0))
        yield
        intrinsic("aarch64.set.fpcr", None, mode)
