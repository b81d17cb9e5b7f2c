"""How many guesses a pass takes. That they never change a reply is for test_scheduler.py."""

import numpy as np
import pytest

import lanewise as lw
from lanewise.engine.scheduling.guessing.costs import PassCosts
from lanewise.engine.scheduling.guessing.lookup import Lookup

OBSERVE = PassCosts.observe  # which the tests' own fixture replaces


def guesses(lookup, tokens, most=4):
    lookup.start(list(tokens), None, most, lambda _: 0)
    return [guess.token for guess in lookup.guesses]


def test_lookup_follows_the_longest_match_and_then_the_latest():
    assert guesses(Lookup(), [1, 2, 3, 4, 5, 9, 2, 7, 1, 2]) == [3, 4, 5, 9]
    assert guesses(Lookup(), [2, 3, 2, 4, 8, 2], 2) == [4, 8]
    assert guesses(Lookup(), [5, 6, 5]) == [6, 5, 6, 5]
    assert guesses(Lookup(), [1, 2, 3]) == guesses(Lookup(), [1]) == []


def test_a_draft_learns_from_guesses_that_were_not_used(rng):
    noise, cycle = rng.integers(0, 9, 300).tolist(), [*range(20)] * 15
    chances = []
    for text in noise, cycle:
        lookup = Lookup()
        for length in range(1, len(text)):
            guesses(lookup, text[:length])
        chances.append(lookup.guesses[0].chance)
    assert chances[0] < 0.3 and chances[1] > 0.95


@pytest.mark.parametrize("share", [0.05, 0.6])
def test_costs_are_learnt_through_drift_noise_and_stalls(share, rng):
    costs = PassCosts(0.2)
    for index in range(2000):
        count, speed = int(rng.choice([0, 0, 1, 3])), 1 + 0.3 * np.sin(index / 100)
        stall = 50 if index % 97 == 0 else 1
        OBSERVE(costs, 1, count, 0.02 * speed * (1 + share * count) * stall * rng.uniform(0.95, 1.05))
    assert [costs.relative(1, count) for count in (1, 3)] == pytest.approx([1 + share, 1 + 3 * share], rel=0.08)


def test_it_guesses_by_default_and_less_as_guesses_cost_more(tiny_file, passes):
    def guessed(share, copies=1, **options):
        model = lw.load(tiny_file("llama"))
        model._scheduler.costs = PassCosts(share)
        passes.clear()
        prompts = [[token, *[5, 6, 7, 8] * 3] for token in range(copies)]
        model.generate_many(prompts, max_tokens=100, ignore_eos=True, batch=copies, **options)
        return sum(chunk.guessed for chunks in passes for chunk in chunks) / copies

    assert guessed(0.02) > guessed(0.3) > guessed(1.0) == guessed(0.02, draft=None) == 0
    assert guessed(0.3, copies=32) < guessed(0.3) / 2


def test_a_draft_model_that_is_seldom_right_is_seldom_run(tiny_file):
    model, draft = lw.load(tiny_file("llama")), lw.load(tiny_file("qwen3"))
    assert len(model.generate([1], max_tokens=400, ignore_eos=True, draft=draft).tokens) == 400
    assert draft.status.passes < 100
