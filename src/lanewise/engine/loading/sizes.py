"""Amounts of memory, as people write them."""

import re
from decimal import Decimal
from numbers import Real

from lanewise.engine.sampling.options import check_number

_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?) ?(?:([kmgt])(?:i?b)?|b)?", re.IGNORECASE)


def parse_size(name: str, size: float | str) -> int:
    """Bytes, from a number of them or a text such as "8G", "1.5GB" or "512MiB". The units are powers of 1,024."""
    if isinstance(size, str):
        if not (match := _SIZE.fullmatch(size.strip())):
            raise ValueError(f'{name} must be a size such as "8G" or "512M", not {size!r:.40}')
        size = int(Decimal(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower()))
    return int(check_number(name, size, Real, 1))
