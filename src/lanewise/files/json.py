"""The JSON files of a model's folder."""

import json
from pathlib import Path
from typing import Any

from lanewise.files.errors import ModelFileError


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ModelFileError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ModelFileError(f"{path} must hold a JSON object")
    return content
