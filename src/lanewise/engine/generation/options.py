"""The options of `generate`, `chat` and `generate_many`, and their checks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from math import inf
from numbers import Integral, Real
from sys import float_info
from typing import Any

import numpy as np

_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (Integral, 0, inf),
    "seed": (Integral, 0, inf),
    "temperature": (Real, 0, inf),
    "top_k": (Integral, 0, inf),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "repetition_penalty": (Real, 0.001, 1000),
}


def check_number(name: str, value: Any, kind: type, least: float, most: float = inf) -> Any:
    """`kind` is `Integral` or `Real`. Returns Python's own int or float, since NumPy's narrow ones wrap round."""
    if not issubclass(type(value), kind) or type(value) is bool:
        raise TypeError(
            f"{name} must be {'an integer' if kind is Integral else 'a number'}, not {type(value).__name__}"
        )
    value = value.item() if isinstance(value, np.generic) else value
    if not least <= value <= min(most, float_info.max):
        wanted = f"at least {least:,g}, and finite" if most == inf else f"from {least:,g} to {most:,}"
        raise ValueError(f"{name} must be {wanted}, not {value}")
    return int(value) if kind is Integral else float(value)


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
        for name, allowed in _RANGES.items():
            if (value := getattr(self, name)) is not None or name not in ("max_tokens", "seed"):
                object.__setattr__(self, name, check_number(name, value, *allowed))
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()))


def options_from(given: Mapping[str, Any]) -> Options:
    known = [field.name for field in fields(Options)]
    if unknown := [name for name in given if name not in known]:
        raise TypeError(
            f"unknown option {unknown[0]!r}: the options are {', '.join(known)}. "
            "A chat template's variables, such as tools, go to tokenize_chat"
        )
    return Options(**given)
