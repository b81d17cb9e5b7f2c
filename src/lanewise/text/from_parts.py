"""What a folder's tokenizer.json would hold, from vocab.json and merges.txt, tokenizer.model or vocab.txt.

Those files leave the steps around the model to the class that transformers picks for them.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lanewise.files.choosing import MERGES, SENTENCEPIECE, VOCAB, WORDPIECE
from lanewise.files.errors import ModelFileError
from lanewise.files.json import read_json, read_small
from lanewise.text import backends, wordpiece
from lanewise.text.backends import CONTROL, UNKNOWN, USER_DEFINED
from lanewise.text.pretokenizers import find_pretokenizer
from lanewise.text.vocabulary import SPACE

if TYPE_CHECKING:
    import tokenizers

Built = tuple["tokenizers.Tokenizer", dict[str, str]]  # with the named tokens that hold unless settings name others

_CLASSES = {  # by how a model_type starts; the first that fits
    "qwen3_5": "Qwen3_5Tokenizer",
    "qwen": "Qwen2Tokenizer",
    "granite": "GPT2Tokenizer",
    "gemma": "GemmaTokenizer",
    "bert": "BertTokenizer",
    "nomic_bert": "BertTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}
_PRETOKENIZERS = {
    "GPT2Tokenizer": "gpt-2",
    "RobertaTokenizer": "roberta-bpe",
    "Qwen2Tokenizer": "qwen2",
    "Qwen3_5Tokenizer": "qwen35",
}
_END_OF_TEXT = "<|endoftext|>"
_ROBERTA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "cls_token": "<s>", "sep_token": "</s>"}
_ROBERTA_TOKENS |= {f"{role}_token": f"<{role}>" for role in ("unk", "pad", "mask")}
BERT_CLASSES = "BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer"


def backend_from_parts(
    path: Path,
    kind: str,
    config: Mapping[str, Any],
    declared: Mapping[str, str],
    listed: Mapping[int, tokenizers.AddedToken],
    pretokenizer: str | None,
) -> Built:
    """`kind` is the tokenizer's class, and `declared` the tokens that its settings name."""
    is_sentencepiece = (path / SENTENCEPIECE).exists() and not (kind in _PRETOKENIZERS and (path / VOCAB).exists())
    is_wordpiece = (path / WORDPIECE).exists() and not is_sentencepiece and not (path / VOCAB).exists()
    if not is_sentencepiece and not is_wordpiece:
        backend, named = _byte_level(path, kind, config, pretokenizer)
    elif pretokenizer is not None:
        found = "WordPiece" if is_wordpiece else "SentencePiece"
        raise ValueError(f"pretokenizer is for byte-level BPE, and the tokenizer in {path} is {found}")
    elif is_wordpiece:
        backend, named = _wordpiece(path / WORDPIECE, kind, declared)
    else:
        backend, named = _sentencepiece(path / SENTENCEPIECE, kind, config, listed)
    backend.add_tokens([entry for entry in listed.values() if backend.token_to_id(entry.content) is not None])
    return backend, named


def tokenizer_class(config: Mapping[str, Any], model_config: Mapping[str, Any]) -> str:
    model_type = str(model_config.get("model_type"))
    usual = next((name for start, name in _CLASSES.items() if model_type.startswith(start)), "")
    declared = str(config.get("tokenizer_class") or model_config.get("tokenizer_class") or usual).removesuffix("Fast")
    if model_type.startswith(("qwen2", "qwen3_5")):  # often published with the wrong class
        return usual
    if model_type in ("mistral", "mixtral") and declared == "LlamaTokenizer":  # read as their own file describes
        return ""
    return declared


def _byte_level(path: Path, kind: str, config: Mapping[str, Any], pretokenizer: str | None) -> Built:
    from tokenizers import pre_tokenizers, processors

    ids = read_json(path / VOCAB)
    if not ids or not all(type(token) is int and 0 <= token < 2**31 for token in ids.values()):
        raise ModelFileError(f"{path / VOCAB} must map tokens to their ids")
    "".join(ids).encode()  # JSON can spell a lone surrogate
    lines = read_small(path / MERGES).decode("utf-8-sig").splitlines()
    merges = [line for line in lines if line and not line.startswith("#version")]
    if not lines:
        raise ModelFileError(f"{path / MERGES} is empty")
    problem = f"the tokenizer_class in {path} is {kind!r:.40}, which does not say how to use its {VOCAB}"
    family = find_pretokenizer(pretokenizer, _PRETOKENIZERS.get(kind, ""), problem)
    is_qwen = kind.startswith("Qwen")
    backend = backends.byte_level(ids, merges, str(path / MERGES), family, nfc=is_qwen)
    if config.get("add_prefix_space"):
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Metaspace(" ", "always", split=False), backend.pre_tokenizer]
        )
    if family.is_roberta:
        last, first = _with_ids(path / VOCAB, ids, "</s>", "<s>")
        backend.post_processor = processors.RobertaProcessing(last, first)
        return backend, _ROBERTA_TOKENS
    roles = "eos_token", "unk_token", "pad_token" if is_qwen else "bos_token"
    return backend, dict.fromkeys(roles, _END_OF_TEXT) if _END_OF_TEXT in ids else {}


