"""`Rows`: what a `forward` function computes with. Nothing runs; each operation makes a node of a graph."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from lanewise.kernels.rows import add_scaled
from lanewise.ops.projection import Residual
from lanewise.runtime import Input

if TYPE_CHECKING:
    from lanewise.engine.graph.recorder import Recorder


@dataclass(frozen=True, eq=False, repr=False)
class Rows(ABC):
    """`size` float32 for each token. Its inputs are those of its fields that are `Rows`."""

    size: int
    is_stateful: ClassVar[bool] = False  # if so, it must see every token, and not only those whose outputs are wanted

    @property
    def inputs(self) -> list[Rows]:
        return [field for field in vars(self).values() if isinstance(field, Rows)]

    @abstractmethod
    def record(self, run: Recorder, out: Input) -> None:
        """Adds the steps that fill `out`."""

    def __mul__(self, scale: float) -> Scaled:
        return Scaled(self, scale)

    def __add__(self, term: Rows | Scaled) -> Rows:
        rows, scale = term if isinstance(term, Scaled) else (term, 1.0)
        assert rows.size == self.size
        return rows.added_to(self, scale)

    def added_to(self, residual: Rows, scale: float) -> Rows:
        return Sum(self.size, residual, self, scale)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fusing(Rows):
    """A node whose last kernel can add its results to a residual, which saves a step."""

    residual: Rows | None = None
    residual_scale: float = 1.0

    def added_to(self, residual: Rows, scale: float) -> Rows:
        if self.residual:
            return super().added_to(residual, scale)
        return replace(self, residual=residual, residual_scale=scale)

    def residual_in(self, run: Recorder) -> Residual | None:
        return Residual(run[self.residual], self.residual_scale) if self.residual else None


class Scaled(NamedTuple):
    """A term that is about to be added."""

    rows: Rows
    scale: float


@dataclass(frozen=True, eq=False, repr=False)
class Sum(Rows):
    x: Rows
    term: Rows
    scale: float

    def record(self, run: Recorder, out: Input) -> None:
        run.for_each_row(add_scaled, self.size, x=run[self.x], term=run[self.term], scale=self.scale, out=out)
