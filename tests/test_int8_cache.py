"""`cache="Q8_0"`."""

import pickle

import numpy as np
import pytest
import tiny
from test_same_bits import TOKENS, _threads_share_even_small_steps  # noqa: F401

import lanewise as lw
from lanewise.engine.loading import budget


def load(source, **options):
    return lw.load(source, cache="Q8_0", **options)


def distance(logits, expected):
    return np.linalg.norm(logits - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma2", "gemma3", "gemma4", "gpt_oss", "qwen35"])
def test_it_is_near_float16_in_about_half_the_memory(name, tmp_path):
    exact, model = lw.load(folder := tiny.save_folder(name, tmp_path)), load(folder)
    errors = list(map(distance, model.logits(TOKENS[:300]), exact.logits(TOKENS[:300]), strict=True))
    assert 0 < np.median(errors) < 0.03
    small, large = (each._graph.layout.least_size(256) for each in (model, exact))
    assert small < 0.6 * large


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_the_bits_are_the_same_in_any_pieces_on_any_threads_and_target(name, target, tiny_file, monkeypatch):
    expected = load(tiny_file(name, "Q8_0"), threads=1).logits(TOKENS).tobytes()
    for threads, size in (2, 1), (3, 5), (2, 17), (7, 500):
        monkeypatch.setattr(budget, "pass_size", lambda *_: size)
        assert load(tiny_file(name, "Q8_0"), threads=threads, target=target).logits(TOKENS).tobytes() == expected


@pytest.mark.parametrize("spoiler", [np.nan, np.inf])
def test_a_bad_token_spoils_only_those_that_see_it(spoiler, changed):
    embeddings = tiny.gguf_parts("llama")[2]["token_embd.weight"].copy()
    embeddings[7, 3] = spoiler
    model, tokens = load(changed(tensors={"token_embd.weight": embeddings})), [*range(10, 21), 7, *range(20, 30)]
    logits = model.logits(tokens)
    assert logits[:11].tobytes() == model.logits(tokens[:11]).tobytes()
    assert np.isfinite(logits[:11]).all() and np.isnan(logits[11:]).all()


def test_a_pickle_keeps_it(tiny_file):
    model = load(tiny_file("llama"))
    assert np.array_equal(pickle.loads(pickle.dumps(model)).logits(TOKENS[:9]), model.logits(TOKENS[:9]))


def test_the_commands_take_it_and_a_batch_does_not_resume_with_another(tiny_file, run, tmp_path):
    (prompts := tmp_path / "in.jsonl").write_text('{"prompt": "Hello"}\n')
    command = "batch", tiny_file("llama"), prompts, "-o", tmp_path / "out.jsonl", "--max-tokens", 3
    assert run(*command, "--cache", "q8_0")[0] == 0
    assert run(*command, "--cache", "Q8_0")[0] == 0
    assert run(*command)[0] != 0


def test_what_is_refused(tiny_file, tmp_path):
    with pytest.raises(ValueError, match="cache must be F16 or Q8_0, not 'Q4_0'"):
        lw.load(tiny_file("llama"), cache="Q4_0")
    with pytest.raises(ValueError, match="latent attention"):
        load(tiny.save_folder("deepseek_v3", tmp_path))
