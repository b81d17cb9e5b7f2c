import numpy as np
import pytest

from lanewise.compiler.targets import choose_target
from lanewise.kernels.router import Routing, choose_experts
from lanewise.runtime import Plan, Step, address


def choose(logits, k):
    tokens, experts = logits.shape
    ids, weights = np.empty((tokens, k), np.int64), np.empty((tokens, k), np.float32)
    places = {"logits": address(logits), "ids": address(ids), "weights": address(weights)}
    Plan(
        [
            Step(
                choose_experts.bind(choose_target(), Routing(experts, False), biases=0, scale=1, k=k, **places),
                tokens,
                1,
            )
        ]
    ).run(1)
    return ids, weights


@pytest.mark.parametrize("experts", [5, 37, 128])
def test_the_likeliest_come_first_and_then_the_lower_ids(experts, rng):
    logits = rng.integers(-6, 6, (50, experts)).astype(np.float32)
    ids, weights = choose(logits, 5)
    assert np.array_equal(ids, np.argsort(-logits, kind="stable")[:, :5])
    softmax = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    assert np.allclose(weights, np.take_along_axis(softmax, ids, axis=1), rtol=1e-5)


def test_ids_are_in_range_whatever_the_logits():
    logits = np.array([[value] * 37 for value in (np.nan, -np.nan, np.inf, -np.inf)], np.float32)
    ids, weights = choose(logits, 8)
    assert ((ids >= 0) & (ids < 37)).all() and np.isnan(weights).all()
