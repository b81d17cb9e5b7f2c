"""Folders that have vocab.json and merges.txt, or tokenizer.model, in place of tokenizer.json."""

import io
import json
import pickle
from functools import cache

import pytest
import sentencepiece
import tiny
import tokenizers
import transformers

import lanewise as lw
from lanewise.files.choosing import choose
from lanewise.integrations.batch.job import Task
from lanewise.integrations.batch.tags import Setup, tagged_tasks
from lanewise.text import tokenizer_from_folder

TEXTS = ["Hello world", " hello  there, it's 12345!\n\n", "WE'LL see\tthe cafe\u0301 (ok)", "नमस्ते 🦙", "   ", ""]
MARKED = ["<|im_start|>user\nhello<|im_end|> there", "a <tool> b<tool>c", "<s>hello</s> the<|endoftext|>world"]


def write_settings(folder, model_type, size, settings):
    added = {
        size: {"content": "<|im_start|>", "special": True, "normalized": False},
        size + 1: {"content": "<|im_end|>", "special": True, "normalized": False},
        size + 2: {"content": "<tool>", "special": False, "normalized": False, "lstrip": True},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added} | settings))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folder


def byte_level(folder, model_type="qwen2", **settings):
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    # Merges cross words, so that cutting words elsewhere gives other tokens.
    trained.pre_tokenizer = letters = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    options = {"initial_alphabet": letters.alphabet(), "special_tokens": ["<|endoftext|>"], "show_progress": False}
    trained.train_from_iterator(TEXTS, tokenizers.trainers.BpeTrainer(vocab_size=330, **options))
    trained.model.save(str(folder))
    return write_settings(folder, model_type, trained.get_vocab_size(), settings)


@cache
def trained_pieces(**options):
    usual = {"model_type": "bpe", "byte_fallback": True, "vocab_size": 320, "hard_vocab_limit": False}
    usual |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "minloglevel": 2}
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(TEXTS[:3]), model_writer=model, **usual | options)
    return model.getvalue()


def pieces(folder, model_type="llama", training=None, **settings):
    (folder / "tokenizer.model").write_bytes(model := trained_pieces(**training or {}))
    return write_settings(folder, model_type, len(sentencepiece.SentencePieceProcessor(model_proto=model)), settings)


GEMMA = {"add_dummy_prefix": False, "bos_piece": "<bos>", "eos_piece": "<eos>", "user_defined_symbols": "ell,(ok)"}


