"""What the recurrent layers are made of: a causal convolution, and a scan. A state has one size for any length."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lanewise.engine.decimals import exponential
from lanewise.engine.graph.recorder import SEQUENCES, SPAN_TABLE, Recorder
from lanewise.engine.graph.rows import Rows
from lanewise.engine.layers.scope import Scope
from lanewise.engine.loading.settings import Settings
from lanewise.files.errors import ModelFileError
from lanewise.kernels.recurrent.convolution import BAND, MAX_TAPS, Convolution, convolve
from lanewise.kernels.recurrent.rules import MAX_HEAD_SIZE, Head, Rule
from lanewise.kernels.recurrent.scan import scan
from lanewise.runtime import Count, Input, Step, address, as_words, derive

LARGEST_LOGARITHM = 88  # of a float32


def _usual_length(run: Recorder) -> Count:
    return run.count // derive(max, SEQUENCES, 1)


@dataclass(frozen=True, eq=False, repr=False)
class Convolved(Rows):
    is_stateful = True
    projected: Rows
    shape: Convolution
    filters: NDArray[np.float32]
    offset: int

    def record(self, run: Recorder, out: Input) -> None:
        call = convolve.bind(
            run.target,
            self.shape,
            spans=SPAN_TABLE,
            count=SEQUENCES,
            offset=self.offset,
            rows=run[self.projected],
            filters=address(self.filters),
            out=out,
        )
        run.add(Step(call, SEQUENCES * self.shape.bands, _usual_length(run) * (64 * BAND)))


@dataclass(frozen=True, eq=False, repr=False)
class Scanned(Rows):
    is_stateful = True
    convolved: Rows
    projected: Rows
    rule: Rule
    heads: NDArray[np.int64]  # a `Head` in each row
    norm: NDArray[np.float32] | None
    epsilon: float
    offset: int

    def record(self, run: Recorder, out: Input) -> None:
        call = scan.bind(
            run.target,
            self.rule,
            spans=SPAN_TABLE,
            count=SEQUENCES,
            offset=self.offset,
            heads=address(self.heads),
            convolved=run[self.convolved],
            convolved_size=self.convolved.size,
            projected=run[self.projected],
            projected_size=self.projected.size,
            norm=0 if self.norm is None else address(self.norm),
            epsilon=self.epsilon,
            out=out,
            out_size=self.size,
        )
        run.add(Step(call, SEQUENCES * len(self.heads), _usual_length(run) * (2 * self.rule.matrix_size)))


class ScanSizes(NamedTuple):
    groups: int  # each has a query and a key, which its heads share
    heads: int
    key_size: int
    value_size: int
    taps: int

    @property
    def keys_width(self) -> int:
        return self.groups * self.key_size

    @property
    def width(self) -> int:
        return self.heads * self.value_size

    @property
    def channels(self) -> int:
        """Floats in a token's queries, keys and values."""
        return 2 * self.keys_width + self.width

    @property
    def in_a_group(self) -> int:
        return self.heads // self.groups


class Columns(NamedTuple):
    """Where one head's operands start, as `Head` has them."""

    query: int
    key: int
    value: int
    gate: int
    beta: int
    alpha: int


def scan_sizes(settings: Settings) -> ScanSizes:
    count = settings.count
    groups, heads, width = count("ssm.group_count"), count("ssm.time_step_rank"), count("ssm.inner_size")
    if heads % groups or width % heads or width // heads > MAX_HEAD_SIZE:
        raise ModelFileError(
            f"its ssm settings give {groups} key heads, and {heads} value heads with {width} dimensions in all: "
            f"each must divide the next, and a head's size be at most {MAX_HEAD_SIZE}"
        )
    key_size, taps = count("ssm.state_size", most=MAX_HEAD_SIZE), count("ssm.conv_kernel", most=MAX_TAPS)
    return ScanSizes(groups, heads, key_size, width // heads, taps)


def read_filters(block: Scope, name: str, channels: int, taps: int) -> NDArray[np.float32]:
    """A row for each tap, and then the bias."""
    by_tap = block.array(f"{name}.weight", channels, taps).T
    bias = block.vector(f"{name}.bias", channels) if f"{name}.bias" in block else np.zeros(channels, np.float32)
    return np.vstack([by_tap, bias])


def convolution(
    block: Scope, projected: Rows, filters: NDArray[np.float32], factors: tuple[int, ...], gate: int | None = None
) -> Rows:
    """Of the product of the runs of columns that start at `factors`. With no `gate`, the result is given SiLU."""
    shape = Convolution(filters.shape[1], len(filters) - 1, projected.size, factors, gate)
    offset = block.state.add_recurrent(shape.state_size)
    return Convolved(shape.channels, projected, shape, np.ascontiguousarray(filters), offset)


def scanned(
    block: Scope,
    convolved: Rows,
    projected: Rows,
    rule: Rule,
    columns: Sequence[Columns],
    *,
    skips: Iterable[float] | None = None,
    norm: NDArray[np.float32] | None = None,
) -> Rows:
    """`columns` and `skips` have an item for each head."""
    count = len(columns)
    biases = block.vector("ssm_dt.bias", count).tolist()
    heads = [
        as_words(Head.words(**own._asdict(), rate=rate, bias=bias, skip=skip))
        for own, rate, bias, skip in zip(columns, _rates(block, count), biases, skips or [0.0] * count, strict=True)
    ]
    offset = block.state.add_recurrent(count * rule.part_size)
    return Scanned(count * rule.value_size, convolved, projected, rule, np.array(heads), norm, block.epsilon, offset)


def _rates(block: Scope, count: int) -> list[float]:
    """They are negative. Safetensors hold the logarithms of their sizes."""
    if block.is_gguf:
        return [float(each) for each in block.array("ssm_a", count)]
    logarithms = np.minimum(block.vector("ssm_a.log", count), LARGEST_LOGARITHM)
    return [-exponential(each) for each in logarithms.tolist()]
