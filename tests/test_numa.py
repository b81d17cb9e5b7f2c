"""Memory nodes, on mocked topologies. The pool is made once in a process, so each test that needs it has its own."""

import json
import mmap
import os
import re
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import lanewise as lw
from lanewise.engine.loading import storage
from lanewise.gates.weights import random_weights
from lanewise.ops import packing
from lanewise.ops.mixture import _Slots
from lanewise.ops.precisions import choose_precision
from lanewise.ops.projection import Factor, Section, record_projection
from lanewise.runtime import Input, Plan, Recording, Workspace, address, aligned_bytes, numa, owner
from lanewise.runtime.machine import CpuGroup

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only there are threads pinned")
ROWS, COLS, EXPERTS = 16 * 4 * 12, 256, 3


def in_process(python, topology, code):
    """`topology` has each node's CPUs, and `result` is what the code gives."""
    return json.loads(
        python(f"""
import hashlib, json, os, lanewise as lw
from lanewise.runtime import numa
from lanewise.runtime.machine import CpuGroup
numa.memory_nodes = lambda: [CpuGroup(id, tuple(cpus)) for id, cpus in enumerate({topology})]
{code}
print(json.dumps(result))""")
    )


@pytest.fixture
def cpus():
    if len(allowed := sorted(os.sched_getaffinity(0))) < 2:
        pytest.skip("it needs two CPUs")
    return allowed


@pytest.mark.parametrize("shape", ["two", "one", "uneven"])
def test_workers_are_pinned_only_to_several_even_nodes(python, tiny_file, cpus, shape):
    a, b = cpus[:2]
    topology = {"two": [[a], [b]], "one": [[a]], "uneven": [[a], [a, b]]}[shape]
    code = f"""
path = {str(tiny_file("llama"))!r}
lw.load(path, threads=1)
before = set(os.listdir("/proc/self/task"))
model = lw.load(path, threads=5)
workers = sorted(map(int, set(os.listdir("/proc/self/task")) - before))
result = [sorted(os.sched_getaffinity(thread)) for thread in (0, *workers)]"""
    caller, *workers = in_process(python, topology, code)
    assert caller == cpus
    assert sorted(workers) == ([[a], [a], [b], [b]] if shape == "two" else [cpus] * 4)


def test_the_same_bits_on_any_number_of_nodes(python, tiny_file, cpus):
    code = f"""
result = [len(numa.nodes())]
for path in {[str(tiny_file(name, "Q8_0")) for name in ("wide", "qwen3moe")]}:
    model = lw.load(path, threads=6)
    result.append(hashlib.sha256(model.logits(list(range(150)))).hexdigest())
    result.append(model.generate("Hello", max_tokens=8, ignore_eos=True).logprobs)"""
    results = [in_process(python, [[cpus[node % 2]] for node in range(count)], code) for count in (1, 2, 3, 4)]
    assert [each[0] for each in results] == [0, 2, 3, 4]
    assert all(each[1:] == results[0][1:] for each in results)


@pytest.fixture(params=[2, 3, 4])
def nodes(request, monkeypatch):
    lw.linear(np.ones(32), lw.quantize(np.ones((1, 32)), "Q8_0"), threads=4)  # so that the pool is made as it was
    monkeypatch.setattr(numa, "nodes", lambda: [CpuGroup(0, tuple(os.sched_getaffinity(0)))] * request.param)
    return request.param


