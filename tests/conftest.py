import functools
import io
import os
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest

import lanewise as lw
from lanewise.cli import main
from lanewise.compiler.targets import usable_targets
from lanewise.engine.scheduling.scheduler import Scheduler
from lanewise.gates.speed import bench, timing
from lanewise.gates.weights import SAMPLE


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        metafunc.parametrize("target", [target.name for target in usable_targets() if not target.gathers])


@pytest.fixture(autouse=True)
def _guesses_do_not_depend_on_the_clock(monkeypatch):
    monkeypatch.setattr("lanewise.engine.scheduling.scheduler.PassCosts.observe", lambda *_: None)


@pytest.fixture
def rng():
    return np.random.default_rng(2027)


@pytest.fixture(scope="session")
def sample():
    return lw.open_gguf(SAMPLE)


@pytest.fixture
def python():
    """Runs code in a new interpreter, and returns what it printed."""

    def run(code, **environment):
        inherited = {k: v for k, v in os.environ.items() if k not in ("LANEWISE_THREADS", "LANEWISE_TARGET")}
        done = subprocess.run(
            [sys.executable, "-c", code], env=inherited | environment, capture_output=True, text=True, timeout=120
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run


@pytest.fixture(scope="session")
def tiny_file(tmp_path_factory):
    """The GGUF file of one of the tiny models."""
    import tiny

    @functools.cache
    def write(name, format=None):
        path = tmp_path_factory.mktemp("tiny") / f"{name}.gguf"
        return tiny.write_gguf(path, *tiny.gguf_parts(name), formats=lambda _: format)

    return write


@pytest.fixture
def changed(tmp_path):
    """A tiny model's file, with some settings, tensors and other metadata replaced. None removes one."""
    import tiny

    def write(settings={}, tensors={}, name="llama", architecture=None, metadata={}, **options):  # noqa: B006
        own, usual, stored = tiny.gguf_parts(name)
        metadata = usual | metadata | {f"{own}.{key}": value for key, value in settings.items()}
        kept = (
            {key: value for key, value in each.items() if value is not None} for each in (metadata, stored | tensors)
        )
        return tiny.write_gguf(tmp_path / "modèle 模型.gguf", architecture or own, *kept, **options)

    return write


@pytest.fixture
def model(tiny_file):
    return lw.load(tiny_file("llama", "Q8_0"))


class Fed(NamedTuple):
    fed: int
    guessed: int
    request: object


@pytest.fixture
def passes(monkeypatch):
    """For each forward pass, what each request fed."""
    seen, forward = [], Scheduler._forward

    def watched(self, chunks):
        seen.append([Fed(count, len(request.guesses), id(request)) for request, _, count in chunks])
        return forward(self, chunks)

    monkeypatch.setattr(Scheduler, "_forward", watched)
    return seen


@pytest.fixture
def run(capsys, monkeypatch):
    """Gives the exit status, and what was printed. Timings are cut short: no test here depends on one."""
    monkeypatch.setattr(timing, "ROUND_SECONDS", 0)
    monkeypatch.setattr(bench, "RAM_BYTES", 1 << 20)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([*map(str, arguments)])
        return stop.value.code or 0, capsys.readouterr().out

    return run
