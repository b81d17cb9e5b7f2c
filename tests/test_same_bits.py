"""The numeric contract, for whole models."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
import tiny
from lanewise.engine.network import Feed

import lanewise as lw
from lanewise.runtime import plan

MODELS = [("llama", "Q8_0"), ("llama_tied", None), ("gemma3", "Q4_0"), ("qwen3moe", "Q8_0")]
TOKENS = np.random.default_rng(1).integers(0, 301, 150).tolist()


@pytest.fixture(autouse=True)
def _threads_share_even_small_steps(monkeypatch):
    monkeypatch.setattr(plan, "_WORK_FOR_A_THREAD", 1)


def in_pieces(model, tokens, size):
    network, history = model._network, model._network.new_history()
    pieces = [tokens[first : first + size] for first in range(0, len(tokens), size)]
    return np.concatenate([network.forward([Feed(history, piece, len(piece))]) for piece in pieces])


@pytest.mark.parametrize(("name", "format"), MODELS)
def test_any_pieces_on_any_threads(name, format, tiny_file):
    expected = lw.load(tiny_file(name, format), threads=1).logits(TOKENS).tobytes()
    for threads in 1, 2, 3, 7:
        model = lw.load(tiny_file(name, format), threads=threads)
        for size in 1, 5, 17, 150:
            assert in_pieces(model, TOKENS, size).tobytes() == expected


@pytest.mark.parametrize(("name", "format"), MODELS)
def test_any_target_and_layout(name, format, target, tiny_file):
    expected = lw.load(tiny_file(name, format)).logits(TOKENS).tobytes()
    for layout in "compact", "mapped":
        assert lw.load(tiny_file(name, format), target=target, layout=layout).logits(TOKENS).tobytes() == expected


@pytest.mark.parametrize(("name", "format"), MODELS)
def test_alone_or_in_a_batch(name, format, tiny_file, rng):
    model = lw.load(tiny_file(name, format))
    texts = [rng.integers(0, 301, 90).tolist() for _ in range(4)]
    expected, histories = [model.logits(text) for text in texts], [model._network.new_history() for _ in texts]
    cuts = [pairwise([0, *np.sort(rng.choice(range(1, 90), 11, replace=False)).tolist(), 90]) for _ in texts]
    for ranges in zip(*cuts, strict=True):
        outputs = [int(rng.integers(stop - start + 1)) for start, stop in ranges]
        feeds = [Feed(h, text[a:b], n) for h, text, (a, b), n in zip(histories, texts, ranges, outputs, strict=True)]
        wanted = [rows[stop - n : stop] for rows, (_, stop), n in zip(expected, ranges, outputs, strict=True)]
        assert model._network.forward(feeds).tobytes() == np.concatenate(wanted).tobytes()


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
