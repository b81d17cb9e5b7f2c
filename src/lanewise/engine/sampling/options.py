"""The options of `generate`, `chat` and `generate_many`, and their checks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from math import inf
from numbers import Integral, Real
from sys import float_info
from typing import Any

import numpy as np

from lanewise.engine.loading.settings import MAX_COUNT
from lanewise.files.errors import ModelFileError
from lanewise.text.stream import checked_stops

GREEDY: dict[str, Any] = {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_CONSTRAINTS = "schema", "regex", "grammar"
_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (Integral, 0, inf),
    "seed": (Integral, 0, inf),
    "temperature": (Real, 0, inf),
    "top_k": (Integral, 0, inf),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "repetition_penalty": (Real, 0.001, 1000),
    "presence_penalty": (Real, -100, 100),
    "frequency_penalty": (Real, -100, 100),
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


def _checked_biases(given: object) -> dict[int, float] | None:
    """JSON has only texts as keys, so an id may be one. Minus infinity bans a token."""
    if not isinstance(given, Mapping | None):
        raise TypeError(f"logit_bias must be a dict from token ids to numbers, not {type(given).__name__}")
    biases = {}
    for token, bias in (given or {}).items():
        token = int(token) if isinstance(token, str) and token.isdecimal() else token
        token = check_number("a token id in logit_bias", token, Integral, 0, MAX_COUNT)
        biases[token] = -inf if bias == -inf else check_number("a value in logit_bias", bias, Real, -1e30, 1e30)
    return dict(sorted(biases.items())) or None


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to generate. The five options of sampling default to the model's own values, unless the temperature is 0.

    Args:
        max_tokens: The most tokens to generate. By default, it goes on until the model ends its turn.
        temperature: 0 takes the likeliest token. Above that, tokens are drawn at random.
        top_k: Draw only from this many of the likeliest tokens. 0 is no limit.
        top_p: Then only from the fewest whose probability adds up to this.
        min_p: Then only from those that are at least this share as likely as the best.
        repetition_penalty: Above 1, lowers the logits of the last 64 tokens.
        presence_penalty: Is taken from the logit of each token that the reply has so far.
        frequency_penalty: The same, for each time that it has it.
        logit_bias: For some token ids, what to add to their logits.
        ignore_eos: Go on past the end of the model's turn.
        seed: Makes the draws repeatable. By default, they differ each time.
        stop: Text, or token ids, at which to end. It is left out.
        schema: A JSON schema for the text to follow.
        regex: A regular expression for the whole text to match.
        grammar: A grammar for the text to follow, in Lark or GBNF.
    """

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    ignore_eos: bool = False
    seed: int | None = None
    stop: Sequence[str | int] = ()
    schema: Mapping[str, Any] | None = None
    regex: str | None = None
    grammar: str | None = None

    def __post_init__(self) -> None:
        for name, allowed in _RANGES.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, check_number(name, value, *allowed))
        for name in "presence_penalty", "frequency_penalty":
            object.__setattr__(self, name, getattr(self, name) or 0.0)
        object.__setattr__(self, "stop", checked_stops(self.stop))
        object.__setattr__(self, "logit_bias", _checked_biases(self.logit_bias))
        if not isinstance(self.ignore_eos, bool | np.bool_ | None):
            raise TypeError(f"ignore_eos must be True or False, not {self.ignore_eos!r:.40}")
        self._check_constraints()

    def _check_constraints(self) -> None:
        given = [name for name in _CONSTRAINTS if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(f"give only one of {' and '.join(given)}")
        if self.ignore_eos and given:
            raise ValueError(f"ignore_eos cannot go with a {given[0]}, which ends the reply when it is complete")
        for name, text in ("regex", self.regex), ("grammar", self.grammar):
            if not isinstance(text, str | None):
                raise TypeError(f"{name} must be a str, not {type(text).__name__}")
        if not isinstance(self.schema, Mapping | None):
            raise TypeError(f"schema must be a JSON schema as a dict, not {type(self.schema).__name__}")

    @property
    def constraint(self) -> str | None:
        """The name of the option that constrains the text, if any does."""
        return next((name for name in _CONSTRAINTS if getattr(self, name) is not None), None)

    def with_defaults(self, defaults: Mapping[str, Any]) -> Options:
        """A model's defaults are a recipe for drawing at random, so asking for the likeliest token sets them aside."""
        recipe = GREEDY if self.temperature == 0 else defaults
        try:
            return replace(self, **{name: value for name, value in recipe.items() if getattr(self, name) is None})
        except (TypeError, ValueError) as error:
            raise ModelFileError(f"the model's own default is unusable, so give another: {error}") from None


NAMES = tuple(field.name for field in fields(Options))


def split_options(given: Mapping[str, Any]) -> tuple[Options, dict[str, Any]]:
    """The options; and the rest, which say how to read the prompt."""
    if not isinstance(given, Mapping):
        raise TypeError(f"a request's options must be a dict, not {type(given).__name__}")
    options = Options(**{name: value for name, value in given.items() if name in NAMES})
    return options, {name: value for name, value in given.items() if name not in NAMES}
