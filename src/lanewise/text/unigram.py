"""SentencePiece's Unigram, as XLM-RoBERTa uses it."""

import json
from collections.abc import Iterable, Set
from typing import TYPE_CHECKING

from lanewise.files.errors import ModelFileError
from lanewise.text.vocabulary import SPACE

if TYPE_CHECKING:
    import tokenizers

_HEADER = 4  # bytes, which give the size of the trie that comes before a character map's replacements


def text_model(
    pieces: Iterable[tuple[str, float]], unknown: int | None, hidden: Set[int], byte_fallback: bool = False
) -> tokenizers.models.Unigram:
    """From spellings with their scores. No text makes a `hidden` token.

    The library would make `</s>` of its letters like any other piece, so quoting alone could not keep it text.
    """
    from tokenizers import models

    shown = [("", 0.0) if token in hidden else (text, score) for token, (text, score) in enumerate(pieces)]
    return models.Unigram(shown, unknown, byte_fallback)


def hide_controls(backend: tokenizers.Tokenizer, controls: Set[int]) -> None:
    """They must be added tokens already, which keep their ids."""
    model = json.loads(backend.model.__getstate__())
    backend.model = text_model(model["vocab"], model["unk_id"], controls, model["byte_fallback"])


def cut_at_whitespace(backend: tokenizers.Tokenizer) -> None:
    """Each word gets one space in front, however many it had."""
    from tokenizers import pre_tokenizers

    words, spaces = pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(SPACE, "always")
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, spaces])


def add_steps(backend: tokenizers.Tokenizer, charsmap: bytes, adds_space: bool, merges_spaces: bool) -> None:
    """What SentencePiece does to a text before it looks for pieces."""
    from tokenizers import normalizers, pre_tokenizers

    if charsmap:
        longest_replacement(charsmap)  # the library would take the size of the trie on trust
    steps: list[normalizers.Normalizer] = [normalizers.Precompiled(charsmap)] if charsmap else []
    if merges_spaces:
        cut_at_whitespace(backend)
    else:
        steps += [normalizers.Prepend(SPACE)] if adds_space else []
        backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, "never")
    backend.normalizer = normalizers.Sequence(steps)


def longest_replacement(charsmap: bytes) -> int:
    """The most characters that a precompiled_charsmap makes of one."""
    start = _HEADER + int.from_bytes(charsmap[:_HEADER], "little")
    if start > len(charsmap):
        raise ModelFileError("the tokenizer's precompiled_charsmap is cut short")
    return max(map(len, charsmap[start:].decode(errors="replace").split("\0")))
