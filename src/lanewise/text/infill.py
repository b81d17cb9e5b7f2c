"""Fill-in-the-middle: the tokens with which each family asks for the text between a prefix and a suffix."""

from collections.abc import Callable
from typing import NamedTuple


class _Markers(NamedTuple):
    before_first: str
    before_second: str
    before_middle: str | None
    is_suffix_first: bool = False
    spaces_prefix: bool = False  # as SentencePiece does at the start of a text


_FAMILIES = (
    _Markers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    _Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3, SmolLM
    _Markers("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    _Markers("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),  # DeepSeek
    _Markers("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    _Markers("▁<PRE>", "▁<SUF>", "▁<MID>", spaces_prefix=True),  # CodeLlama
    _Markers("[SUFFIX]", "[PREFIX]", None, is_suffix_first=True, spaces_prefix=True),  # Codestral
)
_ENDS = "▁<EOT>", "<|file_separator|>", "<file_sep>", "<|EOT|>", "[MIDDLE]"  # besides those of any reply


class Infill:
    """`find` gives the token with a spelling, if there is one."""

    def __init__(self, find: Callable[[str], int | None]) -> None:
        for markers in _FAMILIES:
            spellings = [spelling for spelling in markers[:3] if isinstance(spelling, str)]
            self._tokens = [token for token in map(find, spellings) if token is not None]
            if len(self._tokens) == len(spellings):
                break
        else:
            raise ValueError("this model cannot take a suffix: its vocabulary has no tokens for filling in the middle")
        self._is_suffix_first, self.spaces_prefix = markers.is_suffix_first, markers.spaces_prefix
        self.stops = {*self._tokens, *(token for token in map(find, _ENDS) if token is not None)}

    def frame(self, prefix: list[int], suffix: list[int]) -> list[int]:
        first, second = (suffix, prefix) if self._is_suffix_first else (prefix, suffix)
        before_first, before_second, *before_middle = self._tokens
        return [before_first, *first, before_second, *second, *before_middle]
