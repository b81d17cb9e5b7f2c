"""The JSON files of a model's folder."""

import json
from pathlib import Path
from typing import Any

from lanewise.files.errors import ModelFileError

MAX_BYTES = 128 << 20  # the largest real ones are tokenizers, of about 35 MB


def read_small(path: Path) -> bytes:
    """A file that is not weights."""
    if not path.is_file():
        raise ModelFileError(f"{path} is missing")
    if (size := path.stat().st_size) > MAX_BYTES:
        raise ModelFileError(f"{path} has {size:,} bytes, and the limit is {MAX_BYTES:,}")
    return path.read_bytes()


def read_json(path: Path) -> dict[str, Any]:
    data = read_small(path)
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ModelFileError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ModelFileError(f"{path} must hold a JSON object")
    return content
