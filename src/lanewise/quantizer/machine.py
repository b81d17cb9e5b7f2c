"""What a job runs on."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lanewise.compiler import Target
from lanewise.ops.matrix import Matrix

type Floats = NDArray[np.float32]
type Bytes = NDArray[np.uint8]


class Machine(NamedTuple):
    target: Target
    threads: int

    def matrix(self, raw: Bytes, format: str) -> Matrix:
        return Matrix(raw, format, target=self.target.name, threads=self.threads)
