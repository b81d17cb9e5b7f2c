"""How large a template's values are, and how large an operation's result would be."""

import re
from collections.abc import Sequence
from math import inf
from string import Formatter
from typing import Any

MAX_INTEGER_BITS = 70  # with more, enough keys could share a hash to make a dict very slow
_ITEM = 4  # characters that any value counts as, besides its text
_COMPARISONS = 1000  # that count as one character
_WIDE_PERCENT_FIELD = re.compile(r"[%)]([-+ #.\d]{0,9}(\*|\d{3})|[-+ #.\d]{10})")
_WIDE_SPECIFICATION = re.compile(r"\{|\d{3}")


def size_of(value: Any, enough: float = inf, indent: int = 0) -> int:
    """About how many characters a value prints as. Shared parts count each time, so counting stops at `enough`."""
    size, pending = 0, [(iter([value]), 0)]
    while pending:
        items, margin = pending.pop()
        for item in items:
            size += _ITEM + margin
            if isinstance(item, str | bytes):
                size += len(item)
            elif isinstance(item, dict):
                pending += (iter(item), margin + indent), (iter(item.values()), margin + indent)
            elif isinstance(item, list | tuple):
                pending.append((iter(item), margin + indent))
            else:  # a view of a dict, or a method, may print all that it belongs to
                size += len(repr(item))
            if size > enough:
                return size
    return size


def forecast(operation: str, *operands: Any) -> float:
    """The size of the result, or of the work, for the operations where it can be far more than they are given."""
    match operation, operands:
        case "*", (int(count), items) | (items, int(count)) if isinstance(items, Sequence):
            return count * (len(items) if isinstance(items, str | bytes) else size_of(items) - _ITEM)
        case "**" | "round", (int() | float(), int(exponent), *_) if abs(exponent) > MAX_INTEGER_BITS:
            return inf
        case "%" | "format", (str() | bytes() as text, *values):
            widest = inf if _WIDE_PERCENT_FIELD.search(str(text)) else max(map(size_of, values), default=0)
            return (str(text).count("%") or 1) * widest
        case "str.format", (text, *values):
            fields = [field or "" for _, _, field, _ in Formatter().parse(text)]
            widest = max(map(size_of, values), default=0)
            return inf if any(map(_WIDE_SPECIFICATION.search, fields)) else len(fields) * widest
        case "replace", (text, old, new, *_):
            found = text.count(old) if isinstance(text, bytes) else str(text).count(str(old))
            return found * len(str(new))
        case "join", (items, separator, *_):
            return len(items) * len(str(separator))
        case "sum", (_, *options) if any(isinstance(start, list | tuple) for start in options):
            return inf
        case "indent", (value, *options):
            return _widest(options) * (len(str(value).splitlines()) + 1)
        case "tojson", (value, *options):
            return size_of(value, indent=_widest(options))
        case "strip" | "lstrip" | "rstrip" | "trim" | "rfind" | "rindex" | "rsplit" | "rpartition", (text, sought, *_):
            return size_of(text) * size_of(sought) / _COMPARISONS
    return 0


def _widest(options: Sequence[Any]) -> int:
    return max((option if isinstance(option, int) else size_of(option) for option in options), default=0)
