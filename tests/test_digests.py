"""Stored bits. A change that alters any of them must raise NUMERICS, and store new digests beside the old."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

import lanewise as lw
from lanewise.engine import NUMERICS

STORED = json.loads((Path(__file__).parent / "data" / "digests.json").read_text())
CURRENT = STORED["2"] | STORED[str(NUMERICS)]  # version 3 has only what it changed
MODELS = ["llama", "llama_tied", "linear_rope", "qwen2", "qwen3", "qwen3moe", "granitemoe", "gemma3", "qwen35moe"]
TOKENS = np.random.default_rng(0).integers(0, 298, 500)


def digests(model):
    logits = model.logits(TOKENS)
    options = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.2, "frequency_penalty": 0.1, "seed": 0}
    results = {
        "logits to 256": logits[:256],
        "logits to 500": logits,
        "log probabilities": model.log_probabilities(TOKENS),
        "draws": np.array(model.generate(TOKENS[:300], max_tokens=50, ignore_eos=True, **options).tokens, "<i8"),
    }
    return {name: hashlib.sha256(result.tobytes()).hexdigest()[:16] for name, result in results.items()}


@pytest.mark.parametrize("name", MODELS)
def test_the_bits_are_those_of_this_numerics_version(name, tiny_file):
    assert digests(lw.load(tiny_file(name, "Q8_0"))) == CURRENT[name]


def test_version_2_changed_no_logit_within_the_first_segment():
    assert all(STORED["1"][name]["logits to 256"] == STORED["2"][name]["logits to 256"] for name in STORED["1"])


@pytest.mark.parametrize("format", ["Q8_0", "Q4_0", "Q4_K"])
def test_the_weights_that_loading_quantises_are_those_of_this_numerics_version(format, tiny_file):
    logits = lw.load(tiny_file("wide"), quantize=format).logits(TOKENS[:20])
    assert hashlib.sha256(logits.tobytes()).hexdigest()[:16] == CURRENT[format]
