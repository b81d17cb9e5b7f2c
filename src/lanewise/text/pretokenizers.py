"""How each byte-level vocabulary cuts text into words. A GGUF file gives only the name."""

from typing import NamedTuple

from lanewise.files.errors import ModelFileError


class Pretokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each cuts what the one before left
    whole_words: bool = False  # a word that is a token is taken as it is, whatever the merges would make
    adds_bos: bool = False  # where the file does not say


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_QWEN35 = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"

_FAMILIES = {
    "gpt-2 phi-2 mpt olmo granite-docling": Pretokenizer((_GPT2,)),
    "smollm refact starcoder command-r": Pretokenizer((r"\p{N}", _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3": Pretokenizer((_LLAMA3,), whole_words=True, adds_bos=True),
    "dbrx smaug-bpe": Pretokenizer((_LLAMA3,)),
    "qwen2 deepseek-r1-qwen stablelm2": Pretokenizer((_QWEN2,)),
    "qwen35": Pretokenizer((_QWEN35,)),
    "tekken pixtral": Pretokenizer((_TEKKEN,), whole_words=True, adds_bos=True),
    "deepseek-coder": Pretokenizer(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", r"\p{N}")
    ),
}
PRETOKENIZERS = {name: family for names, family in _FAMILIES.items() for name in names.split()}


def find_pretokenizer(chosen: str | None, declared: str, problem: str) -> Pretokenizer:
    """The user's, or else the file's. `problem` is what to say if the file's is unknown."""
    if (name := declared if chosen is None else chosen) in PRETOKENIZERS:
        return PRETOKENIZERS[name]
    known = ", ".join(PRETOKENIZERS)
    if chosen is not None:
        raise ValueError(f"pretokenizer must be one of {known}, not {chosen!r:.40}")
    raise ModelFileError(f"{problem}. If you know the model's, pass pretokenizer= (--pretokenizer) as one of {known}")
