"""The three precisions: what each makes of the activations, and which compiled `multiply` it takes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from lanewise.compiler import Target
from lanewise.formats import BlockFormat, Format
from lanewise.kernels.activations import fixed
from lanewise.kernels.activations.floats import arrange_floats
from lanewise.kernels.activations.int8 import round_to_int8
from lanewise.kernels.activations.records import RECORD_SIZE
from lanewise.kernels.multiply import MAX_TOKENS, floats, multiply, sums
from lanewise.kernels.panels.columns import span_length
from lanewise.kernels.panels.layout import Layout
from lanewise.ops.panels import Panels
from lanewise.runtime import Input, Plan, Step, address

PRECISIONS = ("int8", "fixed", "float")


@dataclass(frozen=True)
class Precision(ABC):
    """Equal precisions make the same records, so two matrices can share them."""

    block: int  # columns in a record
    name: ClassVar[str]
    panels_together: ClassVar[int] = 2  # their results fill whole cache lines

    @property
    def records_in_token(self) -> int:
        return 1

    @property
    def record_size(self) -> int:
        return RECORD_SIZE[self.block]

    @property
    def tile(self) -> int:
        """The most tokens in one call of a kernel."""
        return MAX_TOKENS // self.records_in_token

    @property
    def work(self) -> int:
        """Of making one block's records."""
        return 16 * self.block * self.records_in_token

    def blocks(self, cols: int) -> int:
        return -(-cols // self.block)

    def token_size(self, cols: int) -> int:
        """Of its records."""
        return self.blocks(cols) * self.records_in_token * self.record_size

    def most_unrolled(self, target: Target, layout: Layout) -> int:
        """Up to here, each count of records has a kernel of its own."""
        return sums.unrolled_tokens(target, layout)

    def multiplier(self, target: Target, layout: Layout, tokens: int) -> int:
        """The compiled `multiply` for this many tokens. For none, nothing is compiled."""
        count = tokens * self.records_in_token
        unrolled = count if count <= self.most_unrolled(target, layout) else None
        return multiply.address(target, layout, self.name, unrolled) if tokens else 0

    @abstractmethod
    def preparer(self, w: Panels) -> int:
        """The compiled kernel that makes the records."""


@dataclass(frozen=True)
class Int8(Precision):
    name = "int8"

    def preparer(self, w: Panels) -> int:
        return round_to_int8.address(w.target, self.block)


@dataclass(frozen=True)
class Fixed(Precision):
    planes: int
    name = "fixed"

    @property
    def records_in_token(self) -> int:
        return self.planes

    def preparer(self, w: Panels) -> int:
        return fixed.cut_into_planes.address(w.target)


@dataclass(frozen=True)
class Float(Precision):
    name = "float"
    panels_together = floats.MOST_PANELS_TOGETHER

    @property
    def record_size(self) -> int:
        return 4 * self.block

    def most_unrolled(self, target: Target, layout: Layout) -> int:
        return floats.unrolled_tokens(target, layout)

    def preparer(self, w: Panels) -> int:
        return arrange_floats.address(w.target, self.block)


def precisions_of(format: Format) -> list[str]:
    """The default is the first."""
    if not isinstance(format, BlockFormat):
        return ["float"]
    return ["int8", "fixed", "float"] if format.name == "Q4_K" else ["int8", "float"]


def check_precision(format: Format, name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"precision must be a name such as 'int8', not {type(name).__name__}")
    if name not in PRECISIONS:
        raise ValueError(f"unknown precision {name!r}: the precisions are {', '.join(PRECISIONS)}")
    if name not in precisions_of(format):
        raise ValueError(f"{format.name} has no {name} precision, only {' and '.join(precisions_of(format))}")


def default_precision(format: Format) -> Precision:
    return Int8(format.activation_block) if isinstance(format, BlockFormat) else Float(span_length(format))


def choose_precision(w: Panels, name: str | None = None, planes: int = 0) -> Precision:
    if name == "float":
        return Float(span_length(w.layout.format))
    return Fixed(fixed.BLOCK, planes) if name == "fixed" else default_precision(w.layout.format)


def fixed_planes(x: NDArray[np.float32], matrices: list[Panels], threads: int) -> int:
    """How many bytes the largest activation needs in Q10. Refuses input whose sum could pass 64 bits."""
    w = matrices[0]
    tokens = x.size // w.cols
    found = np.empty((tokens, 2))
    if (plan := w.plans.get(("survey", tokens))) is None:
        step = Step(fixed.survey.bind(w.target, x=Input(0), cols=w.cols, out=Input(1)), tokens, 8 * w.cols)
        plan = w.remember(("survey", tokens), Plan([step], inputs=2))
    plan.run(threads, address(x), address(found))
    peak, total = map(max, zip(*found.tolist(), (0.0, 0.0), strict=True))
    weight = max(matrix.peak(threads) for matrix in matrices)
    if not weight < np.inf:
        raise ValueError("the fixed precision needs finite weights, and this matrix has a scale that is not")
    # Rounding adds at most a half to each activation. The margin covers the rounding of `total` and `weight`.
    if not max(1.0, weight * 2**24) * (total * fixed.ONE + w.cols / 2) * (1 + 1e-5) < 2**63:
        raise ValueError(
            f"the fixed precision's sum could pass 64 bits: a token's magnitudes add up to {total:.3g}, "
            f"and a weight reaches {weight:.3g}; use the precision 'int8' or 'float'"
        )
    return fixed.planes_for(peak)
