"""Rows that are made of other rows' columns, and products of rows element by element."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lanewise.engine.graph.recorder import Recorder
from lanewise.engine.graph.rows import Rows
from lanewise.kernels.rows import copy_columns, multiply_rows, scale_rows
from lanewise.runtime import Input


class Runs(NamedTuple):
    """The `size` columns of `x` at each of the `starts`, and the `places` that they go to."""

    x: Rows
    size: int
    starts: range
    places: range


@dataclass(frozen=True, eq=False, repr=False)
class Joined(Rows):
    pieces: Sequence[Runs]

    @property
    def inputs(self) -> list[Rows]:
        return [piece.x for piece in self.pieces]

    def record(self, run: Recorder, out: Input) -> None:
        for x, size, starts, places in self.pieces:
            run.for_each_row(
                copy_columns,
                size,
                len(starts),
                runs=len(starts),
                x=run[x].plus(4 * starts.start),
                x_size=x.size,
                x_step=starts.step,
                out=out.plus(4 * places.start),
                out_size=self.size,
                out_step=places.step,
            )


@dataclass(frozen=True, eq=False, repr=False)
class Multiplied(Rows):
    x: Rows
    factor: Rows | float

    def record(self, run: Recorder, out: Input) -> None:
        if isinstance(self.factor, Rows):
            run.for_each_row(multiply_rows, self.size, x=run[self.x], y=run[self.factor], out=out)
        else:
            run.for_each_row(scale_rows, self.size, x=run[self.x], scale=self.factor, out=out)


def at(column: int) -> range:
    """The start of a single run."""
    return range(column, column + 1)


def columns(x: Rows, size: int, starts: range) -> Rows:
    """The runs of `size` columns at these starts, end to end."""
    total = size * len(starts)
    return Joined(total, [Runs(x, size, starts, range(0, total, size))])


def side_by_side(left: Rows, right: Rows) -> Rows:
    pieces = [Runs(left, left.size, at(0), at(0)), Runs(right, right.size, at(0), at(left.size))]
    return Joined(left.size + right.size, pieces)


def multiplied(x: Rows, factor: Rows | float) -> Rows:
    return Multiplied(x.size, x, factor)
