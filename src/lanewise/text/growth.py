"""A bound on how much a file's steps lengthen a text, since `tokenizers` ends the process when memory runs out."""

import json
from base64 import b64decode
from math import prod
from typing import TYPE_CHECKING, Any

from lanewise.files.errors import ModelFileError
from lanewise.text.unigram import longest_replacement

if TYPE_CHECKING:
    import tokenizers

_MAX_GROWTH = 256  # real tokenizers come to 16 at most, or to 152 with a character map
_NEVER_LONGER = "Split", "Digits", "Punctuation", "WhitespaceSplit", "Strip"


def check_growth(backend: tokenizers.Tokenizer, where: str) -> None:
    steps = [json.loads(step.__getstate__()) for step in (backend.normalizer, backend.pre_tokenizer) if step]
    if prod(map(_growth, steps)) > _MAX_GROWTH:
        raise ModelFileError(f"{where} has steps that could make a text over {_MAX_GROWTH} times as long")


def _growth(step: dict[str, Any]) -> int:
    """Roughly. Steps compound."""
    if step["type"] == "Sequence":
        return prod(map(_growth, step.get("normalizers") or step.get("pretokenizers") or []))
    if step["type"] in _NEVER_LONGER:
        return 1
    if step["type"] == "Precompiled":
        return 1 + longest_replacement(b64decode(step["precompiled_charsmap"]))
    return 1 + len(step.get("content") or step.get("prepend") or " ")
