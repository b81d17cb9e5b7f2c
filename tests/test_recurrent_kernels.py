"""The convolution and the scan: their results, and that neither passes nor guesses change a bit of them."""

import numpy as np
import pytest

from lanewise.compiler.targets import choose_target
from lanewise.kernels.recurrent.convolution import BAND, Convolution, convolve
from lanewise.kernels.recurrent.rules import DeltaRule, Head, MambaRule
from lanewise.kernels.recurrent.scan import scan
from lanewise.kernels.tokens import MOST_GUESSES, Span
from lanewise.runtime import Recording, Step, address, as_words


def silu(x):
    return x / (1 + np.exp(-x))


class Sequence:
    """A pass at a time."""

    state, replay = None, 0

    def feed(self, rows, settled, right=0):
        before = None if self.state is None else self.state.copy()
        state = np.full(self.state_size // 4, np.nan, np.float32)
        out = np.empty((len(rows), self.out_size), np.float32)
        source = 0 if self.state is None else address(self.state)
        span = Span.words(
            first=0, count=len(rows), settled=settled, replay=self.replay, source=source, destination=address(state)
        )
        recording = Recording()
        spans = recording.constant(as_words(span))
        recording.add(self.step(address(rows), spans=spans, count=1, offset=0, out=address(out)))
        recording.plan(inputs=0).run(1)
        assert before is None or before.tobytes() == self.state.tobytes()
        self.state, self.replay = state, right
        return out[: settled + right]


class Convolving(Sequence):
    def __init__(self, shape, rng):
        self.shape, self.filters = shape, rng.standard_normal((shape.taps + 1, shape.channels), np.float32)
        self.row_size, self.out_size, self.state_size = shape.row_size, shape.channels, shape.state_size

    def step(self, rows, **common):
        call = convolve.bind(choose_target(), self.shape, rows=rows, filters=address(self.filters), **common)
        return Step(call, self.shape.bands, 1)

    def exact(self, rows):
        channels, taps, _, factors, gate = self.shape
        x = np.prod([rows[:, first : first + channels] for first in factors], axis=0)
        x = np.pad(x, ((taps - 1, 0), (0, 0)))
        total = self.filters[-1] + sum(x[tap:][: len(rows)] * self.filters[tap] for tap in range(taps))
        return silu(total) if gate is None else total * rows[:, gate : gate + channels]


class Scanning(Sequence):
    """Two heads with the same operands."""

    RATES, BIAS, SKIP = (-0.01, -0.5), 0.25, 0.75

    def __init__(self, rule, rng):
        self.rule, self.norm = rule, rng.standard_normal(rule.value_size, np.float32)
        self.ends = np.cumsum([rule.key_size, rule.key_size, rule.value_size, rule.value_size, 1, 1]).tolist()
        columns = dict(zip(("query", "key", "value", "gate", "beta", "alpha"), [0, *self.ends], strict=False))
        heads = [Head.words(**columns, rate=rate, bias=self.BIAS, skip=self.SKIP) for rate in self.RATES]
        self.heads = np.array([*map(as_words, heads)])
        self.row_size, self.out_size, self.state_size = self.ends[-1], 2 * rule.value_size, 2 * rule.part_size

    def step(self, rows, **common):
        common |= {"convolved": rows, "convolved_size": self.row_size, "out_size": self.out_size}
        common |= {"projected": rows, "projected_size": self.row_size, "heads": address(self.heads)}
        return Step(scan.bind(choose_target(), self.rule, norm=address(self.norm), epsilon=1e-6, **common), 2, 1)

    def exact(self, rows):
        return np.hstack([[*self._outputs(rows, rate)] for rate in self.RATES])

    def _outputs(self, rows, rate):
        matrix = np.zeros((self.rule.key_size, self.rule.value_size))
        for row in rows:
            query, key, value, gate, beta, alpha = np.split(row, self.ends[:-1])
            time_step = np.logaddexp(0, alpha + self.BIAS)
            matrix *= np.exp(rate * time_step)
            if self.rule.recalls:
                query, key = query / np.linalg.norm(query) / len(query) ** 0.5, key / np.linalg.norm(key)
                matrix += np.outer(key, (value - key @ matrix) / (1 + np.exp(-beta)))
                output = query @ matrix
                yield output / np.sqrt(np.mean(output**2) + 1e-6) * self.norm * silu(gate)
            else:
                matrix += np.outer(key, value * time_step)
                yield (query @ matrix + self.SKIP * value) * silu(gate)


@pytest.fixture(
    params=[
        (Convolving, Convolution(2 * BAND + 37, 4, 2 * BAND + 50, (5,))),
        (Convolving, Convolution(BAND, 3, 3 * BAND, (0, 2 * BAND), BAND)),
        (Convolving, Convolution(9, 1, 9, (0,))),
        (Scanning, DeltaRule(21, 74)),
        (Scanning, DeltaRule(8, 8)),
        (Scanning, MambaRule(21, 74)),
    ],
    ids=lambda each: str(each[1]),
)
def sequence(request, rng):
    kind, shape = request.param
    return kind(shape, rng)


def test_the_results_are_those_of_the_definition(sequence, rng):
    rows = rng.standard_normal((100, sequence.row_size), np.float32)
    expected = sequence.exact(rows.astype(np.float64))
    assert np.linalg.norm(sequence.feed(rows, len(rows)) - expected) < 1e-5 * np.linalg.norm(expected)


def test_neither_passes_nor_guesses_change_a_bit(sequence, rng):
    rows = rng.standard_normal((600, sequence.row_size), np.float32)
    expected, done = sequence.feed(rows, len(rows)), 0
    sequence.state = None
    while done < 550:
        settled, guesses = int(rng.choice([1, 1, 2, 9, 16, 35])), int(rng.integers(MOST_GUESSES + 1))
        right, fed = int(rng.integers(guesses + 1)), rows[done : done + settled + guesses].copy()
        fed[settled + right :] = np.nan
        assert np.array_equal(sequence.feed(fed, settled, right), expected[done : done + settled + right])
        done += settled + right
