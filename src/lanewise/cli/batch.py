"""`lanewise batch`."""

import datetime
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from lanewise.cli.options import Count, Flag, Loading, Sampling
from lanewise.cli.terminal import printable, progress_bar
from lanewise.engine.generation.options import Options
from lanewise.integrations.batch.job import Job, Task
from lanewise.integrations.batch.lines import open_lines
from lanewise.integrations.batch.records import date_in, failure_in
from lanewise.integrations.batch.resuming import check_output, open_output
from lanewise.integrations.batch.tags import tag_of


def batch(
    model: str,
    prompts: Path,
    /,
    *,
    output: Annotated[Path, Parameter(alias="-o")],
    score: Flag = False,
    system: str | None = None,
    raw: Flag = False,
    draft: str | None = None,
    batch: Count = 16,
    date: datetime.date | None = None,
    ray: Annotated[list[str] | None, Parameter(consume_multiple=True, negative=())] = None,
    workers: Count | None = None,
    sampling: Sampling = Options(),
    loading: Loading = Loading(),
) -> None:
    """Answer or score a file of prompts, in order. After an interruption, the same command resumes.

    Each line has its own draws, which follow from --seed. Here that is 0 by default, so a rerun gives the same file.

    Args:
        model: A .gguf file, a Hugging Face folder, or a hub name such as owner/repo:Q4_K_M.
        prompts: A JSONL file. Each line has a "prompt" or "messages", and its other fields go into its answer.
        output: The JSONL file of answers.
        score: Give the log probability of each line's "completion", or else of its whole text.
        system: A system message, for the lines that have none.
        raw: Continue each prompt, with no chat template. A model that has none always does.
        draft: "lookup", or a smaller model, to guess tokens ahead. It changes the speed, and never the text.
        batch: The most replies that a model generates at once. It changes the speed, and never the text.
        date: Such as 2025-01-31, for a chat template that asks. By default, today, or a resumed job's own.
        ray: Run on Ray Data, on the cluster at the address that follows. With none, start a local cluster.
        workers: With --ray, how many copies of the model run. By default, one on each node.
    """
    if ray is None and workers:
        raise ValueError("--workers needs --ray")
    if ray is not None:
        if len(ray) > 1:
            raise ValueError(f"--ray takes one address or none, not {len(ray)}")
        if loading.layout:
            raise ValueError("--layout cannot go with --ray, where each worker takes the fastest that fits")
        from lanewise.integrations.batch.on_ray import answer_on_ray

    task = Task(sampling=replace(sampling, seed=sampling.seed or 0), system=system, raw=raw, score=score)
    check_output(output, prompts)
    with open_lines(prompts) as lines:
        total, tag = sum(1 for _ in lines), tag_of(lines, model, task, loading.quantize, loading.context)
        with open_output(output, tag) as file:
            tally = _Tally(prompts)
            for record in file.resume():
                tally.add(record)
                if (used := date_in(record)) and used != (date := date or used):
                    raise ValueError(f"{output} was begun with the date {used}: drop --date, or name another output")
            if tally.done < total:
                job = Job(tag, task, loading.load(model), batch, loading.draft(draft), date or datetime.date.today())
                rest = islice(lines, tally.done, None)
                if ray is None:
                    records = job.answer(rest)
                else:
                    records = answer_on_ray(job, rest, ray[0] if ray else "local", workers, loading.threads)
                for record in _with_progress(records, tally.done, total):
                    file.add(record)
                    tally.add(record)
    if tally.failed:
        raise ValueError(f'{tally.failed:,} of {total:,} lines failed: each has an "error" in {output}')


class _Tally:
    """Counts records, and reports those of bad lines."""

    def __init__(self, prompts: Path) -> None:
        self._prompts, self.done, self.failed = prompts, 0, 0

    def add(self, record: bytes) -> None:
        self.done += 1
        if failure := failure_in(record):
            self.failed += 1
            print(printable(f"{self._prompts}, {failure}"), file=sys.stderr)


def _with_progress(records: Iterable[bytes], done: int, total: int) -> Iterator[bytes]:
    with progress_bar() as progress:
        bar = progress.add_task(f"{done:,} of {total:,}", completed=done, total=total)
        for count, record in enumerate(records, done + 1):
            yield record
            progress.update(bar, description=f"{count:,} of {total:,}", completed=count, refresh=True)