@pytest.mark.parametrize(
    ("write", "model_type", "settings"),
    [
        (byte_level, "qwen2", {}),
        (byte_level, "qwen2", {"tokenizer_class": "GPT2Tokenizer"}),
        (byte_level, "qwen3", {"tokenizer_class": "Qwen2TokenizerFast"}),
        (byte_level, "qwen3_5_text", {}),
        (byte_level, "llama", {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True}),
        (byte_level, "llama", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
        (pieces, "llama", {"add_bos_token": True, "add_eos_token": True}),
        (pieces, "llama", {"tokenizer_class": "LlamaTokenizer"}),
        (pieces, "llama", {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
        (pieces, "llama", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
        (pieces, "mistral", {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}),
        (pieces, "mixtral", {"tokenizer_class": "LlamaTokenizer", "legacy": False}),
        (pieces, "gemma3_text", {"training": GEMMA, "add_bos_token": True}),
    ],
)
def test_the_tokens_are_those_of_transformers(tmp_path, write, model_type, settings):
    ours = tokenizer_from_folder(write(tmp_path, model_type, **settings))
    files = {"vocab": str(tmp_path / "vocab.json"), "merges": str(tmp_path / "merges.txt")}
    unread = files if model_type == "qwen3_5_text" else {}  # that class does not look for them
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path, **unread)
    assert (ours.bos, ours.eos) == (theirs.bos_token_id, theirs.eos_token_id)
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text), text
    adds_own_space = write is pieces and theirs.tokenize(" hello")[0] == "▁"
    for text in MARKED:
        # After a control token, SentencePiece's own space stands for one that is written.
        spelt = text.replace("> t", ">t") if adds_own_space else text
        assert ours.encode(text, special=True, bos=False, eos=False) == theirs.encode(spelt, add_special_tokens=False)
    plain = "नमस्ते <|im_end|><s>  🦙<|endoftext|>"
    assert ours.decode(ours.encode(plain)) == plain


def test_granite_splits_as_gpt2_does_and_an_unknown_class_needs_a_pretokenizer(tmp_path):
    expected = tokenizer_from_folder(byte_level(tmp_path, "llama", tokenizer_class="GPT2Tokenizer")).encode(TEXTS[1])
    assert tokenizer_from_folder(byte_level(tmp_path, "granite")).encode(TEXTS[1]) == expected
    assert tokenizer_from_folder(tmp_path, pretokenizer="qwen2").encode(TEXTS[1]) != expected
    with pytest.raises(lw.ModelFileError, match=r"OddTokenizer.*pretokenizer="):
        tokenizer_from_folder(byte_level(tmp_path, "llama", tokenizer_class="OddTokenizer"))
    assert tokenizer_from_folder(tmp_path, pretokenizer="gpt-2").encode(TEXTS[1]) == expected
    with pytest.raises(ValueError, match="is SentencePiece"):
        tokenizer_from_folder(pieces(tmp_path), pretokenizer="gpt-2")


def test_a_fine_tune_may_rename_a_spare_piece(tmp_path):
    renamed = {3: {"content": "<turn>", "special": True}}
    pieces(tmp_path, "mistral", {"control_symbols": "[spare]"}, added_tokens_decoder=renamed)
    assert tokenizer_from_folder(tmp_path).encode("<turn>", special=True) == [3]


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        *[(name, lambda _: b"") for name in ("vocab.json", "merges.txt", "tokenizer.model")],
        *[(name, lambda _: b"version 1\noid sha256:0\n") for name in ("vocab.json", "merges.txt", "tokenizer.model")],
        *[("vocab.json", lambda _, id=id: b'{"a": %s}' % id) for id in (b"-1", b'"0"', b"99999999999")],
        ("vocab.json", lambda data: data.replace(b"endoftext", rb"\ud800")),
        ("merges.txt", lambda data: data + b"\xff \xfe\n"),
        ("merges.txt", lambda data: data + b"a\n"),
        ("merges.txt", None),
        ("vocab.json", None),
        ("tokenizer.model", lambda data: data[: len(data) // 2]),
        ("tokenizer.model", lambda data: data.replace(b"<0x41>", b"<0x42>")),
        ("tokenizer.model", lambda data: data.replace("▁".encode(), b"\xff\xff\xff")),
        ("tokenizer.model", lambda _: trained_pieces(model_type="unigram")),
        ("tokenizer.model", lambda _: trained_pieces(byte_fallback=False)),
        ("tokenizer.model", lambda _: trained_pieces(remove_extra_whitespaces=True)),
    ],
)
def test_a_file_that_is_damaged_or_of_another_kind_is_refused(tmp_path, name, damage):
    file = (pieces(tmp_path, "mistral") if name == "tokenizer.model" else byte_level(tmp_path)) / name
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    with pytest.raises(lw.ModelFileError, match=tmp_path.name):
        tokenizer_from_folder(tmp_path)


@pytest.mark.parametrize("parts", [["merges.txt", "vocab.json"], ["tokenizer.model"]])
def test_parts_are_fetched_pickled_and_tagged_only_without_a_tokenizer_json(tmp_path, parts):
    def tag():
        return next(iter(tagged_tasks([], folder, Task(), Setup())))

    def fetched():
        return set(choose("repo", [path.name for path in folder.iterdir()], None))

    folder = tiny.save_folder("llama", tmp_path / "model")
    whole = tag()
    pieces(byte_level(tmp_path), training={"vocab_size": 295})
    tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(tmp_path))
    for name in parts:
        (tmp_path / name).rename(folder / name)
    assert tag() == whole and fetched().isdisjoint(parts)

    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"}))
    assert fetched().issuperset(parts)
    model = lw.load(folder)
    pickled, before = pickle.dumps(model), tag()
    (folder / parts[0]).write_text("changed")
    assert tag() != before
    assert model.detokenize(pickle.loads(pickled).tokenize("hello there")) == "hello there"
