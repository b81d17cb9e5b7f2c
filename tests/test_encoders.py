"""Embedders and rerankers, against transformers."""

import io
import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import safetensors.torch
import tiny
import tiny_encoders as encoders
import torch
from tiny_encoders import CONTEXT, PROMPTS, QUERY, TEXTS, VARIANTS, distance, results

import lanewise as lw
from lanewise.cli import main
from lanewise.engine.loading.filling import as_floats
from lanewise.engine.loading.huggingface import read_folder
from lanewise.files.choosing import choose

CLOSE = 2e-3  # keys and values are float16
LONG = "a long text " * 200


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    parent = tmp_path_factory.mktemp("encoders")
    return cache(lambda name: encoders.save_folder(name, parent))


@pytest.fixture(scope="module")
def loaded(folder):
    return cache(lambda name: lw.load(folder(name)))


@pytest.fixture
def changed(folder, tmp_path):
    def change(name, file, changes):
        path = shutil.copytree(folder(name), tmp_path / name) / file
        encoders.write_json(path, json.loads(path.read_text()) | changes if isinstance(changes, dict) else changes)
        return tmp_path / name

    return change


@pytest.mark.parametrize("name", VARIANTS)
def test_results_are_transformers(loaded, name):
    found, expected = results(name, loaded(name)), encoders.expected(name)
    assert (found.dtype, found.shape) == (np.float32, expected.shape)
    assert distance(found, expected) < CLOSE
    assert results(name, loaded(name), []).shape == (0, *expected.shape[1:])


@pytest.mark.parametrize("name", ["bert", "bert_reranker", "gemma", "qwen3", "qwen3-reranker"])
@pytest.mark.parametrize("quantize", [None, "Q8_0"])
def test_bits_do_not_depend_on_the_batch_the_threads_or_a_pickle(folder, name, quantize):
    model = lw.load(folder(name), quantize=quantize)
    alone = np.concatenate([results(name, model, [text]) for text in TEXTS])
    assert np.array_equal(results(name, model, TEXTS * 9), np.concatenate([alone] * 9))
    assert np.array_equal(results(name, lw.load(folder(name), 1, quantize=quantize)), alone)
    assert np.array_equal(results(name, pickle.loads(pickle.dumps(model))), alone)
    with ThreadPoolExecutor(3) as pool:
        assert all(np.array_equal(each, alone) for each in pool.map(lambda _: results(name, model), range(6)))


def test_texts_are_packed_without_padding(folder):
    model, texts = lw.load(folder("bert")), ["a", "the the", "hello world"] * 10
    model.embed(texts)
    assert (model._scheduler.passes, model._scheduler.tokens_fed) == (1, sum(len(model.tokenize(t)) for t in texts))


@pytest.mark.parametrize("name", ["bert", "gemma"])
def test_hidden_states(loaded, name):
    tokens = np.random.default_rng(0).integers(5, 80, CONTEXT)
    states = encoders.reference(name)(torch.tensor(tokens)[None], output_hidden_states=True).hidden_states
    for layer in 0, 1, -1:
        assert distance(loaded(name).hidden_states(tokens, layer), states[layer][0].numpy()) < CLOSE


@pytest.mark.parametrize("name", ["bert", "roberta", "qwen3"])
def test_a_long_text_is_cut_only_if_asked(loaded, name):
    with pytest.raises(lw.ContextError, match=f"text 1 does not fit in the context of {CONTEXT}"):
        loaded(name).embed(["a", LONG])
    assert distance(loaded(name).embed([LONG], truncate=True)[0], encoders.embedding(name, LONG, CONTEXT)) < CLOSE


@pytest.mark.parametrize("name", ["bert_reranker", "roberta_reranker"])
def test_a_long_pair_is_cut_only_if_asked(loaded, name):
    with pytest.raises(lw.ContextError, match="document 0"):
        loaded(name).rerank(QUERY, [LONG])
    expected = encoders.score(name, QUERY, LONG, CONTEXT)
    assert loaded(name).rerank(QUERY, [LONG], truncate=True)[0] == pytest.approx(expected, abs=CLOSE)


def test_a_cut_question_keeps_its_ending(folder):
    name = "qwen3-reranker"
    whole = lw.load(folder(name))
    expected = whole.rerank(QUERY, ["a" * 50])
    model = lw.load(folder(name), context=whole._scheduler.tokens_fed)
    with pytest.raises(lw.ContextError):
        model.rerank(QUERY, ["a" * 51])
    assert np.array_equal(model.rerank(QUERY, ["a" * 5000], truncate=True), expected)


def test_the_length_limit_is_the_models_own_unless_another_is_asked_for(changed):
    path = changed("bert", "sentence_bert_config.json", {"max_seq_length": 16})
    assert (lw.load(path).context, lw.load(path, context=CONTEXT).context) == (16, CONTEXT)
    with pytest.raises(ValueError, match="at most"):
        lw.load(path, context=CONTEXT + 1)


def test_prompts(loaded, changed):
    model = loaded("bert")
    expected = model.embed([PROMPTS["query"] + "hello"])
    assert model.prompts == PROMPTS
    assert np.array_equal(model.embed(["hello"], prompt_name="query"), expected)
    assert np.array_equal(model.embed(["hello"], prompt=PROMPTS["query"]), expected)
    prompted = lw.load(changed("bert", "config_sentence_transformers.json", {"default_prompt_name": "query"}))
    assert np.array_equal(prompted.embed(["hello"]), expected)
    assert np.array_equal(prompted.embed(["hello"], prompt=""), model.embed(["hello"]))


def test_lower_casing(loaded, changed):
    model = lw.load(changed("roberta", "sentence_bert_config.json", {"do_lower_case": True}))
    assert np.array_equal(model.embed(["Hello"]), loaded("roberta").embed(["hello"]))


