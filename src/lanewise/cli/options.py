"""Kinds of option that several commands share."""

import re
from dataclasses import dataclass
from typing import Annotated, Literal

from cyclopts import Parameter, validators

from lanewise.engine.generation.options import Options
from lanewise.engine.loading import load
from lanewise.engine.model import Model

Repeatable = Parameter(negative=())
Count = Annotated[int, Parameter(validator=validators.Number(gte=1))]
Rounds = Annotated[int, Parameter(validator=validators.Number(gte=3))]
Flag = Annotated[bool, Parameter(negative=())]
Sampling = Annotated[Options, Parameter(name="*", group="Generating", negative=())]


@Parameter(name="*", group="Loading")
@dataclass(frozen=True, kw_only=True)
class Loading:
    """How to load a model.

    Args:
        quantize: Q8_0, Q4_K or Q4_0, for the matrices that are stored as floats.
        threads: The most to use. By default, the usable cores.
        context: The most tokens in a sequence. By default, the model's own limit.
        layout: By default, the fastest that fits in memory.
    """

    quantize: str | None = None
    threads: int | None = None
    context: int | None = None
    layout: Literal["compact", "expanded", "mapped"] | None = None

    def load(self, source: str) -> Model:
        return load(source, self.threads, self.context, quantize=self.quantize, layout=self.layout)

    def draft(self, source: str | None) -> Model | Literal["lookup"] | None:
        if source is None:
            return None
        return "lookup" if source == "lookup" else load(source, self.threads, quantize=self.quantize)


def parse_shape(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text)):
        raise ValueError(f"--shape must be ROWSxCOLUMNS, such as 1024x4096, not {text!r}")
    return int(match[1]), int(match[2])
