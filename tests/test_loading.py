import lzma
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny

import lanewise as lw
from lanewise.gates.weights import random_weights

TOKENS = list(range(40))


@pytest.fixture
def expected(tiny_file):
    return lw.load(tiny_file("llama")).logits(TOKENS)


def test_any_shard_opens_them_all(changed, expected):
    shards = sorted(changed(split_max_tensors=len(tiny.gguf_parts("llama")[2]) // 3 + 1).parent.glob("*.gguf"))
    assert len(shards) == 3
    for source in *shards, shards[0].parent:
        assert np.array_equal(lw.load(source).logits(TOKENS), expected)
    shards[1].unlink()
    with pytest.raises(lw.ModelFileError, match=r"00002-of-00003\.gguf is missing"):
        lw.load(shards[2])
    with pytest.raises(lw.ModelFileError, match="one of 3 shards"):
        lw.load(shards[0].rename(shards[0].with_name("renamed.gguf")))


def test_version_2_is_the_same(changed, expected):
    with (path := changed()).open("r+b") as file:
        file.seek(4)
        file.write(b"\2")
    assert np.array_equal(lw.load(str(path)).logits(TOKENS), expected)


def test_counts_may_be_listed_for_each_block(changed, expected):
    metadata = tiny.gguf_parts("llama")[1]
    keys = "attention.head_count", "attention.head_count_kv", "feed_forward_length"
    path = changed({key: [metadata[f"llama.{key}"]] * metadata["llama.block_count"] for key in keys})
    assert np.array_equal(lw.load(path).logits(TOKENS), expected)


def test_tied_embeddings_are_held_once(tiny_file):
    tensors = tiny.gguf_parts("llama_tied")[2]
    matrices = sum(values.nbytes for values in tensors.values() if values.ndim == 2)
    assert matrices <= lw.load(tiny_file("llama_tied")).nbytes < matrices + tensors["token_embd.weight"].nbytes / 4


def test_the_file_can_go_once_it_is_loaded(changed, expected):
    model = lw.load(path := changed())
    path.write_bytes(b"")
    assert np.array_equal(model.logits(TOKENS), expected)


def test_each_tensor_has_its_own_kernel_in_every_layout(changed, rng):
    formats, raws, floats = ["IQ3_S", "IQ2_S", "Q4_K", "Q6_K", "IQ4_NL", "F32"] * 3, {}, {}
    for key, values in tiny.gguf_parts("wide")[2].items():
        if values.ndim == 2:
            raws[key] = tuple(random_weights(formats.pop(), *values.shape, rng))
            dequantized = lw.Matrix(*raws[key]).dequantize()
            raws[key.replace("weight", "scale")] = scale = np.float32([0.5 * values.std() / dequantized.std()])
            floats[key] = dequantized * scale
    reference, path = lw.load(changed(tensors=floats, name="wide")).logits(TOKENS), changed(tensors=raws, name="wide")
    compact = lw.load(path, layout="compact")
    assert np.linalg.norm(compact.logits(TOKENS) - reference) < 0.05 * np.linalg.norm(reference)
    for layout in "expanded", "mapped":
        assert np.array_equal(lw.load(path, layout=layout, target="portable").logits(TOKENS), compact.logits(TOKENS))
    assert lw.load(path, target="portable").layout == "expanded"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architecture": "mamba"}, "architecture 'mamba'"),
        ({"metadata": {"prism.hadamard.version": 1}}, "prism.hadamard"),
        ({"settings": {"rope.scaling.type": "longrope"}}, "rope.scaling.type is 'longrope'"),
        ({"settings": {"rope.dimension_count": 8}}, "rope.dimension_count is 8"),
        ({"settings": {"embedding_length": None}}, "lacks the setting embedding_length"),
        ({"settings": {"embedding_length": "wide"}}, "embedding_length is 'wide'"),
        ({"settings": {"block_count": 1}}, "no use for its tensor 'blk.1"),
        ({"settings": {"block_count": 1 << 30}}, "block_count"),
        ({"settings": {"feed_forward_length": 32}}, "'blk.0.ffn_gate.weight' has shape"),
        ({"settings": {"attention.head_count_kv": 7}}, "must be a multiple"),
        ({"settings": {"expert_used_count": 9}, "name": "mixtral"}, "expert_used_count is 9"),
        ({"tensors": {"output.bias": np.zeros(4, np.float32)}}, "no use for its tensor 'output.bias'"),
        ({"tensors": {"output_norm.weight": None}}, "lacks the tensor 'output_norm.weight'"),
        ({"tensors": {"output.scale": np.ones(2, np.float32)}}, "'output.scale' has shape"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(changed, change, message):
    with pytest.raises(lw.ModelFileError, match=message):
        lw.load(changed(**change))


def test_a_template_and_a_pretokenizer_can_be_given(changed, model):
    path = changed(metadata={"tokenizer.ggml.pre": None})
    with pytest.raises(lw.ModelFileError, match=r"tokenizer\.ggml\.pre"):
        lw.load(path)
    given = lw.load(path, pretokenizer="gpt-2", chat_template="{{ messages[0].content }} world")
    for each in given, pickle.loads(pickle.dumps(given)):
        assert each.tokenize_chat([{"role": "user", "content": "Hello"}]) == model.tokenize("Hello world")


def test_only_floats_are_quantised(tiny_file):
    with pytest.raises(ValueError, match="quantised already, mostly to Q8_0"):
        lw.load(tiny_file("llama", "Q8_0"), quantize="Q4_0")
    assert lw.load(tiny_file("llama", "F16"), quantize="Q8_0").nbytes == lw.load(tiny_file("llama", "Q8_0")).nbytes


def test_the_layout_leaves_room_for_the_cache(tiny_file):
    model = lw.load(path := tiny_file("wide", "Q8_0"), threads=1)
    each_token = 2 * 2 * 2 * 64 * 2  # blocks, keys and values, heads, their size, and float16's
    memory = model.nbytes + model._scheduler.network.nbytes + 300 * each_token
    layouts = [lw.load(path, 1, context, memory=memory).layout for context in (256, 448, None)]
    assert ["mapped" in layout for layout in layouts] == [False, True, True]


def test_a_folder_with_no_tokenizer_scores_and_one_with_no_weights_says_why(tmp_path, expected):
    (tiny.save_folder("llama", tmp_path) / "tokenizer.json").unlink()
    model = lw.load(tmp_path)
    np.testing.assert_allclose(model.logits(TOKENS), expected, atol=1e-2)
    with pytest.raises(ValueError, match="has no tokenizer"):
        model.generate("Hello")
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(lw.ModelFileError, match="git lfs pull"):
        lw.load(tmp_path)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"context": 513}, ValueError, "at most 512"),
        ({"context": 0}, ValueError, "context must be"),
        ({"quantize": "IQ3_S"}, ValueError, "cannot quantise to IQ3_S"),
        ({"layout": "tight"}, ValueError, "unknown layout"),
        ({"threads": "2"}, TypeError, "threads must be"),
    ],
)
def test_bad_options(tiny_file, options, error, message):
    with pytest.raises(error, match=message):
        lw.load(tiny_file("llama"), **options)


