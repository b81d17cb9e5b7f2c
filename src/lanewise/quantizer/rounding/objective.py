"""What a matrix's rounding is to keep: its outputs, on the inputs that it will really get.

It minimises `|Y - X Q.T|^2`, where X has come through the layers that are quantised already, and Y is the original
model's output. So each matrix also makes up for what it can of the drift of its inputs. That of the residual
stream is left alone: fitting it learns the calibration text, and does more harm than rounding does.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lanewise.kernels.quantize.search import RUN
from lanewise.quantizer.machine import Floats
from lanewise.quantizer.rounding.triangular import Triangle

_TOKENS_AT_ONCE = 4096
# These gave the least error on other text. With the usual damping of 1%, feedback only learns the calibration text.
_DAMPING = 0.3  # of the usual column's importance
_DOUBT = 0.7  # of each column's own, where there are as many columns as tokens
_EVEN_TOKENS = 64  # imagined ones, for which all columns matter alike


class Factored(NamedTuple):
    order: NDArray[np.intp]  # in which the columns are rounded
    triangle: Triangle  # in that order


class Objective:
    def __init__(self, x: Floats, original_x: Floats | None = None, rows: int = 0, damping: float = 0.0) -> None:
        """To aim at the original's outputs, give its inputs, and how many `rows` will be rounded.

        `damping` is the weight of the plain squared error, for a matrix that has another use too.
        """
        self._x, self._original_x, self._factored = x, original_x, dict[int, Factored]()
        self.importance = _damped(np.einsum("tc,tc->c", x, x), len(x), damping)
        # Much of what explains the drift of a few tokens is chance.
        self._trust = np.float32(len(x) / (len(x) + x.shape[1]))
        self._shared = None if original_x is None or 2 * rows < x.shape[1] else _with_drift(x, original_x)

    def factored(self, block: int) -> Factored:
        if block not in self._factored:
            order = _busiest_first(self.importance, block)
            hessian = _in_order(self._x.T @ self._x, order)
            np.fill_diagonal(hessian, self.importance[order])
            self._factored[block] = Factored(order, Triangle(hessian, block))
        return self._factored[block]

    def pull(self, weights: Floats) -> Floats | None:
        """`X.T @ (Y - X @ W.T)` for some rows of W, as far as it is trusted."""
        if self._original_x is None:
            return None
        columns = weights.T * self._trust
        return _with_drift(self._x, self._original_x, columns) if self._shared is None else self._shared @ columns


def _damped(squares: Floats, tokens: int, damping: float) -> Floats:
    """The Hessian's diagonal. The fewer tokens there are, the less their correlations count; and then their sizes."""
    usual, tokens = float(np.median(squares)) or float(squares.mean()) or 1.0, max(tokens, 1)
    sizes = squares + np.float32(usual * _EVEN_TOKENS / tokens)
    growth = 1 + _DOUBT * len(squares) / tokens
    return sizes * np.float32(growth) + np.float32(usual * (_DAMPING + damping))


def _with_drift(x: Floats, original_x: Floats, columns: Floats | None = None) -> Floats:
    """`x.T @ (original_x - x)`, times any `columns`."""
    total = np.zeros((x.shape[1], x.shape[1] if columns is None else columns.shape[1]), np.float32)
    for first in range(0, len(x), _TOKENS_AT_ONCE):
        own = slice(first, first + _TOKENS_AT_ONCE)
        drift = original_x[own] - x[own]
        total += x[own].T @ (drift if columns is None else drift @ columns)
    return total


def _busiest_first(importance: Floats, block: int) -> NDArray[np.intp]:
    """They then have the most columns left to make up for them. Blocks and sub-blocks stay together."""
    keys: list[NDArray[np.number]] = []
    for size in sorted({RUN, 16, 32, block}):
        keys += np.arange(len(importance)) // size, -importance.reshape(-1, size).sum(1).repeat(size)
    return np.lexsort(keys)


def _in_order(hessian: Floats, order: NDArray[np.intp]) -> Floats:
    runs = order[::RUN] // RUN
    by_runs = hessian.reshape(len(hessian), -1, RUN)
    for row in by_runs:
        row[:] = row[runs]
    return hessian[order]
