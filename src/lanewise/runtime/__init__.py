"""Runs kernels: a plan of steps goes to native code in one call, which shares each step among the pool's threads."""

from lanewise.runtime.arrays import address, aligned_bytes, as_array, fresh_pages, owner, source_check
from lanewise.runtime.plan import Argument, Input, Plan, Step, as_words
from lanewise.runtime.recording import Recording
from lanewise.runtime.threads import thread_count

__all__ = [
    "Argument", "Input", "Plan", "Recording", "Step",
    "address", "aligned_bytes", "as_array", "as_words", "fresh_pages", "owner", "source_check", "thread_count",
]  # fmt: skip
