"""A job on Ray Data. The model and the lines travel through Ray, so workers need none of the files."""

import json
import logging
import re
from collections.abc import Generator, Iterable, Iterator
from math import ceil
from typing import Any

from lanewise.integrations.batch.cluster import connected
from lanewise.integrations.batch.job import Job
from lanewise.integrations.batch.lines import Line, windows
from lanewise.integrations.extras import needing
from lanewise.runtime import thread_count

with needing("ray"):
    import ray.data

_WINDOW_BYTES = 64 << 20  # each is a dataset, for which the workers start afresh
_BATCHES_IN_A_BLOCK = 4
_ERROR_LINE = re.compile(r"[\w.]+Error: ")


def answer_on_ray(
    job: Job, lines: Iterable[Line], address: str, workers: int | None = None, threads: int | None = None
) -> Generator[bytes]:
    """What `job.answer(lines)` gives."""
    try:
        with connected(address, max(thread_count(None), (workers or 1) * (threads or 1))):
            cpus = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
            workers, threads = share_out([count for count in cpus if count], workers, threads)
            _configure(ray.data.DataContext.get_current())
            shipped = ray.put(job)
            for window in windows(lines, _WINDOW_BYTES):
                size = min(_BATCHES_IN_A_BLOCK * job.batch, ceil(len(window) / workers))
                yield from _answer(shipped, window, size, workers, threads)
    except ray.exceptions.RayError as error:
        report = str(error).strip().splitlines()  # tracebacks, and then Ray's advice
        cause = next(filter(_ERROR_LINE.match, report), report[-1])
        raise OSError(f"the job failed on Ray, and the same command resumes it: {cause}") from error


def share_out(cpus: list[int], workers: int | None, threads: int | None) -> tuple[int, int]:
    """How many workers, of how many threads, for nodes with these CPUs. By default each node has one."""
    if not cpus:
        raise ValueError("the Ray cluster has no CPUs")
    threads = threads or max(min(cpus) // ceil((workers or 1) / len(cpus)), 1)
    room = sum(count // threads for count in cpus)
    if (workers or 1) > room:
        raise ValueError(f"the Ray cluster has room for {room} workers of {threads} threads, not for {workers or 1}")
    return workers or room, threads


def _configure(context: ray.data.DataContext) -> None:
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    context.issue_detectors_config.detectors = []  # they take a long reply for a hang, and ask the dashboard about it
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)


def _answer(shipped: Any, window: list[Line], size: int, workers: int, threads: int) -> Iterator[bytes]:
    blocks = [{"lines": json.dumps(window[start : start + size])} for start in range(0, len(window), size)]
    answers = ray.data.from_items(blocks, override_num_blocks=len(blocks)).map(
        Worker,
        fn_constructor_args=[shipped],
        compute=ray.data.ActorPoolStrategy(size=min(workers, len(blocks))),
        num_cpus=threads,
        runtime_env={"env_vars": {"LANEWISE_THREADS": str(threads)}},
    )
    # Fetching ahead would hold finished blocks back from the file.
    for batch in answers.iter_batches(batch_size=None, prefetch_batches=0):
        for text, shortage in zip(batch["records"], batch["shortage"], strict=True):
            yield from text.encode().splitlines(keepends=True)
            if shortage:
                raise MemoryError(shortage)


class Worker:
    def __init__(self, shipped: Any) -> None:
        self._job: Job = ray.get(shipped)

    def __call__(self, block: dict[str, str]) -> dict[str, str]:
        """A lack of memory is returned, so that the records before it are kept."""
        lines, records, shortage = [Line(*each) for each in json.loads(block["lines"])], bytearray(), ""
        try:
            for record in self._job.answer(lines):
                records += record
        except MemoryError as error:
            shortage = str(error) or "a worker ran out of memory"
        return {"records": records.decode(), "shortage": shortage}
