"""A peer's own benchmark of a whole model: the `llama-bench` of llama.cpp or of ik_llama.cpp."""

import json
import os
import shutil
import subprocess
from itertools import product
from pathlib import Path
from typing import NamedTuple

# Our weights are in huge pages, so a peer reads its own, unmapped, into memory that malloc treats likewise.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


class Task(NamedTuple):
    """A prompt into an empty context; or tokens generated after `depth` others."""

    generating: bool
    tokens: int
    depth: int = 0


class LlamaBench:
    def __init__(self, folder: Path) -> None:
        if not (program := shutil.which("llama-bench", path=folder)):
            raise ValueError(f"{folder} has no llama-bench program")
        self._program = program
        self._is_ik = "--run-time-repack" in subprocess.run([program, "-h"], capture_output=True, text=True).stdout
        self.name = "ik_llama.cpp" if self._is_ik else "llama.cpp"
        repack = "-rtr" if self._is_ik else "--repack"
        self.settings = [f"-fa {flash} {repack} {repacked}" for flash, repacked in product("10", repeat=2)]

    def rate(self, model: Path, threads: int, task: Task, setting: str) -> float:
        """Tokens a second, after its own warm-up."""
        if not task.generating:
            test = f"-p {task.tokens} -n 0"
        elif task.depth and self._is_ik:
            test = f"-p 0 -n 0 -gp {task.depth},{task.tokens}"
        else:
            test = f"-p 0 -n {task.tokens}" + f" -d {task.depth}" * bool(task.depth)
        unmapped = "-mmp 0" if self._is_ik else "-lm none"
        options = f"-t {threads} -r 1 -o json {unmapped} {test} {setting}".split()
        done = subprocess.run([self._program, "-m", model, *options], capture_output=True, env=os.environ | HUGE_PAGES)
        if done.returncode:
            raise ValueError(f"{self._program} failed: {done.stderr.decode(errors='replace')[-300:]}")
        return float(json.loads(done.stdout[done.stdout.index(b"[\n") :])[0]["avg_ts"])
