"""A model's settings, by their GGUF names less the architecture's prefix. Nothing in them is trusted."""

from collections.abc import Callable, Mapping
from typing import Any

from lanewise.files.errors import ModelFileError

MAX_COUNT = (1 << 31) - 1


class Settings:
    """Without a default, a setting is required. With a `block`, it may be a list that has a value for each."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values, self._unread = values, dict.fromkeys(values)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def _get(self, key: str, default: Any, block: int | None, wanted: str, is_valid: Callable[[Any], bool]) -> Any:
        if key not in self._values:
            if default is None:
                raise ModelFileError(f"it lacks the setting {key}")
            return default
        self._unread.pop(key, None)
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
        return int(self._get(key, default, block, wanted, lambda v: isinstance(v, int) and least <= v <= most))

    def number(self, key: str, default: float | None = None) -> float:
        """A zero means that it is not set."""
        if default is not None and self._values.get(key) == 0:
            self.ignore(key)
            return default
        wanted = "a positive number"
        return float(self._get(key, default, None, wanted, lambda v: type(v) in (int, float) and 1e-30 < v < 1e30))

    def choice(self, key: str, *choices: Any) -> Any:
        """The first is the default."""
        return self._get(key, choices[0], None, " or ".join(map(repr, choices)), lambda v: v in choices)

    def is_list(self, key: str) -> bool:
        return isinstance(self._values.get(key), list)

    def ignore(self, *keys: str) -> None:
        for key in keys:
            self._unread.pop(key, None)

    def refuse_unread(self) -> None:
        if self._unread:
            raise ModelFileError(f"lanewise does not support its setting {', '.join(self._unread):.300}")
