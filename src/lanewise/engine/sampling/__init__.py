"""Python's side of sampling, which a kernel does at the end of a pass."""

from lanewise.engine.sampling.sampler import Sampler

__all__ = ["Sampler"]
