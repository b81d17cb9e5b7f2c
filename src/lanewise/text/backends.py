"""The kinds of BPE that lanewise builds in `tokenizers`, from a vocabulary that came without its steps."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lanewise.files.errors import ModelFileError
from lanewise.text.failures import BlameFile
from lanewise.text.pretokenizers import Pretokenizer
from lanewise.text.sentencepiece import merges_by_score
from lanewise.text.vocabulary import SPACE

if TYPE_CHECKING:
    import tokenizers

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # SentencePiece's types of token, and so GGUF's


def byte_level(
    ids: dict[str, int], lines: list[str], where: str, pretokenizer: Pretokenizer, nfc: bool
) -> tokenizers.Tokenizer:
    """Each line is a merge, as two tokens with a space between. Errors say `where` the lines are from."""
    from tokenizers import decoders, normalizers

    backend = _with_merges(ids, lines, where, ignore_merges=pretokenizer.whole_words)
    if nfc:
        backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer, backend.decoder = word_cutter(pretokenizer), decoders.ByteLevel()
    return backend


def word_cutter(pretokenizer: Pretokenizer) -> tokenizers.pre_tokenizers.PreTokenizer:
    from tokenizers import Regex, pre_tokenizers

    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pretokenizer.patterns]
    to_letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([*cuts, to_letters])


def gemma4(ids: dict[str, int], lines: list[str], where: str, unknown: str | None) -> tokenizers.Tokenizer:
    """SentencePiece's spellings and bytes, but with a list of merges, which run over the whole text."""
    from tokenizers import normalizers

    backend = _with_merges(ids, lines, where, unk_token=unknown, byte_fallback=True)
    backend.normalizer = normalizers.Replace(" ", SPACE)
    return backend


def _with_merges(ids: dict[str, int], lines: list[str], where: str, **options: Any) -> tokenizers.Tokenizer:
    from tokenizers import Tokenizer, models

    merges = [line.partition(" ")[::2] for line in lines]
    # `tokenizers` panics on a merge that is longer than every token, so its own check comes too late.
    for left, right in merges:
        if left + right not in ids:
            raise ModelFileError(f"{where} makes {left + right!r:.40}, which is not a token")
    with BlameFile(f"{where} does not fit the tokens"):
        return Tokenizer(models.BPE(ids, merges, **options))


def sentencepiece(
    tokens: list[str],
    ids: dict[str, int],
    scores: Sequence[float],
    types: NDArray[Any],
    unknown: str | None,
    adds_space: bool,
) -> tokenizers.Tokenizer:
    from tokenizers import Tokenizer, models, normalizers

    merges = merges_by_score(tokens, ids, scores, np.isin(types, (NORMAL, USER_DEFINED)))
    backend = Tokenizer(models.BPE(ids, merges, unk_token=unknown, byte_fallback=True))
    prefix = [normalizers.Prepend(SPACE)] if adds_space else []
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    return backend