@pytest.mark.parametrize(("name", "kind"), [("gemma3", "gguf"), ("gemma3", "folder"), ("granitemoe", "folder")])
def test_a_pickle_needs_none_of_the_files(name, kind, tmp_path):
    (folder := tmp_path / "model").mkdir()
    source = (
        tiny.save_folder(name, folder)
        if kind == "folder"
        else tiny.write_gguf(folder / "m.gguf", *tiny.gguf_parts(name))
    )
    model = lw.load(source, context=100, quantize="Q8_0")
    shutil.rmtree(folder)
    again = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(model))))
    assert (again.context, again.nbytes, repr(again)) == (100, model.nbytes, repr(model))
    assert np.array_equal(again.logits(TOKENS), model.logits(TOKENS))
    messages = [{"role": "user", "content": "Hello"}]
    assert [*again.chat(messages, max_tokens=9)] == [*model.chat(messages, max_tokens=9)]


def test_a_pickle_of_version_1_still_opens(tiny_file):
    model = pickle.loads(lzma.decompress((Path(__file__).parent / "data/model-version-1.pickle.xz").read_bytes()))
    expected = lw.load(tiny_file("granitemoe", "Q4_0"))
    assert np.array_equal(model.logits("Hello world"), expected.logits("Hello world"))


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (b"GGUF\4\0\0\0", "GGUF version 4"),
        (b"GGUF\0\0\0\3", "big-endian"),
        (b"<!DOCTYPE html>", "HTML page"),
        (b"version https://git-lfs", "Git LFS pointer"),
    ],
)
def test_another_kind_of_file_is_named(changed, start, cause):
    with (path := changed()).open("r+b") as file:
        file.write(start)
    with pytest.raises(lw.ModelFileError, match=cause):
        lw.load(path)


def test_a_tensor_of_an_unknown_type_is_named(changed):
    data, name = bytearray((path := changed()).read_bytes()), b"blk.0.attn_q.weight"
    data[data.index(name) + len(name) + 20] = 137
    path.write_bytes(data)
    with pytest.raises(lw.ModelFileError, match=r"blk\.0\.attn_q\.weight.* type 137"):
        lw.load(path)
