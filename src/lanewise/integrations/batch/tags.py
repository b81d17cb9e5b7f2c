"""A job's tag: digests of all that its output depends on, and of nothing that only changes its speed."""

import json
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from glob import escape
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any, NamedTuple

from lanewise.engine.sampling.options import GREEDY
from lanewise.files.choosing import ADAPTER
from lanewise.files.shards import SHARD_NAME
from lanewise.files.sources import tokenizer_files
from lanewise.integrations.batch.job import Task
from lanewise.integrations.batch.lines import Line, parse

_PARTS = "other prompts", "another model", "other options"

# What version 0.2 read, in the order in which its tags have it.
_OLD_OPTIONS = "max_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed", "stop"
_OLD_TASK = "system", "raw", "score"
_OLD_FIELDS = "prompt", "messages", "completion", "tools", *_OLD_OPTIONS
_OLD_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "generation_config.json", "config.json"),
    *("chat_template.jinja", "additional_chat_templates/tool_use.jinja"),
)


class Setup(NamedTuple):
    """The choices in loading a model that change its answers."""

    quantize: str | None = None
    context: int | None = None
    chat_template: str | None = None
    pretokenizer: str | None = None
    adapter: str | None = None  # its `files_digest`
    cache: str | None = None


def tagged_tasks(lines: Iterable[Line], model: Path, task: Task, setup: Setup) -> dict[str, Task]:
    """The task, by its tag; and then the task that version 0.2 made of the same command, whose output can resume.

    Files count by their contents, so they may move between a run and its resumption.
    """
    prompts, contents = _digest(map(_meaning, lines)), cache(_contents)

    def tag(files: list[Path], options: str) -> str:
        return f"{prompts}-{_digest(map(contents, files))}-{_digest([options])}"

    chosen = _chosen(task) | _chosen(task.sampling) | {k: v for k, v in setup._asdict().items() if v is not None}
    chosen.pop("sampling", None)
    tasks = {tag(_model_files(model), json.dumps(dict(sorted(chosen.items())))): task}
    if chosen.keys() <= {*_OLD_OPTIONS, *_OLD_TASK, "quantize", "context"}:
        old = replace(task, sampling=task.sampling.with_defaults(GREEDY), only_fields=_OLD_FIELDS)
        described = {"sampling": _values(old.sampling, _OLD_OPTIONS), **_values(old, _OLD_TASK)}
        tasks[tag(_old_model_files(model), json.dumps([described, setup.quantize, setup.context]))] = old
    return tasks


def files_digest(files: Iterable[Path]) -> str:
    return _digest(map(_contents, files))


def differences(tag: str, other: str) -> str:
    pairs = zip(_PARTS, tag.split("-"), other.split("-"), strict=False)
    return " and ".join(name for name, ours, theirs in pairs if ours != theirs)


def _chosen(settings: Any) -> dict[str, Any]:
    """A dataclass's fields that are not at their defaults, so that adding a field changes no tag."""
    defaults = type(settings)()
    return {name: value for name, value in vars(settings).items() if value != getattr(defaults, name)}


def _values(settings: object, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in names}


def _digest(texts: Iterable[str]) -> str:
    digest = sha256()
    for text in texts:
        digest.update(f"{text}\n".encode(errors="surrogateescape"))
    return digest.hexdigest()[:10]


def _meaning(line: Line) -> str:
    """The same however JSON spells it."""
    try:
        parse(line.text)
    except ValueError:
        return line.text
    return json.dumps(json.loads(line.text), sort_keys=True)


def _contents(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


def _model_files(path: Path) -> list[Path]:
    if path.is_dir():
        return sorted(
            [*path.glob("[!.]*.safetensors"), *path.glob(ADAPTER), *map(path.joinpath, tokenizer_files(path))]
        )
    if shard := SHARD_NAME.fullmatch(path.name):
        return sorted(path.parent.glob(f"{escape(shard['stem'])}-?????-of-{shard['count']}.gguf"))
    return [path]


def _old_model_files(path: Path) -> list[Path]:
    if path.is_dir():
        return sorted([*path.glob("*.safetensors"), *filter(Path.exists, map(path.joinpath, _OLD_FILES))])
    return _model_files(path)
