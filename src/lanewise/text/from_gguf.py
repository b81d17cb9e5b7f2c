"""`tokenizer_from_gguf`: the tokenizer that a GGUF file's metadata describes."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from lanewise.files.errors import ModelFileError
from lanewise.text import backends
from lanewise.text.backends import CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED
from lanewise.text.defaults import sampling_from_gguf
from lanewise.text.pretokenizers import Pretokenizer, find_pretokenizer
from lanewise.text.templates import Templates
from lanewise.text.tokenizer import Tokenizer
from lanewise.text.vocabulary import TURN_OPENERS, Vocabulary, end_tokens

if TYPE_CHECKING:
    import tokenizers

MAX_ADDED_TEXT = 8_000_000  # `tokenizers` takes about 100 bytes for each character, to search for them

_T = TypeVar("_T")
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_TEMPLATE_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # where the file does not say
_RAW_BYTE = re.compile("[\ud800-\udfff]")


class _Fields:
    """The `tokenizer.*` metadata, checked as it is read."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self.is_gemma = str(metadata.get("general.architecture")).startswith("gemma")

    def value(self, name: str, kind: type[_T], default: _T | None = None) -> _T:
        value = self._metadata.get(f"tokenizer.{name}", default)
        if value is None:
            raise ModelFileError(f"the file has no tokenizer.{name}")
        if type(value) is not kind:
            raise ModelFileError(f"tokenizer.{name} must be of type {kind.__name__}, and is {value!r:.40}")
        return value

    def array(self, name: str, *kinds: type, like: list[Any] | None = None) -> list[Any]:
        """`like` gives both the default and the length."""
        values = self.value(name, list, like)
        if not set(map(type, values)) <= set(kinds):
            raise ModelFileError(f"tokenizer.{name} must be a list of {kinds[0].__name__}")
        if like is not None and len(values) != len(like):
            raise ModelFileError(f"tokenizer.{name} has {len(values):,} entries for {len(like):,} tokens")
        return values

    def templates(self) -> dict[str, str]:
        prefix = "tokenizer.chat_template."
        names = [key.removeprefix(prefix) for key in self._metadata if key.startswith(prefix)]
        keys = {"default": "chat_template"} | {name: f"chat_template.{name}" for name in names}
        return {name: source for name, key in keys.items() if (source := self.value(key, str, ""))}

    def roles(self, size: int, defaults: Mapping[str, int]) -> dict[str, int]:
        roles = {role: token for role, token in defaults.items() if token < size}
        for role in (*_END_ROLES, *_TEMPLATE_ROLES.values()):
            name = f"ggml.{role}_token_id"
            if 0 <= (token := self.value(name, int, -1)) < size:  # llama.cpp too passes over one that is not a token
                roles[role] = token
        return roles


def tokenizer_from_gguf(
    metadata: Mapping[str, Any], *, chat_template: str | None = None, pretokenizer: str | None = None
) -> Tokenizer:
    """Metadata that is malformed, or of an unknown kind of tokenizer, raises `ModelFileError`."""
    from tokenizers import AddedToken

    fields = _Fields(metadata)
    model = fields.value("ggml.model", str)
    if model not in ("gpt2", "llama"):
        raise ModelFileError(f"the tokenizer model is {model!r:.40}, and lanewise knows 'gpt2' and 'llama'")
    tokens = fields.array("ggml.tokens", str)
    if not any(tokens):
        raise ModelFileError("tokenizer.ggml.tokens is empty")
    types = np.array(fields.array("ggml.token_type", int, like=[NORMAL] * len(tokens)))
    roles = fields.roles(len(tokens), _SENTENCEPIECE_IDS if model == "llama" else {})

    ids = dict(zip(tokens, range(len(tokens)), strict=True))
    for token in _not_unicode(tokens):  # no text can spell these, though the model may generate them
        ids.pop(token, None)
    ends = end_tokens(ids.get, _having(types, CONTROL))
    types[[*ends, *(ids[name] for name in TURN_OPENERS if name in ids)]] = CONTROL
    controls, unused = _having(types, CONTROL, UNKNOWN), _having(types, UNUSED)
    added = controls | _having(types, USER_DEFINED)
    if sum(len(tokens[token]) for token in added) > MAX_ADDED_TEXT:
        raise ModelFileError(f"its special tokens are longer together than the limit of {MAX_ADDED_TEXT:,} characters")

    if model == "llama":
        if pretokenizer is not None:
            raise ValueError("pretokenizer is for byte-level BPE, and this file's tokenizer is SentencePiece")
        scores = fields.array("ggml.scores", float, int, like=[0.0] * len(tokens))
        adds_space = fields.value("ggml.add_space_prefix", bool, not fields.is_gemma)
        backend, adds_bos = backends.sentencepiece(tokens, ids, scores, types, roles.get("unknown"), adds_space), True
    else:
        family = _pretokenizer(fields, pretokenizer)
        backend, adds_bos = _byte_level(fields, ids, family), family.adds_bos
    backend.add_tokens([AddedToken(tokens[token], normalized=False) for token in added if tokens[token] in ids])

    return Tokenizer(
        backend,
        Vocabulary(len(tokens), lambda id: None if id in unused else tokens[id], model == "gpt2", added, controls),
        bos=roles.get("bos"),
        adds_bos=fields.value("ggml.add_bos_token", bool, adds_bos),
        eos=roles.get("eos"),
        adds_eos=fields.value("ggml.add_eos_token", bool, False),
        stops=ends | {roles[role] for role in _END_ROLES if role in roles},
        templates=Templates(fields.templates(), chat_template),
        named_tokens={name: tokens[roles[role]] for name, role in _TEMPLATE_ROLES.items() if role in roles},
        sampling=sampling_from_gguf(metadata),
    )


def _having(types: NDArray[Any], *wanted: int) -> set[int]:
    return set(np.flatnonzero(np.isin(types, wanted)).tolist())


def _not_unicode(strings: list[str]) -> set[str]:
    return set(filter(_RAW_BYTE.search, strings)) if _RAW_BYTE.search("".join(strings)) else set()


def _pretokenizer(fields: _Fields, chosen: str | None) -> Pretokenizer:
    name = fields.value("ggml.pre", str, "") if chosen is None else chosen
    problem = f"the pre-tokeniser is {name!r:.40}" if name else "the file has no tokenizer.ggml.pre"
    return find_pretokenizer(chosen, name, problem)


def _byte_level(fields: _Fields, ids: dict[str, int], pretokenizer: Pretokenizer) -> "tokenizers.Tokenizer":
    lines = fields.array("ggml.merges", str)
    unreachable = _not_unicode(lines)
    merges = [line for line in lines if line not in unreachable]
    nfc = fields.value("ggml.normalizer.nfc", bool, False)
    return backends.byte_level(ids, merges, "tokenizer.ggml.merges", pretokenizer, nfc)
