"""Runs kernels: a plan of steps goes to native code in one call, which shares each step among the pool's threads."""

from lanewise.runtime.arrays import address, aligned_bytes
from lanewise.runtime.plan import WORKSPACE, Input, Plan, Step
from lanewise.runtime.threads import thread_count

__all__ = ["WORKSPACE", "Input", "Plan", "Step", "address", "aligned_bytes", "thread_count"]
