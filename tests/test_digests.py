"""Stored bits. A change that alters any of them must raise NUMERICS, and store new digests beside the old."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

import lanewise as lw

STORED = json.loads((Path(__file__).parent / "data" / "digests.json").read_text())
MODELS = ["llama", "llama_tied", "linear_rope", "qwen2", "qwen3", "qwen3moe", "granitemoe", "gemma3"]
TOKENS = np.random.default_rng(0).integers(0, 298, 500)


def digests(model):
    logits = model.logits(TOKENS)
    results = {"logits to 256": logits[:256], "logits to 500": logits}
    return {name: hashlib.sha256(result.tobytes()).hexdigest()[:16] for name, result in results.items()}


@pytest.mark.parametrize("name", MODELS)
def test_the_bits_are_those_of_this_numerics_version(name, tiny_file):
    assert digests(lw.load(tiny_file(name, "Q8_0"))) == STORED["1"][name]
