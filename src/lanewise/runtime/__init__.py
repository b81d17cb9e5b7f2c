"""Runs kernels: a plan of steps goes to native code in one call, which shares each step among the pool's threads."""

from lanewise.runtime import numa
from lanewise.runtime.arrays import address, aligned_bytes, as_array, fresh_pages, owner, source_check
from lanewise.runtime.plan import Plan
from lanewise.runtime.recording import Recording
from lanewise.runtime.steps import Argument, Axis, Count, Input, Step, as_words, derive, divide_up, value_at
from lanewise.runtime.threads import thread_count
from lanewise.runtime.workspace import Workspace

__all__ = [
    "Argument", "Axis", "Count", "Input", "Plan", "Recording", "Step", "Workspace",
    "address", "aligned_bytes", "as_array", "as_words", "derive", "divide_up", "fresh_pages", "numa", "owner",
    "source_check", "thread_count", "value_at",
]  # fmt: skip
