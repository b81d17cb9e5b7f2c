"""The sampling kernel, against a reference that sorts, in float64."""

import ctypes
import platform
import sys
from collections import Counter
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

from lanewise.compiler.targets import choose_target
from lanewise.engine.sampling import Sampler
from lanewise.kernels.sampling import Draw, Softmax, pieces_in, sample, score, scratch_size
from lanewise.runtime import Input, Plan, Step, address, as_words

DRAWN = np.dtype({"names": ["token", "log_probability"], "formats": ["i8", "f4"], "itemsize": 16})
PLAIN = {
    "temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0,
    "presence_penalty": 0.0, "frequency_penalty": 0.0, "logit_bias": {}, "seed": 1,
}  # fmt: skip
GUARD = 256


def case(logits, history=(), prompt_length=0, mask=None, bits=None, score=None, **options):
    logits, options = np.array(logits, np.float32), SimpleNamespace(**PLAIN | options)
    sampler, history = Sampler(options, len(logits), prompt_length), np.array(history, np.int64)
    bits = sampler.random_bits(len(history)) if bits is None else bits
    mask = None if mask is None else np.array(mask, np.uint8)
    return SimpleNamespace(**locals())


def words(case):
    return Draw.words(
        settings=case.sampler.settings if case.score is None else 0,
        history=address(case.history),
        length=len(case.history),
        token=case.bits if case.score is None else case.score,
        mask=0 if case.mask is None else address(case.mask),
    )


def run(cases, target=None, threads=1):
    logits = np.stack([each.logits for each in cases])
    (rows, size), before = logits.shape, logits.tobytes()
    draws, drawn = as_words(word for each in cases for word in words(each)), np.zeros(rows, DRAWN)
    scratch = np.full(rows * scratch_size(size) + 2 * GUARD, 0xFF, np.uint8)
    target, softmaxes = choose_target(target), np.zeros(rows * pieces_in(size) * Softmax.size, np.uint8)
    shared = {"logits": Input(0), "softmaxes": address(softmaxes), "drawn": Input(3)}
    calls = sample.bind(target, size, draws=Input(1), scratch=Input(2), **shared), score.bind(target, size, **shared)
    inputs = address(logits), address(draws), address(scratch) + GUARD, address(drawn)
    Plan([Step(calls[0], rows * (pieces_in(size) + 1), 1 << 20), Step(calls[1], rows, 1 << 20)], 4).run(
        threads, *inputs
    )
    assert logits.tobytes() == before
    assert scratch[:GUARD].min() == scratch[-GUARD:].min() == 0xFF
    return drawn


def token(logits, **options):
    return run([case(logits, **options)])["token"][0]


def adjusted(case):
    logits, options = case.logits.copy(), case.options
    for id, bias in options.logit_bias.items():
        logits[id] += np.float32(bias)
    penalty = np.float32(options.repetition_penalty)
    for id in set(case.history[-64:]):
        logits[id] = logits[id] / penalty if logits[id] > 0 else logits[id] * penalty
    for id, count in Counter(case.history[case.prompt_length :]).items():
        logits[id] -= np.float32(count * options.frequency_penalty + options.presence_penalty)
    return (logits if case.mask is None else np.where(case.mask, logits, -np.inf)).astype(np.float64)


def expected_token(case):
    logits, options = adjusted(case), case.options
    if not np.isfinite(logits.max()):
        return -1
    if options.temperature == 0 or options.top_k == 1:
        return logits.argmax()
    weights = np.exp((logits - logits.max()) / options.temperature).astype(np.float32).astype(np.float64)
    ranked = np.argsort(-weights, kind="stable")[: options.top_k or None]
    if options.top_p < 1:
        sums = np.cumsum(weights[ranked])
        ranked = ranked[: sums.searchsorted(options.top_p * sums[-1]) + 1]
    ids = np.sort(ranked[weights[ranked] >= options.min_p])
    sums = np.cumsum(weights[ids])
    return ids[sums.searchsorted(case.bits / 2**53 * sums[-1], side="right")]


