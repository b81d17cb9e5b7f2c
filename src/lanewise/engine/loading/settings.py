"""A model's settings, by their GGUF names less the architecture's prefix. Nothing in them is trusted.

A setting is refused only if the reference reads it for that architecture and lanewise does not implement its value. The
reference is llama.cpp for a GGUF file, and transformers for a folder. Published files have many that nothing reads.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lanewise.files.errors import ModelFileError

MAX_COUNT = (1 << 31) - 1


def refuse_other_values(values: Mapping[str, Any], implemented: Mapping[str, Sequence[Any]]) -> None:
    """For the settings that the reference reads, and of which lanewise implements only some values."""
    for key, choices in implemented.items():
        if values.get(key) is not None:
            Settings(values).choice(key, *choices)


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 1e-30 < value < 1e30


class Settings:
    """Without a default, a setting is required. With a `block`, it may be a list that has a value for each."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def _get(self, key: str, default: Any, block: int | None, wanted: str, is_valid: Callable[[Any], bool]) -> Any:
        if key not in self._values:
            if default is None:
                raise ModelFileError(f"it lacks the setting {key}")
            return default
        value = self._values[key]
        if block is not None and isinstance(value, list) and len(value) == self._values.get("block_count"):
            value = value[block]
        if not is_valid(value):
            raise ModelFileError(f"its setting {key} is {value!r:.60}, and must be {wanted}")
        return value

    def count(
        self, key: str, default: int | None = None, *, block: int | None = None, least: int = 1, most: int = MAX_COUNT
    ) -> int:
        wanted = f"a whole number from {least} to {most:,}" if least < most else str(least)

        def is_valid(value: Any) -> bool:
            return isinstance(value, int | float) and least <= value <= most and value == int(value)

        return int(self._get(key, default, block, wanted, is_valid))

    def number(self, key: str, default: float | None = None) -> float:
        """A zero means that it is not set."""
        if default is not None and self._values.get(key) == 0:
            return default
        return float(self._get(key, default, None, "a positive number", _is_positive))

    def numbers(self, key: str) -> list[float]:
        wanted = "a list of positive numbers"
        return list(self._get(key, None, None, wanted, lambda v: isinstance(v, list) and all(map(_is_positive, v))))

    def choice(self, key: str, *choices: Any) -> Any:
        """The first is the default."""
        return self._get(key, choices[0], None, " or ".join(map(repr, choices)), lambda v: v in choices)

    def replaced(self, key: str, value: Any) -> Settings:
        return Settings({**self._values, key: value})

    def under(self, prefix: str) -> Settings | None:
        values = {key.removeprefix(prefix): value for key, value in self._values.items() if key.startswith(prefix)}
        return Settings(values) if values else None

    def is_list(self, key: str) -> bool:
        return isinstance(self._values.get(key), list)
