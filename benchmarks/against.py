"""Times this checkout beside another, each in a process of its own, in short alternating turns.

python benchmarks/against.py OTHER_CHECKOUT MODEL.gguf [WORK...]

With FULL_CACHE=1, the prefix cache acts as it does once it is full: it recycles pages, and asks the OS for no more.
"""

import os
import subprocess
import sys
from collections import deque
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median
from time import perf_counter, sleep

import numpy as np

ROUNDS = {"prompt": 7, "generate": 15, "generate after 4096": 15, "eight on a prefix": 7}


def hand_over(rate):
    """Returns when it is this side's turn again."""
    print(rate, flush=True)
    if not sys.stdin.readline():
        os._exit(0)


def one_sequence(model, rng, work):
    cached = rng.integers(model.vocabulary, size=4096 if work.endswith("4096") else 0).tolist()
    while True:
        prompt = cached + rng.integers(model.vocabulary, size=512 if work == "prompt" else 1).tolist()
        tokens, start = 1 if work == "prompt" else 32, perf_counter()
        deque(model.generate(prompt, max_tokens=tokens, temperature=0, draft=None), 0)
        hand_over((512 if work == "prompt" else tokens) / (perf_counter() - start))


def eight_on_a_prefix(model, rng):
    """Only the passes in which all eight generate are timed."""
    network = model._network if hasattr(model, "_network") else model._scheduler.network
    forward, starts = network.forward, []

    def watched(batch, *rest):
        counts = [len(feed.tokens) for feed in batch] if isinstance(batch, list) else [1] * len(batch.tokens)
        if counts == [1] * 8:
            starts.append(perf_counter())
        if len(starts) == 7:
            hand_over(8 * 6 / (starts[-1] - starts[0]))
            starts.clear()
        return forward(batch, *rest)

    network.forward, prefix = watched, rng.integers(model.vocabulary, size=2000).tolist()
    model.generate_many([[*prefix, token] for token in range(8)], max_tokens=1000, temperature=0, draft=None)


def serve(path, work):
    import lanewise as lw

    model, rng = lw.load(path), np.random.default_rng(0)
    model.tokenizer.stops = frozenset()  # older versions have no ignore_eos
    if os.environ.get("FULL_CACHE") and hasattr(model, "_scheduler"):
        model.generate_many([[token] for token in range(32)], max_tokens=1)  # so that the first slab is in use
        arena = model._scheduler.admission.arena
        arena.plenty = 0
        for free in arena._free.values():
            free.clear()
    if work == "eight on a prefix":
        eight_on_a_prefix(model, rng)
    else:
        one_sequence(model, rng, work)


def compare(other, path, work):
    def turn(side):
        sleep(0.02)  # the other side's workers go to sleep
        print(file=side.stdin, flush=True)
        return float(side.stdout.readline())

    with ExitStack() as stack:
        sides, pipes = [], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        for checkout in Path(__file__).parents[1], Path(other):
            command, environment = [sys.executable, __file__, "--serve", path, work], {"PYTHONPATH": f"{checkout}/src"}
            sides.append(stack.enter_context(subprocess.Popen(command, env=os.environ | environment, **pipes)))
            sides[-1].stdout.readline()  # the first turn compiles, and fills the cache
        rates = [[turn(side) for side in sides] for _ in range(ROUNDS[work])]
    (ours, theirs), ratios = map(median, zip(*rates, strict=True)), sorted(a / b for a, b in rates)
    spread = f"{ratios[len(ratios) // 4]:.3f} to {ratios[-1 - len(ratios) // 4]:.3f}"
    print(f"{Path(path).stem}, {work}: {ours:.1f} and {theirs:.1f} tokens/s; {median(ratios):.3f}x ({spread})")


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        if sys.argv[1] == "--serve":
            serve(*sys.argv[2:])
        for work in sys.argv[3:] or ROUNDS:
            compare(*sys.argv[1:3], work)
