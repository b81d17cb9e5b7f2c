"""What a reply is made of."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str  # a JSON object


Part = Content | Reasoning | Call
