"""The output: a line of JSON for each line of the input."""

import json
from collections.abc import Mapping
from datetime import date
from typing import Any

from lanewise.engine import NUMERICS

DATE = "template_date"
_OURS = {
    *("job", "index", DATE, "text", "finish_reason", "usage", "log_probability", "tokens"),
    *("assistant_message", "token_ids", "token_logprobs", "error", "line", "numerics"),
}


def opening(tag: str, position: int) -> bytes:
    """What a record starts with, by which even half of one can be recognised."""
    return f'{{"job": "{tag}", "index": {position}, '.encode()


def record(tag: str, position: int, fields: Mapping[str, Any], result: Mapping[str, Any]) -> bytes:
    carried = {_free_name(name, fields) if name in _OURS else name: value for name, value in fields.items()}
    text = json.dumps(_finite({**carried, **result, "numerics": NUMERICS}), ensure_ascii=False).removeprefix("{")
    # Half a surrogate pair has no UTF-8, and Python's escape for it is also JSON's.
    return opening(tag, position) + text.encode(errors="backslashreplace") + b"\n"


def failure_in(record: bytes) -> str | None:
    fields = json.loads(record)
    return f"line {fields['line']}: {fields['error']}" if "error" in fields else None


def date_in(record: bytes) -> date | None:
    return date.fromisoformat(str(text)) if (text := json.loads(record).get(DATE)) else None


def numerics_in(record: bytes) -> int:
    """Ours is the last field. Version 0.2 wrote none, and may have carried a line's own under that name."""
    name, value = json.loads(record).popitem()
    return value if name == "numerics" and isinstance(value, int) else 1


def _finite(value: Any) -> Any:
    """With null for each infinity, which JSON lacks."""
    return json.loads(json.dumps(value), parse_constant=lambda _: None)


def _free_name(name: str, taken: Mapping[str, Any]) -> str:
    while name in taken:
        name = f"input_{name}"
    return name
