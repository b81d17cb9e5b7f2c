"""Kinds of option that several commands share."""

import re
from typing import Annotated

from cyclopts import Parameter, validators

Repeatable = Parameter(negative=())
Count = Annotated[int, Parameter(validator=validators.Number(gte=1))]
Rounds = Annotated[int, Parameter(validator=validators.Number(gte=3))]


def parse_shape(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text)):
        raise ValueError(f"--shape must be ROWSxCOLUMNS, such as 1024x4096, not {text!r}")
    return int(match[1]), int(match[2])