def share_of(step, node, nodes):
    """The step, with only the items that a node's threads are dealt."""
    return step._replace(begin=step.end * node // nodes, end=step.end * (node + 1) // nodes)


@pytest.mark.parametrize(("format", "layout"), [("Q8_0", "compact"), ("F32", "compact"), ("IQ3_S", "expanded")])
@pytest.mark.parametrize("most_rows", [ROWS // 4, 2 * ROWS])
@pytest.mark.parametrize("tokens", [1, 100])
def test_a_node_packs_the_rows_that_it_multiplies(nodes, monkeypatch, rng, format, layout, most_rows, tokens):
    """Only one node's items are run, of both: and what it multiplies is all there, and is all that it has written."""
    raw = random_weights(format, EXPERTS * ROWS, COLS, rng).raw.reshape(EXPERTS, ROWS, -1)
    whole, partly = (lw.Matrix(raw, format, layout) for _ in range(2))
    x, stack = rng.standard_normal((tokens, COLS), np.float32), partly._stack
    for node in range(nodes):
        for panels in stack:
            panels.memory[:] = 0
        with monkeypatch.context() as patch:
            patch.setattr(packing, "Plan", lambda steps: Plan([share_of(steps[0], node, nodes)]))
            for batch in packing.batches(stack, 4, most_rows):
                packing.pack_batch(stack, batch, [raw[piece] for piece in batch], 1)
        packed = (partly.dequantize() == whole.dequantize()).all(axis=2)
        assert packed.sum() == EXPERTS * ROWS // nodes
        assert np.array_equal(rows_in_projection(whole, x, node, nodes), packed)
        assert np.array_equal(rows_in_mixture(whole, x, node, nodes), packed)


def rows_in_projection(matrix, x, node, nodes):
    """Each matrix of the stack is a section of one step."""
    recording, out = Recording(threads=4, nodes=nodes), np.full((len(x), EXPERTS, ROWS), np.nan, np.float32)
    sections = [Section([Factor(w, choose_precision(w))], w.all_rows) for w in matrix._stack]
    record_projection(recording, sections, Input(0), len(x), Input(1))
    recording._steps[-1] = share_of(recording._steps[-1], node, nodes)
    recording.plan(2).run(1, address(x), address(out))
    return ~np.isnan(out).all(axis=0)


def rows_in_mixture(matrix, x, node, nodes):
    """Every token uses every expert."""
    recording, ids = Recording(threads=4, nodes=nodes), np.tile(np.arange(EXPERTS), (len(x), 1))
    slots = _Slots(recording, matrix._unscaled, len(x), EXPERTS, Input(1))
    results = slots.multiply([matrix._unscaled], partial(slots.prepare_tokens, Input(0)))
    recording._steps[-1] = share_of(recording._steps[-1], node, nodes)
    plan = recording.plan(2)
    workspace = Workspace(aligned_bytes, plan.workspace_size)
    memory = workspace._memory[-plan.workspace_size :]
    memory[:] = 0xFF  # NaNs
    plan.run_in(workspace, 1, (address(x), address(ids)), ())
    out = memory[results.offset :][: 4 * ids.size * ROWS].view(np.float32).reshape(EXPERTS, len(x), ROWS)
    return ~np.isnan(out).all(axis=1)


def mapping_at(place):
    """The fields that /proc has for the mapping with this address."""
    for entry in re.split(r"\n(?=[0-9a-f]+-)", Path("/proc/self/smaps").read_text()):
        start, stop = (int(each, 16) for each in entry.split()[0].split("-"))
        if start <= place < stop:
            return dict(re.findall(r"(\w+): +(.*)", entry))


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="there are no huge pages")
@pytest.mark.parametrize(("threads", "share", "flag"), [(1, 1 << 25, "hg"), (4, 1 << 25, "nh"), (4, 1, "hg")])
def test_small_shares_get_small_pages_and_none_is_touched_early(nodes, tiny_file, monkeypatch, threads, share, flag):
    def fill(matrices, threads):
        weights = owner(matrices[0].stack[0].memory)
        with open("/proc/self/pagemap", "rb") as pages:
            pages.seek(matrices[0].stack[0].body // mmap.PAGESIZE * 8)
            is_present = np.frombuffer(pages.read(len(weights) // mmap.PAGESIZE * 8), np.uint64) >> 63
        seen.append((is_present.any(), flag in mapping_at(matrices[3].stack[0].body)["VmFlags"].split()))

    seen = []
    monkeypatch.setattr(storage, "fill", fill)
    monkeypatch.setattr(storage, "_SHARE_FOR_HUGE_PAGES", share)
    lw.load(tiny_file("wide"), threads=threads)
    assert seen == [(False, True)]
