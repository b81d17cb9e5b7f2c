"""The structure of large models' plans for 64 threads. Nothing is timed: an item lasts as long as its `work` says."""

from collections import Counter
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

from lanewise.compiler import Kernel, Pointer, Value
from lanewise.compiler.targets import PORTABLE, choose_target
from lanewise.gates.speed.scaling.sharing import cut_into_bands, duration
from lanewise.gates.speed.scaling.weightless import BLUEPRINTS, CONTEXTS, LOADS, Weightless, shape_of
from lanewise.runtime import Plan, Step, address, value_at
from lanewise.runtime.plan import _runner
from lanewise.runtime.pool import Pool

THREADS = 64
BARRIER = 1 << 14  # as work: about 0.3 us
MIXTURE = "Qwen3-30B-A3B"
FLOORS_AT_ONE_TOKEN = {(MIXTURE, 512): 0.5, (MIXTURE, 4096): 0.7}  # where a block lasts some tens of microseconds


@Kernel
def note_band(target, *, begin: Value, end: Value, ends: Pointer):
    (ends + 8 * begin).store(end)


@cache
def recorded(name):
    model = Weightless(BLUEPRINTS[name], choose_target())
    return model, model.plan(THREADS)


def teams(name, shape, kernel):
    """Of the first block's steps with this kernel."""
    model, plan = recorded(name)
    steps = [step for step, repeats in zip(plan.steps, model.repeats(plan.steps), strict=True) if repeats > 1]
    own = (step for step in steps if step.call.name == kernel)
    return [len(cut_into_bands(step, shape, THREADS, plan.work_for_a_thread)) for step in own]


def efficiency(name, shape, serial=None):
    """With the kernel that is named `serial` on one thread."""
    (model, plan), alone, shared = recorded(name), 0, 0
    for step, repeats in zip(plan.steps, model.repeats(plan.steps), strict=True):
        ranks = cut_into_bands(step, shape, 1 if step.call.name == serial else THREADS, plan.work_for_a_thread)
        work = value_at(step.work, shape)
        times = [[len(band) * work for band in bands] for bands in ranks]
        alone += repeats * sum(map(sum, times))
        shared += repeats * duration(times, BARRIER)
    return alone / (THREADS * shared)


@pytest.mark.parametrize("threads", [1, 2, 5, 64])
def test_the_model_cuts_the_bands_that_the_dispatcher_does(threads, rng):
    team = SimpleNamespace(pool=Pool(), run=lambda _, arguments: _runner()(arguments))
    team.pool.seat_guests()
    for _ in range(200):
        begin, together = rng.integers(1, 9, 2).tolist()
        end, work = begin + int(2 ** rng.uniform(0, 11)), int(2 ** rng.uniform(8, 29))
        ends = np.zeros(end, np.int64)
        step = Step(note_band.bind(PORTABLE, ends=address(ends)), end, work, together, begin)
        plan = Plan([step])
        plan.run(threads, team=team)
        bands = [band for own in cut_into_bands(step, (), threads, plan.work_for_a_thread) for band in own]
        assert bands == [range(first, ends[first]) for first in np.flatnonzero(ends)]


def test_a_step_lasts_until_its_last_band_ends():
    assert duration([[1, 2, 3]], barrier=4) == 6
    assert duration([[5], [1], [1]], barrier=4) == 5 + 4
    assert duration([[5, 5], [1]], barrier=4) == 1 + 1 + 5 + 4  # the second thread fetches a cursor, and helps
    assert duration([[1] * 150] + [[]] * 63, barrier=0) == 10  # only a row and a column help


@pytest.mark.parametrize("name", ["Llama-3-8B", MIXTURE])
def test_two_blocks_stand_for_all(name):
    def count_steps(model):
        steps, shape, counts = model.plan(THREADS).steps, shape_of("prompt of 512", 4096), Counter()
        for step, repeats in zip(steps, model.repeats(steps), strict=True):
            counts[step.call.address, value_at(step.end, shape), value_at(step.work, shape)] += repeats
        return counts

    blueprint = BLUEPRINTS[name]._replace(blocks=4)
    assert count_steps(Weightless(blueprint, choose_target())) == count_steps(Weightless(blueprint, choose_target(), 4))


@pytest.mark.parametrize("name", BLUEPRINTS)
@pytest.mark.parametrize("load", LOADS)
def test_the_work_is_spread_over_64_threads(name, load):
    for context in CONTEXTS:
        floor = FLOORS_AT_ONE_TOKEN.get((name, context), 0.8) if load == "1 token" else 0.8
        assert efficiency(name, shape_of(load, context)) >= floor, context


@pytest.mark.parametrize("name", BLUEPRINTS)
@pytest.mark.parametrize("load", LOADS)
def test_attention_has_every_thread(name, load):
    for context in CONTEXTS:
        assert teams(name, shape_of(load, context), "attend") == [THREADS]


def test_a_router_is_shared_as_far_as_its_rows_go():
    one, many = (teams(MIXTURE, shape_of(load, 512), "project")[1] for load in ("1 token", "16 sequences"))
    assert one == BLUEPRINTS[MIXTURE].experts // choose_target().lanes
    assert many == min(4 * one, THREADS)


def test_the_model_shows_serial_steps():
    assert efficiency("Llama-3-70B", shape_of("prompt of 512", 32_768), serial="attend") < 0.05
    batch = shape_of("16 sequences", 512)
    assert efficiency(MIXTURE, batch, serial="prepare_tiles") < efficiency(MIXTURE, batch) - 0.05