def _wordpiece(file: Path, kind: str, declared: Mapping[str, str]) -> Built:
    from tokenizers import processors

    if kind not in BERT_CLASSES:
        raise ModelFileError(f"the tokenizer_class for {file} is {kind!r:.40}, not one of {', '.join(BERT_CLASSES)}")
    # Not `splitlines`, since some tokens are characters that it would split at.
    lines = read_small(file).decode("utf-8-sig").removesuffix("\n").split("\n")
    ids = {line.removesuffix("\r"): token for token, line in enumerate(lines)}
    named = {**wordpiece.USUAL_TOKENS, **declared}
    _, last, first = _with_ids(file, ids, named["unk_token"], named["sep_token"], named["cls_token"])
    backend = wordpiece.wordpiece(ids, named["unk_token"])
    backend.post_processor = processors.BertProcessing(last, first)
    return backend, wordpiece.USUAL_TOKENS


def _with_ids(file: Path, ids: Mapping[str, int], *spellings: str) -> list[tuple[str, int]]:
    if missing := [spelling for spelling in spellings if spelling not in ids]:
        raise ModelFileError(f"{file} lacks the token {missing[0]!r:.40}")
    return [(spelling, ids[spelling]) for spelling in spellings]


def _sentencepiece(
    file: Path, kind: str, config: Mapping[str, Any], listed: Mapping[int, tokenizers.AddedToken]
) -> Built:
    from tokenizers import AddedToken, pre_tokenizers

    model = read_sentencepiece(file)
    spaces, trainer = model.normalizer_spec, model.trainer_spec
    is_llama = kind == "LlamaTokenizer"
    if is_llama or kind == "GemmaTokenizer":  # which take only the pieces from the file
        adds_space = is_llama and config.get("add_prefix_space") is not False
    elif spaces.precompiled_charsmap or spaces.remove_extra_whitespaces:
        raise ModelFileError(f"{file} has a precompiled_charsmap or remove_extra_whitespaces, which lanewise lacks")
    else:
        adds_space = spaces.add_dummy_prefix

    tokens = [piece.piece for piece in model.pieces]
    spelt = set(tokens)
    for token, entry in listed.items():  # a fine-tune may rename a piece that was kept spare
        if 0 <= token < len(tokens) and entry.content not in spelt:
            tokens[token] = entry.content
    ids = {text: token for token, text in enumerate(tokens)}
    scores, types = [piece.score for piece in model.pieces], [piece.type for piece in model.pieces]

    # SentencePiece puts a space before each text. Otherwise, a text that starts with one gets no other.
    is_legacy = config.get("legacy", not is_llama)
    always_adds = adds_space and bool(is_legacy) and not is_llama
    unknown = tokens[types.index(UNKNOWN)]
    backend = backends.sentencepiece(tokens, ids, scores, np.array(types), unknown, always_adds)
    if adds_space and not always_adds:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, "always" if is_legacy else "first", split=False)

    whole = [(text, type) for text, type in zip(tokens, types, strict=True) if type in (UNKNOWN, CONTROL, USER_DEFINED)]
    backend.add_tokens([AddedToken(text, normalized=False, special=type != USER_DEFINED) for text, type in whole])
    roles = {f"{role}_token": getattr(trainer, f"{role}_id") for role in ("unk", "bos", "eos", "pad")}
    return backend, {name: tokens[token] for name, token in roles.items() if 0 <= token < len(tokens)}


def read_sentencepiece(file: Path) -> Any:
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

    data = read_small(file)
    try:
        model = sentencepiece_model_pb2.ModelProto.FromString(data)  # type: ignore[attr-defined]
        SentencePieceProcessor().LoadFromSerializedProto(data)  # which checks the pieces
    except (DecodeError, RuntimeError, ValueError) as error:
        raise ModelFileError(f"{file} is not a SentencePiece model: {error!s:.200}") from None
    if not model.HasField("normalizer_spec") or not all(isinstance(piece.piece, str) for piece in model.pieces):
        raise ModelFileError(f"{file} is cut short, or has a piece that is not UTF-8")
    if model.trainer_spec.model_type != model.trainer_spec.BPE or not model.trainer_spec.byte_fallback:
        raise ModelFileError(f"{file} is not BPE that falls back on bytes, the only SentencePiece that lanewise knows")
    return model
