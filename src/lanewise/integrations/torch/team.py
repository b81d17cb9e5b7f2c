"""Runs plans on PyTorch's own threads."""

import ctypes
from functools import cache

import torch

from lanewise.runtime import Plan
from lanewise.runtime.openmp import OpenMpTeam
from lanewise.runtime.threads import MAX_THREADS


@cache
def _find_team() -> OpenMpTeam | None:
    """A library's symbols include those of its dependencies, so this is the OpenMP that PyTorch itself uses."""
    try:
        return OpenMpTeam(ctypes.CDLL(torch._C.__file__))
    except AttributeError, OSError:
        return None


def run(plan: Plan, *inputs: int) -> None:
    """On as many threads as PyTorch is set to use. A region waits for them all, so a small plan opens none."""
    threads = min(torch.get_num_threads(), MAX_THREADS) if plan.is_shared else 1
    plan.run(threads, *inputs, team=_find_team() if threads > 1 else None)
