"""`lanewise batch`."""

import datetime
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from lanewise.cli.options import USUAL_SAMPLING, Count, Flag, Loading, Sampling, Variables, template_variables
from lanewise.cli.terminal import note, printable, progress_bar
from lanewise.engine import NUMERICS
from lanewise.engine.loading.checkpoint import read_gguf
from lanewise.engine.loading.filling import PLAIN_FLOATS
from lanewise.engine.loading.load import check_cache, main_format
from lanewise.files.adapters import adapter_files
from lanewise.integrations.batch.job import Job, Task
from lanewise.integrations.batch.lines import open_lines
from lanewise.integrations.batch.records import date_in, failure_in, numerics_in
from lanewise.integrations.batch.resuming import check_output, open_output
from lanewise.integrations.batch.tags import Setup, files_digest, tagged_tasks


def batch(
    model: str,
    prompts: Path,
    /,
    *,
    output: Annotated[Path, Parameter(alias="-o")],
    score: Flag = False,
    logprobs: Flag = False,
    system: str | None = None,
    raw: Flag = False,
    special: Flag = False,
    var: Variables = (),
    draft: str = "auto",
    batch: Count = 16,
    date: datetime.date | None = None,
    ray: Annotated[list[str] | None, Parameter(consume_multiple=True, negative=())] = None,
    workers: Count | None = None,
    sampling: Sampling = USUAL_SAMPLING,
    loading: Loading = Loading(),
) -> None:
    """Answer or score a file of prompts, in order.

    After an interruption, the same command resumes. Each line has its own draws, which follow from --seed. Here that
    is 0 by default, so a rerun gives the same file.

    Args:
        model: A .gguf file, a Hugging Face folder, or a hub name such as owner/repo:Q4_K_M.
        prompts: A JSONL file. Each line has a "prompt" or "messages", and its other fields go into its answer.
        output: The JSONL file of answers.
        score: Give the log probability of each line's "completion", or else of its whole text.
        logprobs: Also give the id and the log probability of each token that is generated or scored.
        system: A system message, for the lines that have none.
        raw: Continue each prompt, with no chat template. A model that has none always does.
        special: As --raw, and read the control tokens that a prompt spells as such.
        draft: What guesses tokens ahead: auto, lookup, a smaller model, or none. It never changes the text.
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

    options = sampling.options()
    task = Task(
        sampling=replace(options, seed=options.seed or 0),
        system=system,
        raw=raw or special,
        special=special,
        score=score,
        logprobs=logprobs,
        variables=template_variables(var),
    )
    check_output(output, prompts)
    with open_lines(prompts) as lines:
        total, source = sum(1 for _ in lines), loading.find(model)
        adapter = loading.adapter and files_digest(adapter_files(loading.adapter))
        quantize = loading.quantize or source.quantize
        cache = check_cache(loading.cache)
        setup = Setup(quantize, loading.context, loading.template, loading.pretokenizer, adapter, cache)
        tasks = tagged_tasks(lines, source.path, task, setup)
        with open_output(output, tasks) as file:
            tally = _Tally(prompts)
            for record in file.resume():
                tally.add(record)
                if (used := date_in(record)) and used != (date := date or used):
                    raise ValueError(f"{output} was begun with the date {used}: drop --date, or name another output")
            if tally.done < total:
                if tasks[file.tag] is not task:
                    note(f"{output} was begun by version 0.2, so it goes on with that version's defaults and fields")
                    loading = _without_idle_quantize(loading, source.path)
                if earlier := ", ".join(map(str, sorted(tally.numerics - {NUMERICS}))):
                    note(f"{output} has records of numerics {earlier}. It goes on with {NUMERICS}, whose bits differ")
                loaded, guesser = loading.load_with_draft(model, draft)
                job = Job(file.tag, tasks[file.tag], loaded, batch, guesser, date or datetime.date.today())
                job.check()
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


def _without_idle_quantize(loading: Loading, path: Path) -> Loading:
    """Version 0.2 took --quantize for a file that is quantised already. Its tag has it, and `load` refuses it."""
    if loading.quantize and path.is_file() and main_format(read_gguf(path)) not in PLAIN_FLOATS:
        note(f"{path} is quantised already, so it is run as it is stored")
        return replace(loading, quantize=None)
    return loading


class _Tally:
    """Counts records, and reports those of bad lines."""

    def __init__(self, prompts: Path) -> None:
        self._prompts, self.done, self.failed = prompts, 0, 0
        self.numerics = set[int]()

    def add(self, record: bytes) -> None:
        self.done += 1
        self.numerics.add(numerics_in(record))
        if failure := failure_in(record):
            self.failed += 1
            print(printable(f"{self._prompts}, {failure}"), file=sys.stderr)


def _with_progress(records: Iterable[bytes], done: int, total: int) -> Iterator[bytes]:
    with progress_bar() as progress:
        bar = progress.add_task(f"{done:,} of {total:,}", completed=done, total=total)
        for count, record in enumerate(records, done + 1):
            yield record
            progress.update(bar, description=f"{count:,} of {total:,}", completed=count, refresh=True)
