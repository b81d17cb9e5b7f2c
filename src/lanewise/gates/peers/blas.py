"""The route of someone with no fused kernel: dequantise with ggml, then call NumPy's BLAS."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lanewise.gates.peers import reference
from lanewise.gates.peers.library import Library
from lanewise.gates.speed.timing import best_time
from lanewise.gates.weights import Weights

_BAND_BYTES = 256 << 10  # of floats at a time, so that BLAS finds them still in the cache


class BlasProduct:
    def __init__(self, ggml: Library) -> None:
        self.ggml = ggml

    def load(self, matrices: Sequence[Weights]) -> bool:
        self._matrices = [weights._replace(raw=weights.raw.copy()) for weights in matrices]
        return True

    def prepare(self, inputs: dict[int, NDArray[np.float32]], threads: int) -> None:
        self._inputs = inputs

    def _multiply(self, weights: Weights) -> NDArray[np.float32]:
        x, band = self._inputs[weights.cols], max(1, _BAND_BYTES // (4 * weights.cols))
        floats, out = np.empty((band, weights.cols), np.float32), np.empty((len(x), weights.rows), np.float32)
        for first in range(0, weights.rows, band):
            rows = weights._replace(raw=weights.raw[first : first + band])
            out[:, first : first + band] = x @ reference.dequantize(self.ggml, rows, floats[: rows.rows]).T
        return out

    def first_result(self) -> NDArray[np.float32]:
        return self._multiply(self._matrices[0])

    def kernel(self) -> str:
        return f"ggml's dequantiser for {self._matrices[0].format}, then NumPy's matmul"

    def time(self) -> float:
        return best_time(lambda: [self._multiply(weights) for weights in self._matrices])
