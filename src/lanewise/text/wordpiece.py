"""WordPiece, as BERT uses it."""

from collections.abc import Mapping, Set
from typing import TYPE_CHECKING, Any

from lanewise.files.errors import ModelFileError
from lanewise.text.vocabulary import SPACE

if TYPE_CHECKING:
    import tokenizers

PREFIX = "##"  # of a piece that continues a word
USUAL_TOKENS = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "cls", "sep", "pad", "mask")}
_SWITCHES = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def wordpiece(
    ids: dict[str, int], unknown: str, lowercase: bool = True, strip_accents: bool | None = None
) -> tokenizers.Tokenizer:
    """Accents go with the case, unless `strip_accents` says."""
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

    backend = Tokenizer(models.WordPiece(ids, unk_token=unknown))
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return backend


def from_gguf_spelling(tokens: list[str], controls: Set[int]) -> list[str]:
    """GGUF marks the pieces that start a word, where WordPiece marks the others."""

    def respelt(piece: str) -> str:
        starts_word = piece.startswith(SPACE) and piece != SPACE
        return piece.removeprefix(SPACE) if starts_word else PREFIX + piece

    return [piece if token in controls else respelt(piece) for token, piece in enumerate(tokens)]


def to_gguf_spelling(piece: str) -> str:
    return piece.removeprefix(PREFIX) if piece.startswith(PREFIX) else SPACE + piece


def follow_settings(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
    """BERT's class in transformers trusts tokenizer_config.json over tokenizer.json."""
    from tokenizers import normalizers

    if not isinstance(normalizer := backend.normalizer, normalizers.BertNormalizer):
        return
    for key, switch in _SWITCHES.items():
        if (value := config.get(key)) is None:
            continue
        if not isinstance(value, bool):
            raise ModelFileError(f"the {key} of tokenizer_config.json must be true or false, and is {value!r:.40}")
        setattr(normalizer, switch, value)
