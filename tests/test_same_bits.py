"""The numeric contract, for whole models."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny

import lanewise as lw
from lanewise.engine.loading import budget
from lanewise.runtime import plan

MODELS = [("llama", "Q8_0"), ("llama_tied", None), ("gemma3", "Q4_0"), ("qwen3moe", "Q8_0")]
TOKENS = np.random.default_rng(1).integers(0, 301, 500).tolist()


@pytest.fixture(autouse=True)
def _threads_share_even_small_steps(monkeypatch):
    monkeypatch.setattr(plan, "WORK_FOR_A_THREAD", 1)


@pytest.mark.parametrize(("name", "format"), MODELS)
def test_any_pieces_on_any_threads(name, format, tiny_file, monkeypatch):
    """Small pieces on many threads split the context into its segments."""
    expected = lw.load(tiny_file(name, format), threads=1).logits(TOKENS).tobytes()
    for threads, size in (1, 1), (2, 1), (2, 17), (3, 5), (3, 150), (7, 5), (7, 500):
        monkeypatch.setattr(budget, "pass_size", lambda *_: size)
        assert lw.load(tiny_file(name, format), threads=threads).logits(TOKENS).tobytes() == expected


@pytest.mark.parametrize(("name", "format"), MODELS)
def test_any_target_and_layout(name, format, target, tiny_file):
    expected = lw.load(tiny_file(name, format)).logits(TOKENS).tobytes()
    for layout in "compact", "mapped":
        assert lw.load(tiny_file(name, format), target=target, layout=layout).logits(TOKENS).tobytes() == expected


@pytest.mark.parametrize(("name", "format"), MODELS)
def test_alone_or_in_a_batch(name, format, tiny_file, rng):
    """They share none, some or all of their pages with their neighbours."""
    shared = 0, 70, 130, 130, 300, 300, 440
    texts = [TOKENS[:length] + rng.integers(0, 301, rng.integers(2, 60)).tolist() for length in shared]
    requests = [(text, len(text) - int(rng.integers(1, 4))) for text in texts]
    expected = [lw.load(tiny_file(name, format), threads=1).log_probabilities(*each).tobytes() for each in requests]
    for threads in 1, 2, 7:
        model = lw.load(tiny_file(name, format), threads=threads)
        for _ in "cold", "cached":
            assert [scores.tobytes() for scores in model.score_each(requests)] == expected


@pytest.mark.parametrize("spoiler", [np.nan, np.inf])
def test_a_bad_token_spoils_only_those_that_see_it(spoiler, tmp_path):
    architecture, metadata, tensors = tiny.gguf_parts("llama")
    tensors["token_embd.weight"][7, 3] = spoiler
    model = lw.load(tiny.write_gguf(tmp_path / "bad.gguf", architecture, metadata, tensors))
    tokens = [*range(10, 20), 7, *range(20, 30)]
    logits = model.logits(tokens)
    assert logits[:10].tobytes() == model.logits(tokens[:10]).tobytes()
    assert np.isfinite(logits[:10]).all() and np.isnan(logits[10:]).all()

    with pytest.raises(ValueError, match="not finite"):
        list(model.generate(tokens))
    # Its cache is used again, with the bad token's entries still lying past the end.
    assert [*model.generate(tokens[:9], max_tokens=3)] == [*lw.load(model.source).generate(tokens[:9], max_tokens=3)]


def test_a_value_too_large_for_the_cache_is_not_hidden(tmp_path):
    architecture, metadata, tensors = tiny.gguf_parts("llama")
    tensors["blk.0.attn_v.weight"] *= 1e6
    assert np.isnan(lw.load(tiny.write_gguf(tmp_path / "big.gguf", architecture, metadata, tensors)).logits([1])).all()


def test_python_threads_share_a_model(model):
    def answer(index):
        return "".join(model.generate(TOKENS[: 10 + index], max_tokens=20, temperature=1, seed=index))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, range(16))) == [answer(index) for index in range(16)]
