"""The kernel cache: object files on disk. It is disposable, so any trouble with it costs only compile time."""

import hashlib
import inspect
import linecache
import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

from lanewise.compiler import llvm
from lanewise.compiler.folders import is_trusted, is_writable, private_temporary_folder

_CHECKSUM_SIZE = hashlib.sha256().digest_size
_TRACED_PACKAGES = "compiler", "formats", "kernels"  # what any kernel may call while it is traced


def _default_folders() -> list[Path]:
    """The user's cache folder, which may be filled but read-only; and then a spare one, if that cannot be written."""
    usual = []
    with suppress(RuntimeError):  # with no home, platformdirs either raises or leaves the `~` in
        if (folder := platformdirs.user_cache_path("lanewise")).is_absolute():
            usual.append(folder)
    spare = None if any(map(is_writable, usual)) else private_temporary_folder()
    return [*usual, spare / "kernels"] if spare else usual


@cache
def _toolchain_digest() -> str:
    """Changes with any edit to the code that kernels share, and with LLVM's version."""
    digest = hashlib.sha256(repr(llvm.binding().llvm_version_info).encode())
    for package in _TRACED_PACKAGES:
        for source in sorted((Path(__file__).parents[1] / package).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()


@cache
def source_digest(definition: Callable[..., object]) -> str:
    """Of the file that defines a function or a class, which may lie outside those packages."""
    return hashlib.sha256("".join(linecache.getlines(inspect.getfile(definition))).encode()).hexdigest()


def cached(description: str, build: Callable[[], bytes]) -> bytes:
    """The object file stored under `description`, built and stored first if it is missing or damaged."""
    key = hashlib.sha256((_toolchain_digest() + description).encode())
    chosen = os.environ.get("LANEWISE_CACHE")
    folders = [Path(chosen)] if chosen else _default_folders()
    paths = [folder / f"{key.hexdigest()[:32]}.kernel" for folder in folders]

    def checksum(code: bytes) -> bytes:  # LLVM crashes on a damaged object, and another kernel's would be worse
        return hashlib.sha256(key.digest() + code).digest()

    for path in paths:
        with suppress(OSError), path.open("rb") as file:
            # This code will be run, and with HOME=/tmp anybody could have put it there.
            stored = file.read() if chosen or is_trusted(os.fstat(file.fileno())) else b""
            if stored[:_CHECKSUM_SIZE] == checksum(stored[_CHECKSUM_SIZE:]):
                return stored[_CHECKSUM_SIZE:]
    code = build()
    if paths:
        _store(paths[-1], checksum(code) + code)
    return code


def _store(path: Path, content: bytes) -> None:
    partial = path.with_suffix(f".{uuid.uuid4().hex}")
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            partial.write_bytes(content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
