"""A built ggml, loaded with ctypes. A process can hold only one: a second would bind to the first one's symbols."""

import ctypes
from pathlib import Path
from typing import Any

_PARTS = ("ggml-base", "ggml-cpu", "ggml")


def library_files(folder: Path) -> list[Path]:
    candidates = (folder / f"lib{part}.{suffix}" for part in _PARTS for suffix in ("so", "dylib"))
    if not (files := [path for path in candidates if path.exists()]):
        raise ValueError(f"{folder} is not a build of ggml: it has no libggml.so")
    return files


class Library:
    def __init__(self, folder: Path) -> None:
        self._parts = [ctypes.CDLL(str(path.resolve()), ctypes.RTLD_GLOBAL) for path in library_files(folder)]
        self.is_ik = self.has("iqk_repack_tensor")

    def has(self, name: str) -> bool:
        return any(hasattr(part, name) for part in self._parts)

    def function(self, name: str, result: Any = ctypes.c_void_p) -> Any:
        if not self.has(name):
            raise ValueError(f"this build of ggml does not export {name}")
        function = next(part[name] for part in self._parts if hasattr(part, name))
        function.restype = result
        return function

    def call(self, name: str, *arguments: Any, result: Any = ctypes.c_void_p) -> Any:
        """Integers are passed in whole registers, which suits pointers, sizes and enums alike."""
        widened = (ctypes.c_void_p(value) if isinstance(value, int) else value for value in arguments)
        return self.function(name, result)(*widened)
