"""The tokens that a model expects around a text, or around two, as a cross-encoder reads a query and a document."""

from typing import NamedTuple


class Frame(NamedTuple):
    bos: int | None
    adds_bos: bool
    eos: int | None
    adds_eos: bool
    separator: tuple[int, ...]  # between the texts of a pair

    @property
    def head(self) -> list[int]:
        return [self.bos] if self.adds_bos and self.bos is not None else []

    @property
    def tail(self) -> list[int]:
        return [self.eos] if self.adds_eos and self.eos is not None else []

    def room(self, most: int, is_pair: bool = False) -> int:
        """What it leaves of `most` tokens."""
        own = len(self.head) + len(self.tail) + (len(self.separator) if is_pair else 0)
        if most < own:
            raise ValueError(f"most must be at least {own}, for the tokens that frame the text, not {most}")
        return most - own

    def pair(self, first: list[int], second: list[int], room: int) -> Pair:
        kept_first, kept_second = _longest_first(len(first), len(second), room)
        opening = [*self.head, *first[:kept_first]]
        return Pair(
            tokens=[*opening, *self.separator, *second[:kept_second], *self.tail],
            second=len(opening) + bool(self.separator),
            is_cut=len(first) + len(second) > room,
        )


class Pair(NamedTuple):
    tokens: list[int]
    second: int  # where BERT's token type 1 starts: just after the first separator
    is_cut: bool


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each text keeps. The longer gives way until they are level, and then keeps any odd token."""
    if first > second:
        return _longest_first(second, first, room)[::-1]
    shorter = min(first, room // 2)
    return shorter, min(second, room - shorter)
