"""A route is one way to compute `x @ w.T`: ours in some layout, or a peer's."""

from collections import deque
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from lanewise.gates.speed.timing import best_time
from lanewise.gates.weights import Weights
from lanewise.kernels.multiply import multiply
from lanewise.ops.arguments import check_matrix
from lanewise.ops.linear import linear
from lanewise.ops.matrix import Matrix
from lanewise.ops.projection import Projection
from lanewise.runtime import aligned_bytes


class Route(Protocol):
    name: str
    precision: str | None  # a peer has none of ours

    def load(self, matrices: Sequence[Weights]) -> bool:
        """Takes its own copy of each, in place of any before. Returns whether it has kernels for them."""

    def prepare(self, inputs: dict[int, NDArray[np.float32]], threads: int) -> None:
        """`inputs` has the activations for each number of columns."""

    def first_result(self) -> NDArray[np.float32]:
        """Runs every product, and returns the first."""

    def kernel(self) -> str:
        """What the last run really ran."""

    def time(self) -> float:
        """One round's seconds for every product, from float32 activations."""


def _as_in_a_file(raw: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """A copy that is aligned, as GGUF's tensors and the peers' are."""
    copy = aligned_bytes(raw.nbytes).reshape(raw.shape)
    copy[...] = raw
    return copy


class OurRoute:
    """Through the public `linear`, so the time includes Python, the checks and rounding the activations."""

    def __init__(self, layout: str, target: str, precision: str | None = None, name: str | None = None) -> None:
        self.name, self.layout, self.target, self.precision = name or layout, layout, target, precision

    def load(self, matrices: Sequence[Weights]) -> bool:
        self.matrices: list[Matrix] = []  # frees the old ones first
        raws = ((_as_in_a_file(w.raw) if self.layout == "mapped" else w.raw, w) for w in matrices)
        self.matrices += (Matrix(raw, w.format, self.layout, target=self.target, threads=1) for raw, w in raws)
        self.nbytes = sum(
            w.raw.nbytes if m.layout == "mapped" else m.nbytes for w, m in zip(matrices, self.matrices, strict=True)
        )
        return True

    def prepare(self, inputs: dict[int, NDArray[np.float32]], threads: int) -> None:
        self._products, self._threads = [(inputs[w.shape[1]], w) for w in self.matrices], threads

    def first_result(self) -> NDArray[np.float32]:
        results = (linear(x, w, threads=self._threads, precision=self.precision) for x, w in self._products)
        first = next(results)
        deque(results, 0)  # keeping them all would time page faults, which the peers' fixed buffers do not have
        return first

    def kernel(self) -> str:
        """Read from the plans that `linear` recorded for the matrix."""
        recorded = check_matrix(self.matrices[0], "w").plans.values()
        steps = [step for each in recorded if isinstance(each, Projection) for step in each.plan.steps]
        words = {word for step in steps for word in step.call.arguments}
        return " and ".join(sorted(filter(None, map(multiply.identify, words))))

    def time(self) -> float:
        return best_time(self.first_result)
