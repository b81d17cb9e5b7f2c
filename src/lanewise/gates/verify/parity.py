"""Parity: every route gives the oracle's answer, and the very same bits as every other."""

import random
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lanewise.compiler import Target
from lanewise.formats import BlockFormat, Format
from lanewise.gates import oracle
from lanewise.gates.catalogue import routes
from lanewise.gates.peers import reference
from lanewise.gates.peers.library import Library
from lanewise.gates.verify.report import Report
from lanewise.gates.weights import random_weights
from lanewise.ops.linear import linear, swiglu
from lanewise.ops.matrix import Matrix
from lanewise.ops.precisions import precisions_of

TOLERANCE = 1e-5
_FP16_TOLERANCE = 1e-3  # where ggml rounds the activations' scales to float16
TOKEN_COUNTS = (*range(1, 10), 13, 23, 70)
_ROWS = 67
_RANGES = (
    slice(0, 1),
    slice(0, 7),
    slice(7, 9),
    slice(8, 32),
    slice(15, 52),
    slice(31, _ROWS),
    slice(_ROWS - 1, _ROWS),
)
_TALL_BYTES = 1 << 19  # enough for a call to be shared among threads


class Case(NamedTuple):
    target: str
    layout: str
    precision: str
    operation: str
    tokens: slice
    rows: slice
    threads: int = 1

    def __str__(self) -> str:
        spans = f"tokens {self.tokens.start}:{self.tokens.stop}, rows {self.rows.start}:{self.rows.stop}"
        return f"{self.operation} on {self.target}, {self.layout}, {self.precision}, {spans}, {self.threads} threads"


def activations(tokens: int, cols: int, rng: np.random.Generator) -> NDArray[np.float32]:
    """Tokens of very different sizes, with outliers as real ones have."""
    x = rng.standard_normal((tokens, cols)) * 10 ** rng.uniform(-1, 1, (tokens, 1))
    return np.asarray(x * np.where(rng.random(x.shape) < 0.005, 40, 1), np.float32)


class Trial:
    """A gate, an up and some activations. `format` is what the kernels are told that the `name`d weights are."""

    def __init__(self, format: Format, name: str, targets: Sequence[Target], seed: int) -> None:
        rng, cols = np.random.default_rng(seed), {1: 203, 256: 768}.get(format.block, 5 * format.block)
        self.format, self.random = format, random.Random(seed)
        self.weights = [random_weights(name, _ROWS, cols, rng) for _ in range(2)]
        self.x = activations(max(TOKEN_COUNTS), cols, rng)
        # The rows repeat, so one oracle serves the short calls and the tall ones.
        self.repeats = _TALL_BYTES // self.weights[0].raw.nbytes + 1
        self.matrices = {
            (target.name, layout): [
                Matrix(np.tile(w.raw, (self.repeats, 1)), format, layout, target=target.name) for w in self.weights
            ]
            for target, layout in routes(format, targets)
        }
        self.expected: dict[tuple[str, str], oracle.Floats] = {}
        for precision in precisions_of(format):
            gate, up = (oracle.linear(self.x, w, precision) for w in self.weights)
            self.expected |= {(precision, "linear"): gate, (precision, "swiglu"): oracle.gated(gate, up)}
        self.first_seen = {key: np.full(expected.shape, np.nan, np.float32) for key, expected in self.expected.items()}

    def cases(self) -> list[Case]:
        cases, total = [], len(self.x)
        for (target, layout), (precision, operation) in product(self.matrices, self.expected):
            for count, rows in product(TOKEN_COUNTS, (slice(0, _ROWS), *self.random.sample(_RANGES, 2))):
                first = self.random.randint(0, total - count)
                cases.append(Case(target, layout, precision, operation, slice(first, first + count), rows))
        for (target, layout), precision in product(self.matrices, precisions_of(self.format)):
            operation, threads = self.random.choice(["linear", "swiglu"]), self.random.choice([2, 3, 7])
            cases.append(
                Case(target, layout, precision, operation, slice(0, 13), slice(3, _ROWS * self.repeats), threads)
            )
        self.random.shuffle(cases)
        return cases

    def run(self, case: Case, report: Report) -> float:
        """Returns the relative error."""
        (gate, up) = self.matrices[case.target, case.layout]
        key = (case.precision, case.operation)
        x = self.x[case.tokens]
        options = case.rows, None, case.threads, case.precision
        found = linear(x, gate, *options) if case.operation == "linear" else swiglu(x, gate, up, *options)

        rows = np.arange(case.rows.start, case.rows.stop) % _ROWS
        expected, seen = self.expected[key][case.tokens], self.first_seen[key][case.tokens]
        # Among a few rows the products may nearly cancel, so measure against the size of whole tokens' results.
        size = np.linalg.norm(expected) * np.sqrt(max(1, len(rows) / _ROWS))
        error = float(np.linalg.norm(found - expected[:, rows]) / size)
        seen[:, rows] = np.where(np.isnan(seen[:, rows]), found, seen[:, rows])
        if not error <= (0 if key == ("fixed", "linear") else TOLERANCE):
            report.expect(False, f"{case}: relative error {error:.1e}")
        else:
            report.expect(found.tobytes() == seen[:, rows].tobytes(), f"{case}: its bits differ from another case's")
        return error

    def check_storage(self, report: Report) -> None:
        weights, dense = self.weights[0], oracle.dequantize(self.weights[0])
        for route, (matrix, _) in self.matrices.items():
            report.expect(np.array_equal(matrix.dequantize(slice(_ROWS)), dense), f"dequantize on {route} differs")
            report.expect(np.array_equal(matrix.to_bytes()[-_ROWS:], weights.raw), f"to_bytes on {route} differs")


def against_oracle(trial: Trial) -> Report:
    report = Report("parity", trial.format.name)
    errors = [trial.run(case, report) for case in trial.cases()]
    trial.check_storage(report)
    report.detail = f"worst error {max(errors):.0e}"
    return report


def _against_ggml(trial: Trial, ggml: Library) -> Report:
    report, weights, x = Report("ggml", trial.format.name), trial.weights[0], trial.x[:9]
    dense = reference.dequantize(ggml, weights)
    for route, (matrix, _) in trial.matrices.items():
        report.expect(np.array_equal(matrix.dequantize(slice(_ROWS)), dense), f"dequantize on {route} differs")
    if isinstance(trial.format, BlockFormat):
        expected, errors = reference.linear(ggml, x, weights), []
        tolerance = TOLERANCE if reference.activation_format(weights.format) == "Q8_K" else _FP16_TOLERANCE
        for route, (matrix, _) in trial.matrices.items():
            errors.append(oracle.relative_error(linear(x, matrix, slice(_ROWS)), expected))
            report.expect(errors[-1] <= tolerance, f"linear on {route}: relative error {errors[-1]:.1e}")
        report.detail = f"worst error {max(errors):.0e}"
    return report


def check(format: Format, targets: Sequence[Target], seed: int, ggml: Library | None = None) -> Iterator[Report]:
    trial = Trial(format, format.name, targets, seed)
    yield against_oracle(trial)
    if ggml:
        yield _against_ggml(trial, ggml)
