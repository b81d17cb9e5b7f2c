"""WordPiece, Unigram, RoBERTa's and Gemma 4's BPE against transformers, and texts that are cut or paired."""

import json
from itertools import product
from types import SimpleNamespace

import pytest
import tokenizers
import transformers
from sentencepiece import sentencepiece_model_pb2
from test_text import BYTE, CONTROL, NORMAL, START, UNKNOWN, byte_level
from test_text import sentencepiece as llama
from test_tokenizer_parts import trained_pieces

from lanewise import ModelFileError
from lanewise.text import tokenizer_from_folder, tokenizer_from_gguf

TEXTS = ["Hello world", " hello  there, it's 12345!\n\n", "WE'LL see\tthe cafe\u0301 (ok) ", "\ufb01 你好 🦙", "  ", ""]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "hello", "Hello", "the", "##re", "cafe", "café", "你", *"[](),'"]
WORDS += [prefix + letter for prefix in ("", "##") for letter in "abcdefghijklmnopqrstuvwxyz12345"]
ROBERTA_MARKERS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]


def metadata(model, tokens, controls, **fields):
    types = [CONTROL if token < controls else NORMAL for token in range(len(tokens))]
    fields = {"model": model, "tokens": tokens, "token_type": types} | fields
    return {f"tokenizer.ggml.{name}": value for name, value in fields.items()}


def trained_bpe(cutter, markers, alphabet=()):
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = cutter
    options = {"initial_alphabet": list(alphabet), "special_tokens": markers, "show_progress": False}
    trained.train_from_iterator(TEXTS[:3], tokenizers.trainers.BpeTrainer(vocab_size=320, **options))
    model = json.loads(trained.to_str())["model"]
    return model["vocab"], [*map(tuple, model["merges"])]


def bert(lowercase=True):
    vocab = {word: token for token, word in enumerate(WORDS)}
    tokens = WORDS[:5] + [word[2:] if word.startswith("##") else f"▁{word}" for word in WORDS[5:]]
    theirs = transformers.BertTokenizer(vocab=vocab, do_lower_case=lowercase)
    return theirs, metadata("bert", tokens, 5, **{"normalizer.lowercase": lowercase})


def cased_bert():
    return bert(lowercase=False)


def roberta():
    cutter = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    vocab, merges = trained_bpe(cutter, ROBERTA_MARKERS, cutter.alphabet())
    fields = {"pre": "roberta-bpe", "merges": [*map(" ".join, merges)], "bos_token_id": 0, "eos_token_id": 2}
    return transformers.RobertaTokenizer(vocab=vocab, merges=merges), metadata("gpt2", [*vocab], 5, **fields)


def xlm_roberta():
    """As the converter writes it from a folder with few settings, where only its type tells the unknown token."""
    trained = trained_pieces(model_type="unigram", byte_fallback=False, normalization_rule_name="nmt_nfkc")
    model = sentencepiece_model_pb2.ModelProto.FromString(trained)
    charsmap = model.normalizer_spec.precompiled_charsmap
    pieces = [(marker, 0.0) for marker in ROBERTA_MARKERS] + [(each.piece, each.score) for each in model.pieces[3:]]
    pieces += [(letter, -9.0) for letter in "</>"]
    theirs = transformers.XLMRobertaTokenizer(vocab=pieces, _spm_precompiled_charsmap=charsmap)
    tokens, scores = map(list, zip(*pieces, strict=True))
    fields = {"scores": scores, "precompiled_charsmap": [*charsmap], "bos_token_id": 0, "eos_token_id": 2}
    fields = metadata("t5", tokens, 5, add_space_prefix=True, remove_extra_whitespaces=True, **fields)
    fields["tokenizer.ggml.token_type"][3] = UNKNOWN
    return theirs, fields


def gemma4():
    markers = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocab, merges = trained_bpe(tokenizers.pre_tokenizers.Metaspace("▁", "never", split=False), markers)
    fields = {"merges": [*map(" ".join, merges)], "bos_token_id": 2, "eos_token_id": 1, "add_bos_token": False}
    fields = metadata("gemma4", [*vocab], 5, **fields)
    fields["tokenizer.ggml.token_type"][5:261] = [BYTE] * 256
    return transformers.GemmaTokenizer(vocab=vocab, merges=merges, add_bos_token=True), fields


def both(make, source, folder):
    theirs, fields = make()
    theirs.save_pretrained(folder)
    ours = tokenizer_from_gguf(fields) if source == "gguf" else tokenizer_from_folder(folder)
    return SimpleNamespace(ours=ours, theirs=theirs)