def random_case(rng, size):
    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    logits = rng.normal(size=size) * one_of(0, 0.01, 1, 3, 3, 20)
    logits = one_of(logits, logits, logits.round(), np.sort(logits))
    logits[rng.random(size) < one_of(0, 0, 0.5)] = -np.inf
    logits[rng.integers(size)] = 0
    favourites = np.argsort(-logits)[:20]
    history = rng.choice(favourites, one_of(0, 1, 10, 100))
    return case(
        logits,
        history,
        prompt_length=int(rng.integers(len(history) + 2)),
        mask=one_of(None, None, None, rng.integers(0, 3, size) * 100, rng.random(size) < 0.05),
        temperature=one_of(0.0, 1e-300, 0.01, 0.7, 0.7, 1.0, 1.0, 2.0, 1e300),
        top_k=one_of(0, 0, 0, 1, 2, 16, 17, 40, size - 1, size, 10**30),
        top_p=one_of(1.0, 1.0, 0.0, 0.31, 0.9, 0.999),
        min_p=one_of(0.0, 0.0, 0.05, 1.0),
        repetition_penalty=one_of(1.0, 1.0, 1.3, 0.5),
        presence_penalty=one_of(0.0, 0.0, 1.5, -0.5),
        frequency_penalty=one_of(0.0, 0.0, 0.3, -0.1),
        logit_bias=one_of({}, {}, {int(id): one_of(-np.inf, -2.0, 3.5) for id in rng.choice(favourites, 3)}),
        seed=int(rng.integers(1 << 62)),
    )


@cache
def random_cases(size):
    rng = np.random.default_rng(size)
    return [random_case(rng, size) for _ in range(1000)]


@pytest.mark.parametrize("size", [1, 5, 32, 301, 2051])
def test_draws_are_those_of_the_reference(size):
    cases = random_cases(size)
    assert run(cases, threads=2)["token"].tolist() == [expected_token(each) for each in cases]


def test_every_target_gives_the_same_bits(target):
    assert run(random_cases(301), target).tobytes() == run(random_cases(301), "portable").tobytes()


@pytest.mark.parametrize("size", [5, 2051, 17_000])
def test_log_probabilities_are_of_the_raw_logits_whether_drawn_or_scored(size):
    cases = [each for each in random_cases(size) if expected_token(each) >= 0]
    drawn = run(cases)
    scored = run([case(each.logits, score=int(id)) for each, id in zip(cases, drawn["token"], strict=True)])
    assert scored.tobytes() == drawn.tobytes()
    logits = np.array([each.logits for each in cases], np.float64)
    exact = logits[np.arange(len(cases)), drawn["token"]] - np.logaddexp.reduce(logits, axis=1)
    assert drawn["log_probability"] == pytest.approx(exact, abs=2e-6, rel=2**-23)


@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"top_k": 3, "top_p": 0.5}, {"score": 1}])
def test_logits_that_are_not_finite_give_no_token(options):
    rows = [np.where(np.arange(301) == id, bad, 0) for bad in (np.nan, np.inf) for id in (0, 100, 300)]
    drawn = run([case(row, **options) for row in (*rows, [-np.inf] * 301, [np.nan] * 301)])
    assert (drawn["token"] == -1).all() and np.isnan(drawn["log_probability"]).all()


def test_no_token_where_none_is_left_or_an_adjustment_overflows():
    assert token([0] * 5, mask=[0] * 5) == -1
    assert token([3e38] * 5, history=[2], repetition_penalty=0.001) == -1
    assert token([0, -np.inf, 0, 0, 0], logit_bias={1: 1e300}) == -1
    assert token([0] * 5, score=5) == token([0] * 5, score=-7) == -1


def test_a_long_run_of_impossible_tokens_adds_nothing():
    (drawn,) = run([case([-np.inf] * 9000 + [1, 1], score=9001)])
    assert (drawn["token"], drawn["log_probability"]) == (9001, np.float32(np.log(0.5)))


def test_an_impossible_token_can_be_scored():
    assert run([case([0, -np.inf, 0, 0, 0], score=1)]).tolist() == [(1, -np.inf)]


@pytest.mark.parametrize("options", [{}, {"top_k": 200}, {"top_p": 0.9999}, {"min_p": 1e-3}])
def test_the_extreme_draws_are_possible_tokens(options, rng):
    logits = np.full(301, -np.inf)
    logits[40:140] = rng.random(100)
    assert token(logits, bits=0, **options) == 40
    assert token(logits, bits=2**53 - 1, **options) == 139


def test_a_seed_gives_the_bits_that_it_always_did():
    assert case([0] * 5, history=[0] * 3, seed=42).bits == 8460502637587607
    assert case([0] * 5, temperature=0).bits == 0


@pytest.mark.skipif(sys.platform != "linux", reason="it needs the C library's constants")
def test_the_callers_rounding_mode_changes_nothing():
    def cases():  # 0.7 is nearest to the float32 below it: rounded up, the biased token would win
        return [case([-9, -9, -9, 0.699999988079071, 0], logit_bias={4: 0.7}, temperature=0), *random_cases(5)]

    c, upward = ctypes.CDLL(None), 0x800 if platform.machine() == "x86_64" else 0x400000
    usual = run(cases())
    assert c.fesetround(upward) == 0
    try:
        unusual = run(cases())
    finally:
        c.fesetround(0)
    assert unusual.tobytes() == usual.tobytes()
