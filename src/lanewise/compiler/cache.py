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

_CHECKSUM_SIZE = hashlib.sha256().digest_size
_TRACED_PACKAGES = "compiler", "formats", "kernels"  # what any kernel may call while it is traced


def folder() -> Path:
    return Path(os.environ.get("LANEWISE_CACHE") or platformdirs.user_cache_path("lanewise"))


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
    path = folder() / f"{key.hexdigest()[:32]}.kernel"

    def checksum(code: bytes) -> bytes:  # LLVM crashes on a damaged object, and another kernel's would be worse
        return hashlib.sha256(key.digest() + code).digest()

    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:_CHECKSUM_SIZE] == checksum(stored[_CHECKSUM_SIZE:]):
            return stored[_CHECKSUM_SIZE:]
    code = build()
    partial = path.with_suffix(f".{uuid.uuid4().hex}")
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            partial.write_bytes(checksum(code) + code)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    return code
