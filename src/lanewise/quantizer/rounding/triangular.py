"""The factor L of a Hessian `H = L.T @ L`, in float32 and in place, where NumPy's own would take six times the memory.

Each operation halves its columns until a block is left, so that nearly all of the work is in large products.
"""

import numpy as np

from lanewise.quantizer.machine import Floats


class Triangle:
    def __init__(self, hessian: Floats, block: int) -> None:
        """It takes `hessian` over. Raises `LinAlgError` unless that is positive definite."""
        self.lower, self.block, self.whole = hessian, block, slice(0, len(hessian))
        self._inverses: dict[int, Floats] = {}
        self._factorize(self.whole)

    def halves(self, columns: slice) -> tuple[slice, slice] | None:
        """None for a single block."""
        middle = columns.start + (columns.stop - columns.start) // self.block // 2 * self.block
        return (slice(columns.start, middle), slice(middle, columns.stop)) if middle > columns.start else None

    def inverse(self, block: slice) -> Floats:
        """Of a block on the diagonal."""
        return self._inverses[block.start]

    def solve_transposed(self, sides: Floats, columns: slice) -> None:
        """Replaces `sides[columns]` with its product with the inverse of `L[columns, columns].T`."""
        if not (halves := self.halves(columns)):
            sides[columns] = self.inverse(columns).T @ sides[columns]
            return
        first, second = halves
        self.solve_transposed(sides, second)
        sides[first] -= self.lower[second, first].T @ sides[second]
        self.solve_transposed(sides, first)

    def _factorize(self, columns: slice) -> None:
        lower = self.lower
        if not (halves := self.halves(columns)):
            flipped = np.linalg.cholesky(lower[columns, columns][::-1, ::-1], upper=True)
            lower[columns, columns] = flipped[::-1, ::-1]
            self._inverses[columns.start] = np.tril(np.linalg.inv(lower[columns, columns]))
            return
        first, second = halves
        self._factorize(second)
        self.solve_transposed(lower[:, first], second)
        lower[first, first] -= lower[second, first].T @ lower[second, first]
        self._factorize(first)
