"""Fast CPU kernels for quantised language models, compiled from Python."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lanewise.files.errors import ModelFileError
from lanewise.files.gguf import GGUFFile, open_gguf
from lanewise.ops.linear import linear, swiglu
from lanewise.ops.matrix import Matrix
from lanewise.ops.moe import moe
from lanewise.ops.quantize import quantize

if TYPE_CHECKING:
    from lanewise.engine.loading.load import load
    from lanewise.engine.model import Model
    from lanewise.engine.reply import Reply
    from lanewise.engine.scheduling.generation import ContextError

__all__ = [
    "ContextError", "GGUFFile", "Matrix", "Model", "ModelFileError", "Reply",
    "linear", "load", "moe", "open_gguf", "quantize", "swiglu",
]  # fmt: skip

_IN_ENGINE = {"ContextError": "scheduling.generation", "Model": "model", "Reply": "reply", "load": "loading.load"}


def __getattr__(name: str) -> Any:
    """The engine is imported when it is first used: a program that only multiplies starts sooner without it."""
    if name not in _IN_ENGINE:
        raise AttributeError(f"module 'lanewise' has no attribute {name!r}")
    return getattr(import_module(f"lanewise.engine.{_IN_ENGINE[name]}"), name)


def __dir__() -> list[str]:
    return __all__
