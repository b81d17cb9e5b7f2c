"""The output: a line of JSON for each line of the input."""

import json
from collections.abc import Mapping
from datetime import date
from typing import Any

DATE = "template_date"
_OURS = frozenset({"job", "index", DATE, "text", "log_probability", "tokens", "error", "line"})


def opening(tag: str, position: int) -> bytes:
    """What a record starts with, by which even half of one can be recognised."""
    return f'{{"job": "{tag}", "index": {position}, '.encode()


def record(tag: str, position: int, fields: Mapping[str, Any], result: Mapping[str, Any]) -> bytes:
    carried = {_free_name(name, fields) if name in _OURS else name: value for name, value in fields.items()}
    text = json.dumps({**carried, **result}, ensure_ascii=False).removeprefix("{")
    # Half a surrogate pair has no UTF-8, and Python's escape for it is also JSON's.
    return opening(tag, position) + text.encode(errors="backslashreplace") + b"\n"


def failure_in(record: bytes) -> str | None:
    fields = json.loads(record)
    return f"line {fields['line']}: {fields['error']}" if "error" in fields else None


def date_in(record: bytes) -> date | None:
    return date.fromisoformat(str(text)) if (text := json.loads(record).get(DATE)) else None


def _free_name(name: str, taken: Mapping[str, Any]) -> str:
    while name in taken:
        name = f"input_{name}"
    return name
