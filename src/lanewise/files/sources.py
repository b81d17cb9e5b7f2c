"""From what a user calls a model to its files on disk, fetched from the Hugging Face hub if need be."""

import errno
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from lanewise.files.choosing import (
    CONFIG,
    TOKENIZER_FILES,
    choose,
    is_gguf,
    shards_of,
    with_weights,
    without_spare_parts,
)
from lanewise.files.errors import ModelFileError
from lanewise.files.folders import entries, files_in, followed, locate
from lanewise.files.hub_cache import CachedRepo
from lanewise.files.hub_client import prepare_hub_client
from lanewise.files.hub_names import HubName, parse_hub_name

__all__ = ["TOKENIZER_FILES", "Source", "find_source", "tokenizer_files", "update_source"]

Check = Callable[[str], object]


class Source(NamedTuple):
    path: Path  # a GGUF file, or a folder of safetensors
    quantize: str | None = None  # where `:QUANT` names a format to quantise safetensors to


def find_source(source: str | os.PathLike[str], revision: str | None = None, check: Check | None = None) -> Source:
    """Before any large download, `check` is given the GGUF architecture or the model_type, so that it can raise."""
    path = Path(os.path.expanduser(source))
    if os.path.exists(path):
        if revision is not None:
            raise ValueError(f"a revision goes with a hub name, and {source} is a file or folder")
        return Source(_in_folder(path) if path.is_dir() else _from_file(path))
    if not isinstance(source, str) or not (name := parse_hub_name(source, revision)):
        raise FileNotFoundError(errno.ENOENT, "no such file or folder, nor a hub name such as owner/repo", str(source))
    prepare_hub_client()
    cache = CachedRepo.of(name.repo)
    return _from_hub(name, cache.find(name) or _fetch(name, check, cache.commit_of(name)))


def update_source(source: str, revision: str | None = None, check: Check | None = None) -> Source:
    """Makes a hub name mean what the hub has under it now."""
    if not (name := parse_hub_name(source, revision)):
        raise ValueError(f"{source} is not a hub name such as owner/repo")
    prepare_hub_client()
    return _from_hub(name, _fetch(name, check))


def tokenizer_files(folder: Path) -> list[str]:
    """The names of those of TOKENIZER_FILES that a folder has, and that are read."""
    paths = (path for pattern in TOKENIZER_FILES for path in folder.glob(pattern) if not path.name.startswith("."))
    return without_spare_parts([path.relative_to(folder).as_posix() for path in paths])


def _fetch(name: HubName, check: Check | None, commit: str | None = None) -> Path:
    from lanewise.files.hub import fetch  # the hub's client is slow to import

    return fetch(name, check, commit)


def _from_hub(name: HubName, path: Path) -> Source:
    return Source(path, name.quant.upper() if name.quant and path.is_dir() else None)


def _from_file(path: Path) -> Path:
    if len(shards := shards_of(path.name)) == 1:
        return followed(path)
    first = locate(path.parent, shards, files_in(path.parent, depth=1))
    return first if first.exists() else path


def _in_folder(folder: Path) -> Path:
    files = files_in(folder)
    names = [name for name in files if "/" not in name or not is_gguf(name)]
    if CONFIG not in names and not any(map(is_gguf, names)):
        if (folder / "blobs").is_dir() or (folder / "snapshots").is_dir():
            return _in_cached_repo(folder)
        # An archive often unpacks into a folder of its own.
        if len(inside := entries(folder)) == 1 and inside[0].is_dir() and not inside[0].is_symlink():
            return _in_folder(inside[0])
        names = list(files)
    if lost := [path.name for path in entries(folder) if not os.path.exists(followed(path)) and _is_vital(path.name)]:
        raise ModelFileError(f"{folder / lost[0]} is a link whose file is missing: copy the files, and not the links")
    return locate(folder, with_weights(choose(str(folder), names, None), files.__getitem__), files)


def _is_vital(name: str) -> bool:
    return name in TOKENIZER_FILES or name.endswith((".gguf", ".safetensors"))


def _in_cached_repo(folder: Path) -> Path:
    """A copy of a repository's folder in the hub's cache."""
    for snapshot in CachedRepo(folder).snapshots() or entries(folder / "snapshots"):
        files = files_in(snapshot)
        if any(name.endswith((".gguf", ".safetensors")) and path.stat().st_size for name, path in files.items()):
            return _in_folder(snapshot)
    if len(models := [*filter(_starts_as_gguf, files_in(folder / "blobs", depth=1).values())]) == 1:
        return models[0]
    raise ModelFileError(
        f"{folder} is from the hub's cache, and has lost the links that name its files: "
        "copy its snapshot again, following links, as `cp -rL` does"
    )


def _starts_as_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"