@pytest.mark.parametrize(
    ("name", "call", "message"),
    [
        ("bert", lambda model: model.embed("one"), "not one str"),
        ("bert", lambda model: model.embed(["a", 3]), "text 1 must be a str"),
        ("bert", lambda model: model.embed(["a"], prompt_name="other"), "it has query, document"),
        ("bert", lambda model: model.embed(["a"], prompt_name="query", prompt=""), "not both"),
        ("bert", lambda model: model.rerank("a", ["b"]), "not a reranker"),
        ("bert", lambda model: model.generate("a"), "cannot generate"),
        ("bert", lambda model: model.chat([{"role": "user", "content": "a"}]), "cannot generate"),
        ("bert", lambda model: model.logits("a"), "no logits"),
        ("bert", lambda model: model.log_probabilities("a"), "no logits"),
        ("bert_reranker", lambda model: model.embed(["a"]), "use rerank"),
        ("bert_reranker", lambda model: model.rerank(None, ["a"]), "query must be a str"),
    ],
)
def test_wrong_calls(loaded, name, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(loaded(name))


def test_a_language_model_does_not_embed(tmp_path):
    with pytest.raises(ValueError, match="pooling_type"):
        lw.load(tiny.save_folder("qwen3", tmp_path)).embed(["a"])


_TRANSFORMER = {"type": "Transformer", "path": ""}


@pytest.mark.parametrize(
    ("name", "file", "changes", "message"),
    [
        ("bert", "config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", "config.json", {"hidden_act": "relu"}, "hidden_act"),
        ("bert", "config.json", {"is_decoder": True}, "is_decoder"),
        ("bert", "config.json", {"max_position_embeddings": CONTEXT + 1}, "position_embeddings"),
        ("nomic", "config.json", {"moe_every_n_layers": 2}, "moe_every_n_layers"),
        ("bert", "1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "pooling_mode"),
        ("bert", "1_Pooling/config.json", {"include_prompt": False}, "include_prompt"),
        ("qwen3", "1_Pooling/config.json", {"pooling_mode": "mean"}, "lm_head"),
        ("bert_dense", "2_Dense/config.json", {"activation_function": "torch.nn.ReLU"}, "activation_function"),
        ("bert", "modules.json", [_TRANSFORMER, {"type": "SpladePooling", "path": "1_Pooling"}], "SpladePooling"),
        ("bert", "modules.json", [_TRANSFORMER, {"type": "Pooling", "path": "../1_Pooling"}], "subfolders"),
        ("bert", "sentence_bert_config.json", {"query_length": 32}, "query_length"),
        ("qwen3", "sentence_bert_config.json", {"modality_config": {"message": {}}}, "modality_config"),
        ("bert", "modules.json", [3], "must list modules"),
        ("bert", "config_sentence_transformers.json", {"prompts": {"query": 3}}, "prompts"),
        ("bert", "config_sentence_transformers.json", {"default_prompt_name": "other"}, "default_prompt_name"),
    ],
)
def test_other_settings_are_refused_by_name(changed, name, file, changes, message):
    with pytest.raises(lw.ModelFileError, match=message):
        lw.load(changed(name, file, changes))


def test_the_oldest_spellings_and_the_heads_of_pretraining(folder, loaded, tmp_path):
    path = shutil.copytree(folder("bert"), tmp_path / "old") / "model.safetensors"
    tensors = {"cls.predictions.bias": torch.zeros(3), "bert.embeddings.position_ids": torch.arange(CONTEXT)[None]}
    for key, tensor in safetensors.torch.load(path.read_bytes()).items():
        tensors["bert." + key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")] = tensor
    safetensors.torch.save_file(tensors, path)
    assert np.array_equal(lw.load(path.parent).embed(TEXTS), loaded("bert").embed(TEXTS))


def test_a_gguf_reranker_without_its_pooler_is_refused(folder, tmp_path):
    """Files from the real converter are compared in checks/converted_encoders.py."""
    checkpoint = read_folder(folder("bert_reranker"))
    metadata = {f"bert.{key}": value for key, value in checkpoint.settings.items()}
    tensors = {
        name: as_floats(tensor.parts[0], "F32").reshape(tensor.shape)
        for name, tensor in checkpoint.tensors.items()
        if name not in ("cls.weight", "cls.bias")
    }
    with pytest.raises(lw.ModelFileError, match=r"cannot rerank.*pooler"):
        lw.load(tiny.write_gguf(tmp_path / "model.gguf", "bert", metadata, tensors))


def test_the_modules_are_downloaded(folder):
    names = [path.relative_to(folder("gemma")).as_posix() for path in folder("gemma").rglob("*.*")]
    assert sorted(choose("repo", [*names, "onnx/config.json", "2_Dense/pytorch_model.bin"], None)) == sorted(names)


def test_the_command(folder, loaded, tmp_path, capsys, monkeypatch):
    def printed(*words):
        with pytest.raises(SystemExit, match=r"^0$"):
            main(["embed", *map(str, words)])
        return np.array([json.loads(line) for line in capsys.readouterr().out.splitlines()], np.float32)

    texts, model = ["a", "", "hello"], loaded("bert")
    assert np.array_equal(
        printed(folder("bert"), *texts, "--prompt-name", "query"), model.embed(texts, prompt_name="query")
    )
    scores = printed(folder("bert_reranker"), *texts, "--query", QUERY)
    assert np.array_equal(scores, loaded("bert_reranker").rerank(QUERY, texts))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"a\r\n\nhello\n")))
    printed(folder("bert"), "-o", tmp_path / "out.npy")
    assert np.array_equal(np.load(tmp_path / "out.npy"), model.embed(texts))
