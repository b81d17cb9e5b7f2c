"""A model's folder, as it is after a copy between operating systems."""

import atexit
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from lanewise.files.choosing import ADAPTER, ADAPTER_WEIGHTS, TOKENIZER_FILES, WEIGHTS, WEIGHTS_INDEX, is_gguf

_FIXED_NAMES = {*TOKENIZER_FILES, ADAPTER, ADAPTER_WEIGHTS, WEIGHTS, WEIGHTS_INDEX}
_LINK_TO_BLOB = re.compile(rb"(?:\.\.[/\\])+blobs[/\\]\w+")
_MOST_LINK_BYTES = 2048


def files_in(folder: Path, depth: int = 2) -> dict[str, Path]:
    """Those in it and in its subfolders, by the names that they were published under."""
    found = {}
    for path in entries(folder):
        if os.path.isfile(real := followed(path)):
            found[published_name(path.name)] = real
        elif depth > 1:
            found |= {f"{path.name}/{name}": file for name, file in files_in(path, depth - 1).items()}
    return found


def entries(folder: Path) -> list[Path]:
    """Without what systems leave behind, such as the ._NAME that macOS writes beside each file."""
    with suppress(NotADirectoryError, FileNotFoundError, PermissionError):
        return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))
    return []


def published_name(name: str) -> str:
    if name.lower() in _FIXED_NAMES or (name.isupper() and name.endswith(".SAFETENSORS")):
        return name.lower()
    stem, extension = os.path.splitext(name)
    return stem + extension.lower()


def followed(path: Path) -> Path:
    """Where links cannot be made, one in the hub's cache is copied as a small file that says where it led."""
    with suppress(OSError):
        is_small = path.is_file() and path.stat().st_size <= _MOST_LINK_BYTES
        if is_small and (link := _LINK_TO_BLOB.search(path.read_bytes().replace(b"\0", b""))):
            return path.parent / link[0].decode().replace("\\", "/")
    return path


def locate(folder: Path, chosen: list[str], files: Mapping[str, Path]) -> Path:
    """What to load: the first GGUF file, or the folder. Files that are not where their names say are gathered."""
    wanted = {published_name(name): files[key] for name in chosen if (key := published_name(name)) in files}
    if len(chosen) == 1 and wanted:
        return wanted.popitem()[1]
    if not all((folder / name).exists() and (folder / name).samefile(path) for name, path in wanted.items()):
        folder = _gather(wanted)
    return folder / published_name(chosen[0]) if is_gguf(chosen[0]) else folder


def _gather(files: Mapping[str, Path]) -> Path:
    """In a temporary folder, since the user's own is not ours to mend."""
    folder = Path(tempfile.mkdtemp(prefix="lanewise-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            (folder / name).symlink_to(path.resolve())
        except OSError:  # Windows allows few users to
            shutil.copyfile(path, folder / name)
    return folder
