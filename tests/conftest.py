import os
import subprocess
import sys

import numpy as np
import pytest

import lanewise as lw
from lanewise.compiler.targets import usable_targets
from lanewise.gates.weights import SAMPLE


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        metafunc.parametrize("target", [target.name for target in usable_targets() if not target.gathers])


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
