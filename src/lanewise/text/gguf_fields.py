"""What a GGUF file's metadata says of its tokenizer, checked as it is read."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from lanewise.files.errors import ModelFileError
from lanewise.text import wordpiece
from lanewise.text.backends import CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED
from lanewise.text.vocabulary import MISLABELLED_CONTROLS, end_tokens

END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")

_ROLES = (*END_ROLES, "bos", "unknown", "padding", "cls", "seperator")  # spelt as in GGUF
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # where the file does not say
_BERT_TOKENS = {"unknown": "[UNK]", "cls": "[CLS]", "seperator": "[SEP]"}  # likewise
_RAW_BYTE = re.compile("[\ud800-\udfff]")


class Fields:
    """The `tokenizer.*` keys."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self.architecture = str(metadata.get("general.architecture"))

    def value[T](self, name: str, kind: type[T], default: T | None = None) -> T:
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

    def merges(self) -> list[str]:
        lines = self.array("ggml.merges", str)
        unreachable = _not_unicode(lines)
        return [line for line in lines if line not in unreachable]

    def charsmap(self) -> bytes:
        """Files have it as signed bytes or as unsigned."""
        name = "ggml.precompiled_charsmap"
        return bytes(byte & 0xFF for byte in self.array(name, int)) if f"tokenizer.{name}" in self._metadata else b""


class Tokens:
    """A file's tokens: their spellings, their types, and the roles that some have."""

    def __init__(self, fields: Fields, model: str) -> None:
        spellings = fields.array("ggml.tokens", str)
        if not any(spellings):
            raise ModelFileError("tokenizer.ggml.tokens is empty")
        self.types = np.array(fields.array("ggml.token_type", int, like=[NORMAL] * len(spellings)))
        self.roles = _roles(fields, model, spellings)
        if model == "t5" and (unknowns := self._having(UNKNOWN)):  # the converter may give only the type
            self.roles.setdefault("unknown", min(unknowns))
        if model == "bert":
            self.types[[self.roles[role] for role in _BERT_TOKENS if role in self.roles]] = CONTROL
            spellings = wordpiece.from_gguf_spelling(spellings, self._having(CONTROL, UNKNOWN))
        self.spellings: list[str] = spellings

        self.ids = ids = dict(zip(spellings, range(len(spellings)), strict=True))
        for spelling in _not_unicode(spellings):  # no text can spell these, though the model may generate them
            ids.pop(spelling, None)
        self.ends = end_tokens(ids.get, self._having(CONTROL))
        self.types[[*self.ends, *(ids[name] for name in MISLABELLED_CONTROLS if name in ids)]] = CONTROL
        self.controls, self.unused = self._having(CONTROL, UNKNOWN), self._having(UNUSED)
        self.added = self.controls | self._having(USER_DEFINED)

    @property
    def unknown(self) -> str | None:
        spelling = self.spellings[self.roles["unknown"]] if "unknown" in self.roles else None
        return spelling if spelling in self.ids else None

    def speller(self) -> Callable[[int], str | None]:
        """It holds only what it needs, since it lives as long as the tokenizer."""
        spellings, unused = self.spellings, self.unused
        return lambda token: None if token in unused else spellings[token]

    def _having(self, *wanted: int) -> set[int]:
        return set(np.flatnonzero(np.isin(self.types, wanted)).tolist())


def _roles(fields: Fields, model: str, spellings: list[str]) -> dict[str, int]:
    usual = _SENTENCEPIECE_IDS if model == "llama" else {}
    if model == "bert":
        usual = {role: spellings.index(name) for role, name in _BERT_TOKENS.items() if name in spellings}
    roles = {role: token for role, token in usual.items() if token < len(spellings)}
    for role in _ROLES:
        token = fields.value(f"ggml.{role}_token_id", int, -1)
        if 0 <= token < len(spellings):  # llama.cpp too passes over one that is not a token
            roles[role] = token
    return roles


def _not_unicode(strings: list[str]) -> set[str]:
    return set(filter(_RAW_BYTE.search, strings)) if _RAW_BYTE.search("".join(strings)) else set()
