import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import lanewise as lw
from lanewise.compiler import I64, Kernel, Pointer, Value, forever, loop
from lanewise.compiler.targets import PORTABLE
from lanewise.compiler.targets.neon import Atomics
from lanewise.gates.verify.instructions import instructions
from lanewise.gates.verify.objects import read_object
from lanewise.gates.weights import random_weights
from lanewise.runtime import Axis, Input, Plan, Step, Workspace, address, aligned_bytes, derive
from lanewise.runtime.dispatch import serve
from lanewise.runtime.plan import _runner
from lanewise.runtime.pool import Pool

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's affinity, cgroups or fork")
HEAVY = 1 << 24
SET_UP = """
import os, time, numpy as np, lanewise as lw
from lanewise.gates.weights import random_weights
w, x = lw.Matrix(*random_weights("Q4_K", 2048, 2048, np.random.default_rng(0))), np.ones((8, 2048), "f")
y = lw.linear(x, w, threads=4)
"""


@Kernel
def count_visits(target, *, begin: Value, end: Value, visits: Pointer):
    for item in loop(begin, end):
        (visits + 8 * item).atomic_update("add", 1)


@Kernel
def meet(target, *, arrived: Pointer, expected: Value):
    """Returns only when this many threads have been inside it at once."""
    arrived.atomic_update("add", 1)
    with forever() as break_if:
        break_if(arrived.reload(I64) >= expected)


@pytest.mark.parametrize("threads", [1, 2, 3, 7, 21])
def test_every_item_is_done_exactly_once(threads, rng):
    visits, expected = np.zeros(300, np.int64), np.zeros(300, np.int64)
    for _ in range(300):
        ranges = [(*sorted(rng.integers(0, 301, 2).tolist()), int(rng.integers(1, 9))) for _ in range(3)]
        steps = [Step(count_visits.bind(PORTABLE, visits=Input(0)), end, HEAVY, n, begin) for begin, end, n in ranges]
        Plan(steps, inputs=1).run(threads, address(visits))
        for begin, end, _ in ranges:
            expected[begin:end] += 1
        assert np.array_equal(visits, expected)


def test_threads_really_run_together():
    arrived = np.zeros(1, np.int64)
    Plan([Step(meet.bind(PORTABLE, arrived=address(arrived), expected=3), 30, HEAVY)]).run(3)
    assert arrived[0] >= 3


def test_the_gil_is_released():
    arrived = np.zeros(1, np.int64)
    plan = Plan([Step(meet.bind(PORTABLE, arrived=address(arrived), expected=2), 1, 1)])
    other = threading.Thread(target=plan.run, args=[1])
    other.start(), plan.run(1), other.join()
    assert arrived[0] == 2


def test_several_python_threads_may_call_at_once(rng):
    w, x = lw.Matrix(*random_weights("IQ3_S", 1000, 1024, rng)), rng.standard_normal((40, 1024), np.float32)
    expected = lw.linear(x, w, threads=1)
    with ThreadPoolExecutor(4) as callers:
        results = list(callers.map(lambda i: lw.linear(x[i % 40 :], w, threads=3), range(120)))
    assert all(np.array_equal(y, expected[i % 40 :]) for i, y in enumerate(results))


@linux_only
def test_workers_have_stack_enough_whatever_the_program_chose(python):
    code = "[lw.swiglu(np.ones((64, 2048)), w, w, threads=4) for _ in range(9)]; print(threading.stack_size())"
    least = max(1 << 16, os.sysconf("SC_THREAD_STACK_MIN"))
    assert python(f"import threading; threading.stack_size({least})" + SET_UP + code) == str(least)


def test_an_idle_pool_sleeps(python):
    used = python(SET_UP + "time.sleep(0.5); t = time.process_time(); time.sleep(1); print(time.process_time() - t)")
    assert float(used) < 0.1


@linux_only
def test_a_forked_child_gets_its_own_workers(python):
    child = "same = (lw.linear(x, w, threads=4) == y).all(); os._exit(int(same) * len(os.listdir('/proc/self/task')))"
    assert int(python(SET_UP + f"if not os.fork(): {child}\nprint(os.waitstatus_to_exitcode(os.wait()[1]))")) >= 4


@linux_only
def test_ctrl_c_stops_a_long_call_and_leaves_it_usable(python):
    code = """
import signal
many, out = np.ones((40_000, 2048), "f"), np.zeros((40_000, 2048), "f")
lw.linear(many, w, out=out); out[:] = 0
signal.signal(signal.SIGVTALRM, signal.default_int_handler); signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
try: lw.linear(many, w, out=out)
except KeyboardInterrupt: print(out[0].any(), out[-1].any(), (lw.linear(x, w) == y).all())
"""
    assert python(SET_UP + code) == "True False True"


def test_the_environment_sets_the_default(python):
    code = "from lanewise.runtime import thread_count\ntry: print(thread_count(None))\nexcept ValueError as e: print(e)"
    assert python(code, LANEWISE_THREADS="5") == "5"
    assert "LANEWISE_THREADS must be a whole number" in python(code, LANEWISE_THREADS="many")
    assert 1 <= int(python(code)) <= os.cpu_count()


def test_a_kernels_arguments_are_checked_by_name_and_kind():
    with pytest.raises(TypeError, match="meet takes arrived, expected, and was given arrived, expect"):
        meet.bind(PORTABLE, arrived=0, expect=1)
    with pytest.raises(TypeError, match="expected of meet is an integer"):
        meet.bind(PORTABLE, arrived=0, expected=1.0)
    assert meet.bind(PORTABLE, expected=2, arrived=8).arguments == [8, 2]


def test_one_plan_serves_any_shape():
    visits, count = np.zeros(100, np.int64), Axis(0)
    plan = Plan([Step(count_visits.bind(PORTABLE, visits=Input(0)), derive(min, count * 3, 100), HEAVY)], inputs=1)
    for size in 0, 5, 50:
        assert plan.run_in(Workspace(aligned_bytes, 0), 3, [address(visits)], (size,))
    assert visits.tolist() == [2] * 15 + [1] * 85


@pytest.mark.parametrize("threads", [1, 3])
def test_the_stop_word_skips_the_rest_of_a_run_and_no_more(threads):
    arrived, visits, workspace = np.zeros(1, np.int64), np.zeros(100, np.int64), Workspace(aligned_bytes, 0)
    waiting = Step(meet.bind(PORTABLE, arrived=address(arrived), expected=2), 1, 1)
    plan = Plan([waiting, Step(count_visits.bind(PORTABLE, visits=address(visits)), 100, HEAVY)])
    with ThreadPoolExecutor(1) as other:
        has_finished = other.submit(plan.run_in, workspace, threads, (), ())
        while not arrived[0]:
            pass
        workspace.stop()
        arrived[0] = 2
    assert not has_finished.result() and not visits.any()
    assert plan.run_in(workspace, threads, (), ()) and visits.all()


def test_a_step_ends_even_if_no_worker_comes():
    """With 40 ranks, some lie in neither the caller's row nor its column."""
    visits, team = np.zeros(4000, np.int64), SimpleNamespace(pool=Pool(), run=lambda _, arguments: _runner()(arguments))
    team.pool.seat_guests()
    Plan([Step(count_visits.bind(PORTABLE, visits=address(visits)), 4000, HEAVY)] * 2).run(40, team=team)
    assert (visits == 2).all()


def test_the_pool_uses_lse_atomics_on_arm():
    listing = [text for text, _ in instructions(read_object(serve.object_file(Atomics())).code, is_x86=False)]
    assert any(text.startswith("casal") for text in listing) and not any("xr " in text for text in listing)
