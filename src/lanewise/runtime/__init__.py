"""Runs kernels: a plan of steps goes to native code in one call, which shares each step among the pool's threads."""

from lanewise.runtime.arrays import address, aligned_bytes
from lanewise.runtime.plan import run, step
from lanewise.runtime.threads import thread_count

__all__ = ["address", "aligned_bytes", "run", "step", "thread_count"]
