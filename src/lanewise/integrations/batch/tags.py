"""A job's tag: digests of all that its output depends on, and of nothing that only changes its speed."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from glob import escape
from hashlib import file_digest, sha256
from pathlib import Path

from lanewise.files.shards import SHARD_NAME
from lanewise.files.sources import TOKENIZER_FILES, find_source
from lanewise.integrations.batch.job import Task
from lanewise.integrations.batch.lines import Line, parse

_PARTS = "other prompts", "another model", "other options"


def tag_of(lines: Iterable[Line], model: str, task: Task, quantize: str | None, context: int | None) -> str:
    """Files count by their contents, so they may move between a run and its resumption."""
    source = find_source(model)
    options = json.dumps([asdict(task), quantize or source.quantize, context])
    parts = map(_meaning, lines), map(_contents, _model_files(source.path)), [options]
    return "-".join(map(_digest, parts))


def differences(tag: str, other: str) -> str:
    pairs = zip(_PARTS, tag.split("-"), other.split("-"), strict=False)
    return " and ".join(name for name, ours, theirs in pairs if ours != theirs)


def _digest(texts: Iterable[str]) -> str:
    digest = sha256()
    for text in texts:
        digest.update(f"{text}\n".encode(errors="surrogateescape"))
    return digest.hexdigest()[:10]


def _meaning(line: Line) -> str:
    """The same however JSON spells it."""
    try:
        return json.dumps(parse(line.text), sort_keys=True)
    except ValueError:
        return line.text


def _contents(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


def _model_files(path: Path) -> list[Path]:
    if path.is_dir():
        return sorted([*path.glob("*.safetensors"), *filter(Path.exists, map(path.joinpath, TOKENIZER_FILES))])
    if shard := SHARD_NAME.fullmatch(path.name):
        return sorted(path.parent.glob(f"{escape(shard['stem'])}-?????-of-{shard['count']}.gguf"))
    return [path]
