"""`lanewise verify`."""

import secrets
import sys
from pathlib import Path
from time import perf_counter
from typing import Annotated

from cyclopts import Parameter, validators

from lanewise.cli.options import Repeatable
from lanewise.cli.terminal import console, print_table, progress_bar
from lanewise.compiler.targets import choose_target, usable_targets
from lanewise.formats import FORMATS, find_format
from lanewise.gates import verify as gates
from lanewise.gates.peers.library import library_files
from lanewise.gates.verify.report import Report

_FAILURES_SHOWN = 5  # of each check


def verify(
    *,
    format: Annotated[tuple[str, ...], Repeatable] = (),
    target: Annotated[tuple[str, ...], Repeatable] = (),
    ggml: Path | None = None,
    seed: Annotated[int | None, Parameter(validator=validators.Number(gte=0))] = None,
) -> None:
    """Check the kernels on this CPU: parity, memory, mutations and disassembly. Exits with 1 if any fails.

    Args:
        format: Only this format. Repeatable.
        target: Only this target. Repeatable. By default, all that this CPU can run.
        ggml: A folder with llama.cpp's libggml, whose reference code is then a second oracle.
        seed: Repeats an earlier run's weights and order of cases.
    """
    formats = [find_format(name).name for name in dict.fromkeys(format or FORMATS)]
    targets = [each.name for each in [*map(choose_target, dict.fromkeys(target))] or usable_targets()]
    if ggml:
        library_files(ggml)
    seed, start, say = secrets.randbelow(1 << 32) if seed is None else seed, perf_counter(), console().print
    say(f"Seed {seed}. Targets: {', '.join(targets)}.")

    reports: list[Report] = []
    with progress_bar() as progress:
        task = progress.add_task("Checking", total=len(formats) + 1)
        for finished in gates.verify(formats, targets, seed, ggml):
            reports += finished
            progress.update(task, advance=1, refresh=True)
    reports.sort(key=lambda report: (report.check, report.subject))
    rows = [(r.check, r.subject, "FAILED" if r.failures else "passed", r.detail, f"{r.cases:,}") for r in reports]
    print_table(["check", "of", "result", "", "cases"], rows, text_columns=4)
    for report in reports:
        for failure in report.failures[:_FAILURES_SHOWN]:
            say(f"{report.check} of {report.subject}: {failure}")
    cases, failures = sum(report.cases for report in reports), sum(len(report.failures) for report in reports)
    say(f"{cases:,} cases in {perf_counter() - start:.0f} s, and {failures or 'none'} failed.")
    sys.exit(1 if failures else 0)
