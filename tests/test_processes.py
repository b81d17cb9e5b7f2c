"""Whole models under fork, spawn, exit, Ctrl-C, too many threads and too little memory."""

import sys

import pytest
import tiny

import lanewise as lw
from lanewise.runtime import pool

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's fork, affinity or limits")


@pytest.fixture(scope="module")
def set_up(tmp_path_factory):
    """Code that loads a model with a long context, and wide enough for its steps to be shared among threads."""
    architecture, metadata, tensors = tiny.gguf_parts("wide")
    metadata["llama.context_length"] = 1 << 30
    path = tiny.write_gguf(tmp_path_factory.mktemp("long") / "m.gguf", architecture, metadata, tensors)
    return f"""
import os, signal, threading, numpy as np, lanewise as lw
path, prompt = {str(path)!r}, list(range(100))
model = lw.load(path, threads=3)
def reply(): return "".join(model.generate(prompt, max_tokens=20))
def busy():
    while True: reply(), model.logits(prompt)
logits, text = model.logits(prompt), reply()
def works(): return np.array_equal(model.logits(prompt), logits) and reply() == text and text != ""
"""


@linux_only
def test_forks_while_another_thread_generates_and_one_is_under_way(python, set_up):
    code = """
stream = model.generate(prompt, max_tokens=20)
first, ends = next(stream), []
threading.Thread(target=busy, daemon=True).start()
for _ in range(4):
    if not os.fork(): os._exit(7 if first + "".join(stream) == text and works() else 1)
    ends.append(os.waitstatus_to_exitcode(os.wait()[1]))
print(set(ends), first + "".join(stream) == text)
"""
    assert python(set_up + code) == "{7} True"


@pytest.mark.parametrize("method", ["spawn", pytest.param("forkserver", marks=linux_only)])
def test_a_model_goes_to_new_processes(python, set_up, method):
    code = f"""
import multiprocessing
with multiprocessing.get_context({method!r}).Pool(2) as pool:
    print([np.array_equal(each, logits) for each in pool.map(model.logits, [prompt] * 2)])
"""
    assert python(set_up + code) == "[True, True]"


def test_exit_with_generators_and_threads_under_way(python, set_up):
    code = """
import atexit
next(stream := model.generate(prompt, max_tokens=99))
for _ in range(3): threading.Thread(target=busy, daemon=True).start()
atexit.register(lambda: print(works()))
"""
    assert python(set_up + code) == "True"


def test_a_real_ctrl_c_during_a_long_prompt(python, set_up):
    """The prompt would take hours, so the signal cannot come too late."""
    code = """
signal.signal(signal.SIGINT, signal.default_int_handler)
for delay in 0.01, 0.3, 0.6:
    try:
        threading.Timer(delay, signal.raise_signal, [signal.SIGINT]).start()
        next(model.generate(prompt * 5000))
    except KeyboardInterrupt: print(works(), end=" ")
"""
    assert python(set_up + code) == "True True True"


def test_ctrl_c_at_any_line_leaves_the_model_working(tiny_file):
    model, prompts = lw.load(tiny_file("mixtral")), ([1, 2, 3] * 2, [1, 2, 4] * 22)

    def reply(prompt):
        return "".join(model.generate(prompt, max_tokens=3, draft="lookup"))

    def trace(frame, event, about):
        nonlocal left
        if event == "exception" and about[0] is GeneratorExit:  # it is being collected, so Python would only print it
            frame.f_trace_lines = False
        left -= event == "line"
        if left < 0:
            raise KeyboardInterrupt
        return trace if "lanewise" in frame.f_code.co_filename and frame.f_code.co_name != "<genexpr>" else None

    expected, before = [*map(reply, prompts)], sys.gettrace()
    for lines in range(0, 10**6, 7):
        model._scheduler._start_afresh()
        reply(prompts[0])
        left = lines
        try:
            sys.settrace(trace)
            reply(prompts[1])
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(before)
        assert reply(prompts[lines % 2]) == expected[lines % 2]
    assert lines > 200


def test_ctrl_c_as_a_worker_starts_does_not_give_its_seat_away(monkeypatch):
    seats = []

    def start(serve, seat):
        seats.append(seat)
        if len(seats) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(pool, "_start_thread", start)
    with pytest.raises(KeyboardInterrupt):
        (own := pool.Pool()).grow(3)
    assert own.grow(3) == 3
    assert len(set(seats)) == len(seats) == 2


@linux_only
def test_far_more_threads_than_cores_and_then_none_to_be_had(python, set_up):
    code = """
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
model = lw.load(path, threads=32)
print(works(), end=" ")
lw.runtime.pool._start_thread = lambda *_: -1
model = lw.load(path, threads=64)
print(works())
"""
    assert python(set_up + code) == "True True"


@linux_only
def test_running_out_of_memory_is_a_memory_error(python, set_up):
    code = """
import psutil, resource
large = path + ".large"
with open(large, "wb") as file: file.truncate(1 << 30)
many, w = prompt * 5000, lw.quantize(np.ones((4096, 32)), "Q8_0")
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (150 << 20), -1))
for action in (
    lambda: model.logits(many),
    lambda: next(model.generate(many)),
    lambda: lw.linear(np.ones((20000, 32), "f"), w),
    lambda: lw.load(large),
    lambda: [lw.load(path) for _ in range(999)],
):
    try: action()
    except MemoryError: print("caught", end=" ")
print(works())
"""
    assert python(set_up + code) == "caught " * 5 + "True"


def test_dropped_models_leave_no_words_behind(python, tiny_file):
    grown = python(f"""
import itertools, psutil, lanewise as lw
text, held = " ".join(map("".join, itertools.product("abcdefghij", repeat=4))), []
for _ in range(40):
    lw.load({str(tiny_file("llama"))!r}).tokenize(text)
    held.append(psutil.Process().memory_info().rss)
print(held[-1] - held[9])
""")
    assert int(grown) < 15 << 20
