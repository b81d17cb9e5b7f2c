"""The options of `generate`, `chat` and `generate_many`, and their checks."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from numbers import Integral, Real
from typing import Any


def check_number(name: str, value: Any, kind: type, least: float, most: float = inf) -> None:
    """`kind` is `Integral` or `Real`."""
    if not issubclass(type(value), kind) or type(value) is bool:
        raise TypeError(
            f"{name} must be {'an integer' if kind is Integral else 'a number'}, not {type(value).__name__}"
        )
    if not least <= value <= most or value == inf:
        wanted = f"at least {least:,g}, and finite" if most == inf else f"from {least:,g} to {most:,}"
        raise ValueError(f"{name} must be {wanted}, not {value}")


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to generate.

    Args:
        max_tokens: The most tokens to generate. By default, it goes on until the model ends its turn.
        temperature: 0 takes the likeliest token. Above that, tokens are drawn at random.
        top_k: Draw only from this many of the likeliest tokens. 0 is no limit.
        top_p: Then only from the fewest whose probability adds up to this.
        min_p: Then only from those that are at least this share as likely as the best.
        repetition_penalty: Above 1, lowers the logits of the last 64 tokens.
        seed: Makes the draws repeatable. By default, they differ each time.
        stop: Text at which to end. It is left out.
    """

    max_tokens: int | None = None
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in "max_tokens", "seed":
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), Integral, 0)
        check_number("temperature", self.temperature, Real, 0)
        check_number("top_k", self.top_k, Integral, 0)
        check_number("top_p", self.top_p, Real, 0, 1)
        check_number("min_p", self.min_p, Real, 0, 1)
        check_number("repetition_penalty", self.repetition_penalty, Real, 0.001, 1000)
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()))
