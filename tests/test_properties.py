"""Seeded random shapes, strides, ranges, formats and architectures."""

from fractions import Fraction

import numpy as np
import pytest
import tiny
import torch

import lanewise as lw
from lanewise.formats import FORMATS
from lanewise.gates.weights import random_weights

GUARD = 0xA5


def scattered(values, rng):
    """A copy at an odd address, with random strides; and all the memory around it."""
    steps = rng.choice([1, 1, 1, 2, -1], values.ndim)
    shape = [length * abs(step) for length, step in zip(values.shape, steps, strict=True)]
    size, start = int(np.prod(shape)) * values.itemsize, rng.integers(64, 72)
    memory = np.full(size + 256, GUARD, np.uint8)
    whole = memory[start : start + size].view(values.dtype).reshape(shape, order=rng.choice(["C", "C", "F"]))
    view = whole[tuple(slice(None, None, step) for step in steps)]
    view[...] = values
    return view, memory


@pytest.mark.parametrize("format", FORMATS)
def test_any_shape_strides_and_rows(format):
    rng, block = np.random.default_rng(list(format.encode())), FORMATS[format].block
    for _ in range(8):
        rows, cols = rng.integers(1, 70), block * rng.integers(1, 4 if block > 1 else 100)
        raw = random_weights(format, int(rows), int(cols), rng)[0]
        w = lw.Matrix(scattered(raw, rng)[0], format)
        assert np.array_equal(w.to_bytes(), raw)
        x = rng.standard_normal((*rng.choice([[1], [0], [9], [70]]), 1, cols), np.float32)
        wanted = slice(*sorted(rng.integers(-80, 80, 2)))
        whole, exact = lw.linear(x, w, threads=1), x.astype(float) @ w.dequantize().T
        assert (np.abs(whole - exact) <= 0.02 * np.abs(x) @ np.abs(w.dequantize()).T).all()

        out, memory = scattered(np.zeros_like(whole[..., wanted]), rng)
        lw.linear(scattered(x, rng)[0], w, wanted, out, threads=rng.integers(1, 5))
        assert np.array_equal(out, whole[..., wanted])
        out[...] = np.full(4, GUARD, np.uint8).view(np.float32)
        assert (memory == GUARD).all()


def random_recipe(rng):
    def between(low, high):
        return int(rng.integers(low, high + 1))

    kind, keys = str(rng.choice(["llama", "mistral", "mixtral", "qwen3", "qwen3_moe", "gemma3_text"])), between(1, 3)
    heads, experts = keys * int(rng.choice([1, 2, 3, 7, 29])), between(1, 19)
    used, window = between(1, experts), int(rng.choice([1, 2, 63, 64, 65, between(3, 130)]))
    own = {
        "mistral": {"sliding_window": window},
        "mixtral": {"num_local_experts": experts, "num_experts_per_tok": used},
        "qwen3_moe": {"num_experts": experts, "num_experts_per_tok": used, "moe_intermediate_size": between(1, 40)},
        "gemma3_text": tiny.GEMMA | {"sliding_window": window, "layer_types": ["sliding_attention", "full_attention"]},
    }
    return tiny.recipe(kind, **own.get(kind, {})) | {
        "vocab_size": between(2, 400),
        "hidden_size": heads * between(1 + 4 // heads, 1 + 70 // heads),
        "intermediate_size": between(1, 70),
        "num_attention_heads": heads,
        "num_key_value_heads": keys,
        "head_dim": int(rng.choice([2, 6, 18, 34, 2 * between(1, 70), 512])),
        "experts_implementation": "eager",  # the default takes only round sizes
        "bos_token_id": 0,
        "eos_token_id": 0,
    }


@pytest.mark.parametrize("seed", range(7))
def test_any_architecture_matches_transformers(seed, tmp_path, monkeypatch):
    rng, name = np.random.default_rng(seed), f"random {seed}"
    monkeypatch.setitem(tiny.VARIANTS, name, recipe := random_recipe(rng))
    tokens, folder = rng.integers(0, recipe["vocab_size"], rng.integers(2, 200)), tiny.save_folder(name, tmp_path)
    logits = lw.load(folder, threads=3).logits(tokens)
    expected = tiny.reference(name)(torch.tensor(tokens)[None]).logits[0].numpy()
    # Rounding the cache to float16 can tip a close choice of experts, so a few tokens may differ more.
    errors = np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert np.quantile(errors, 0.9) < 5e-3, recipe
    assert np.array_equal(lw.load(folder, threads=1).logits(tokens[:-1]), logits[:-1])


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": np.float32(0.5)},
        {"temperature": np.float16(0.5), "top_p": np.float16(0.75)},
        {"temperature": Fraction(1, 2), "min_p": Fraction(1, 4)},
        {"temperature": np.int8(1), "top_k": np.uint8(3)},
    ],
)
def test_any_type_of_number_means_what_it_says(tiny_file, options):
    plain = {name: int(value) if name == "top_k" else float(value) for name, value in options.items()}
    texts = []
    for each in options, plain:
        texts.append(lw.load(tiny_file("llama")).generate_many(["Hello"], max_tokens=30, seed=1, **each))
    assert texts[0] == texts[1]


def test_a_narrow_integer_does_not_wrap_round(model):
    tokens = np.arange(300)
    assert np.array_equal(model.log_probabilities(tokens, np.uint8(200)), model.log_probabilities(tokens, 200))