@pytest.fixture(
    scope="module",
    params=[*product([bert, cased_bert, roberta, xlm_roberta], ["gguf", "folder"])],
    ids=lambda param: f"{param[0].__name__}-{param[1]}",
)
def encoder(request, tmp_path_factory):
    return both(*request.param, tmp_path_factory.mktemp("encoder"))


def test_a_text_is_framed_and_cut_as_in_transformers(encoder):
    for text in [*TEXTS, " ".join(TEXTS) * 100]:
        assert encoder.ours.encode(text) == encoder.theirs.encode(text), text
        for most in 3, 8:
            assert encoder.ours.encode_cut(text, most) == encoder.theirs.encode(text, truncation=True, max_length=most)


def test_a_pair_is_framed_and_cut_as_in_transformers(encoder):
    for first, second, most in product(TEXTS, TEXTS, (8, 9, 20, 21, 200)):
        whole = encoder.theirs([first], [second])["input_ids"][0]
        cut = encoder.theirs([first], [second], truncation=True, max_length=most, return_token_type_ids=True)
        pair = encoder.ours.encode_pair(first, second, most)
        assert (len(pair.tokens), pair.is_cut) == (min(most, len(whole)), len(whole) > most)
        # Which of two such texts keeps an odd token depends on the version of `tokenizers`.
        if min(len(encoder.theirs.tokenize(text)) for text in (first, second)) < most:
            assert pair.tokens == cut["input_ids"][0], (first, second, most)
            types = cut["token_type_ids"][0]
            assert 1 not in types or pair.second == types.index(1)


def test_a_separator_in_a_text_stays_text(encoder):
    text, separator = f"hello{encoder.theirs.sep_token}there", encoder.theirs.sep_token_id
    assert encoder.ours.encode(text).count(separator) == 1
    assert encoder.ours.encode(text, special=True) == encoder.theirs.encode(text)


def test_there_must_be_room_for_the_frame(encoder):
    with pytest.raises(ValueError, match="at least 2"):
        encoder.ours.encode_cut("hello", 1)
    with pytest.raises(ValueError, match=r"at least [34]"):
        encoder.ours.encode_pair("hello", "there", 2)


def test_words_come_back(encoder):
    assert encoder.ours.decode(encoder.ours.encode("hello there")) == "hello there"


@pytest.mark.parametrize("source", ["gguf", "folder"])
def test_gemma_4_merges_across_words_and_always_has_a_bos(tmp_path, source):
    pair = both(gemma4, source, tmp_path)
    for text in TEXTS:
        assert pair.ours.encode(text) == pair.theirs.encode(text), text
        assert pair.ours.decode(pair.ours.encode(text)) == text


@pytest.mark.parametrize("lowercase", [True, False])
def test_a_vocab_txt_is_enough(tmp_path, lowercase):
    (tmp_path / "vocab.txt").write_text("\r\n".join(WORDS), encoding="utf-8", newline="")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": lowercase}))
    ours, (theirs, _) = tokenizer_from_folder(tmp_path), bert(lowercase)
    assert [*map(ours.encode, TEXTS)] == [*map(theirs.encode, TEXTS)]

    (tmp_path / "vocab.txt").write_text("hello\n")
    with pytest.raises(ModelFileError, match=r"lacks the token '\[UNK\]'"):
        tokenizer_from_folder(tmp_path)


@pytest.mark.parametrize(
    ("make", "key", "value", "message"),
    [
        (bert, "tokens", ["▁a"] * len(WORDS), "lacks one of"),
        (xlm_roberta, "precompiled_charsmap", [255] * 8, "cut short"),
        (xlm_roberta, "scores", [0.0], "has 1 entries"),
        (gemma4, "merges", ["no such"], "not a token"),
    ],
)
def test_damaged_metadata_is_refused(make, key, value, message):
    with pytest.raises(ModelFileError, match=message):
        tokenizer_from_gguf(make()[1] | {f"tokenizer.ggml.{key}": value})


@pytest.mark.parametrize("tokenizer", [byte_level(), llama()], ids=["byte-level", "sentencepiece"])
def test_parts_are_one_text_with_control_tokens_only_where_trusted(tokenizer):
    parts = [("<|im_start|>", True), ("hel", False), ("lo", True), ("<|im_", False), ("start|>", False)]
    tokens = tokenizer.encode_parts(parts)
    assert tokens == [START, *tokenizer.encode("hello<|im_start|>", bos=False)]
    assert tokenizer.encode_parts(parts, most=2) == tokens[:2]
    assert START not in tokenizer.encode_parts([("<|im_", False), ("start|>", True)])
