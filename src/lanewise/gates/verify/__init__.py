"""Checks that the kernels are right, each of which is shown to be able to fail."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path

import loky

from lanewise.compiler.targets import TARGETS
from lanewise.formats import FORMATS
from lanewise.gates.peers.library import Library
from lanewise.gates.verify import disassembly, memory, mutations, parity
from lanewise.gates.verify.report import Report
from lanewise.runtime import thread_count

Job = Callable[[], list[Report]]


def _check_format(name: str, target_names: Sequence[str], seed: int, ggml: Path | None) -> list[Report]:
    format, targets = FORMATS[name], [TARGETS[target] for target in target_names]
    return [
        *parity.check(format, targets, seed, Library(ggml) if ggml else None),
        memory.check(format, targets, seed),
        disassembly.check(format, targets),
        *mutations.check(name, targets, seed),
    ]


def _check_shared(target_names: Sequence[str]) -> list[Report]:
    return [disassembly.check_shared([TARGETS[name] for name in target_names]), disassembly.refute()]


def _in_own_process(subject: str, job: Job) -> list[Report]:
    """A kernel that strays ends its process, and that must be a finding."""
    with loky.ProcessPoolExecutor(1) as process:
        try:
            return list(process.submit(job).result())
        except loky.BrokenProcessPool:
            return [
                Report(
                    "memory", subject, 1, ["a kernel crashed: it strayed from its memory, or this CPU cannot run it"]
                )
            ]


def verify(
    formats: Sequence[str], targets: Sequence[str], seed: int, ggml: Path | None = None
) -> Iterator[list[Report]]:
    """Yields the reports for each format, and those for the runtime, as they finish."""
    jobs: dict[str, Job] = {name: partial(_check_format, name, targets, seed, ggml) for name in formats}
    jobs["runtime"] = partial(_check_shared, targets)
    pool = ThreadPoolExecutor(thread_count(None))
    try:
        running = [pool.submit(_in_own_process, *job) for job in jobs.items()]
        yield from (future.result() for future in as_completed(running))
    finally:
        pool.shutdown(cancel_futures=True)
