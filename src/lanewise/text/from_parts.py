"""What a folder's tokenizer.json would hold, from vocab.json and merges.txt or from SentencePiece's tokenizer.model.

Those files leave the steps around BPE to the class that transformers picks for them.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lanewise.files.choosing import MERGES, SENTENCEPIECE, VOCAB
from lanewise.files.errors import ModelFileError
from lanewise.files.json import read_json, read_small
from lanewise.text import backends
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
}
_PRETOKENIZERS = {"GPT2Tokenizer": "gpt-2", "Qwen2Tokenizer": "qwen2", "Qwen3_5Tokenizer": "qwen35"}
_END_OF_TEXT = "<|endoftext|>"


def backend_from_parts(
    path: Path,
    config: Mapping[str, Any],
    model_config: Mapping[str, Any],
    listed: Mapping[int, "tokenizers.AddedToken"],
    pretokenizer: str | None,
) -> Built:
    kind = _tokenizer_class(config, model_config)
    if not (path / SENTENCEPIECE).exists() or (kind in _PRETOKENIZERS and (path / VOCAB).exists()):
        backend, named = _byte_level(path, kind, config, pretokenizer)
    elif pretokenizer is not None:
        raise ValueError(f"pretokenizer is for byte-level BPE, and the tokenizer in {path} is SentencePiece")
    else:
        backend, named = _sentencepiece(path / SENTENCEPIECE, kind, config, listed)
    backend.add_tokens([entry for entry in listed.values() if backend.token_to_id(entry.content) is not None])
    return backend, named


def _tokenizer_class(config: Mapping[str, Any], model_config: Mapping[str, Any]) -> str:
    model_type = str(model_config.get("model_type"))
    usual = next((name for start, name in _CLASSES.items() if model_type.startswith(start)), "")
    declared = str(config.get("tokenizer_class") or model_config.get("tokenizer_class") or usual).removesuffix("Fast")
    if model_type.startswith(("qwen2", "qwen3_5")):  # often published with the wrong class
        return usual
    if model_type in ("mistral", "mixtral") and declared == "LlamaTokenizer":  # read as their own file describes
        return ""
    return declared


def _byte_level(path: Path, kind: str, config: Mapping[str, Any], pretokenizer: str | None) -> Built:
    from tokenizers import pre_tokenizers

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
    roles = "eos_token", "unk_token", "pad_token" if is_qwen else "bos_token"
    return backend, dict.fromkeys(roles, _END_OF_TEXT) if _END_OF_TEXT in ids else {}


def _sentencepiece(
    file: Path, kind: str, config: Mapping[str, Any], listed: Mapping[int, "tokenizers.AddedToken"]
) -> Built:
    from tokenizers import AddedToken, pre_tokenizers

    model = _read_model(file)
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
    backend = backends.sentencepiece(tokens, ids, scores, np.array(types), types.index(UNKNOWN), always_adds)
    if adds_space and not always_adds:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, "always" if is_legacy else "first", split=False)

    whole = [(text, type) for text, type in zip(tokens, types, strict=True) if type in (UNKNOWN, CONTROL, USER_DEFINED)]
    backend.add_tokens([AddedToken(text, normalized=False, special=type != USER_DEFINED) for text, type in whole])
    roles = {f"{role}_token": getattr(trainer, f"{role}_id") for role in ("unk", "bos", "eos", "pad")}
    return backend, {name: tokens[token] for name, token in roles.items() if 0 <= token < len(tokens)}


def _read_model(file: Path) -> Any:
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
