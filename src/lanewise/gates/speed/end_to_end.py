"""Times a whole model through `generate`, in turns with each peer's `llama-bench`."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np

from lanewise.engine.model import Model
from lanewise.gates.peers.llama_bench import LlamaBench, Task


@dataclass
class PeerRate:
    name: str
    setting: str  # its fastest
    tokens_per_second: float


@dataclass
class Rates:
    work: str
    tokens_per_second: float
    peers: list[PeerRate]
    ratio: float | None  # ours over the fastest peer's


def _our_rate(model: Model, task: Task, rng: np.random.Generator) -> float:
    """A new random prompt each time, so that no cached start is used."""
    prompt = rng.integers(model.vocabulary, size=task.depth + 1 if task.generating else task.tokens).tolist()
    if task.depth:
        deque(model.generate(prompt, max_tokens=1), 0)  # the next call finds all but the last token cached
    start = perf_counter()
    most = task.tokens if task.generating else 1
    deque(model.generate(prompt, draft=None, max_tokens=most, temperature=0, ignore_eos=True), 0)
    return task.tokens / (perf_counter() - start)


def measure(
    model: Model, file: Path, task: Task, peers: Sequence[LlamaBench], rounds: int, tick: Callable[[], object]
) -> Rates:
    """Each side's best round. In the first, a peer tries all its settings; after that, only the fastest."""
    ours, theirs, rng = 0.0, [dict[str, float]() for _ in peers], np.random.default_rng(0)
    _our_rate(model, task._replace(depth=0, tokens=min(task.tokens, 512)), rng)  # compiles the kernels
    for _ in range(rounds):
        ours = max(ours, _our_rate(model, task, rng))
        for peer, rates in zip(peers, theirs, strict=True):
            rate = partial(peer.rate, file, model.threads, task)
            for setting in [max(rates, key=rates.__getitem__)] if rates else peer.settings:
                rates[setting] = max(rates.get(setting, 0), rate(setting))
        tick()
    best = [PeerRate(p.name, *max(rates.items(), key=lambda r: r[1])) for p, rates in zip(peers, theirs, strict=True)]
    work = f"generate {task.tokens} after {task.depth}" if task.generating else f"prompt of {task.tokens}"
    return Rates(work, ours, best, ours / max(each.tokens_per_second for each in best) if best else None)
