"""From what a user calls a model to its files on disk, fetched from the Hugging Face hub if need be."""

import errno
import os
import re
from collections.abc import Sequence
from glob import escape
from pathlib import Path
from typing import NamedTuple

from lanewise.files.errors import ModelFileError
from lanewise.files.shards import SHARD_NAME
from lanewise.kernels.quantize import QUANTIZERS

_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*(?<!\.gguf))(:(?P<quant>[\w.-]+))?", re.ASCII)
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "config.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
)
_WEIGHTS_FILE = re.compile(r"model([-.][\w.-]+)?\.safetensors(\.index\.json)?")
_USUAL_QUANT = "Q4_K_M"


class Source(NamedTuple):
    path: Path  # a GGUF file, or a folder of safetensors
    quantize: str | None = None  # where `:QUANT` names a format to quantise safetensors to


def find_source(source: str | os.PathLike[str]) -> Source:
    path = Path(source).expanduser()
    if path.is_dir():
        return _source(path, _choose(str(path), _list(path, "*"), None), None)
    if path.exists():
        return Source(path)
    if isinstance(source, str) and (name := _HUB_NAME.fullmatch(source)):
        return _download(name["repo"], name["quant"])
    raise FileNotFoundError(errno.ENOENT, "no such file or folder, nor a hub name such as owner/repo", str(source))


def _list(folder: Path, pattern: str) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.glob(pattern)]


def _source(folder: Path, chosen: list[str], quant: str | None) -> Source:
    return Source(folder / chosen[0]) if chosen[0].endswith(".gguf") else Source(folder, quant and quant.upper())


def _choose(where: str, names: Sequence[str], quant: str | None) -> list[str]:
    """The files of one model: a GGUF's shards, or safetensors and their settings."""
    models: dict[str, list[str]] = {}
    for name in sorted(names):
        if name.endswith(".gguf") and not re.search("mmproj|imatrix", Path(name).name):
            shard = SHARD_NAME.fullmatch(name)
            models.setdefault(shard["stem"] if shard else name.removesuffix(".gguf"), []).append(name)
    folder = [name for name in names if name in TOKENIZER_FILES or _WEIGHTS_FILE.fullmatch(name)]
    has_safetensors = "config.json" in folder and any(name.endswith(".safetensors") for name in folder)
    ending = re.compile(rf"(^|[-._/]){re.escape(quant or _USUAL_QUANT)}$", re.IGNORECASE)
    matches = [stem for stem in models if ending.search(stem) or (not quant and len(models) == 1)]
    if has_safetensors and (not quant or (not matches and quant.upper() in QUANTIZERS)):
        return folder
    if len(matches) == 1:
        return models[matches[0]]
    choices = [f"{stem}.gguf" for stem in matches or models]
    if has_safetensors:
        choices.append(f"safetensors, which lanewise can quantise to {', '.join(QUANTIZERS)}")
    if not choices:
        raise ModelFileError(f"{where} has neither a .gguf file nor a config.json with model.safetensors")
    wanted = f"no single model that ends in {quant}" if quant else "several models, so name one"
    raise ValueError(f"{where} has {wanted}. It has {', '.join(choices)}")


def _download(repo: str, quant: str | None) -> Source:
    import huggingface_hub as hub

    try:
        names = hub.list_repo_files(repo)
    except Exception as error:  # each HTTP library has its own errors; whatever went wrong, the cache may serve
        if (cached := _cached_snapshot(repo)) is None:
            reason = str(error).strip().replace("\n", " ")
            raise OSError(f"{repo} is not a file or folder, and the hub cannot give it: {reason}") from error
        return _source(cached, _choose(f"the cached {repo}", _list(cached, "**/*"), quant), quant)
    chosen = _choose(repo, names, quant)
    return _source(Path(hub.snapshot_download(repo, allow_patterns=[*map(escape, chosen)])), chosen, quant)


def _cached_snapshot(repo: str) -> Path | None:
    import huggingface_hub as hub

    try:
        return Path(hub.snapshot_download(repo, local_files_only=True, allow_patterns=[]))
    except FileNotFoundError:
        return None
