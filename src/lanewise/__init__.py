"""Fast CPU kernels for quantised language models, compiled from Python."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lanewise.engine.loading.load import load
    from lanewise.engine.model import Model
    from lanewise.engine.reply import Reply
    from lanewise.engine.scheduling.generation import ContextError
    from lanewise.files.errors import ModelFileError
    from lanewise.files.gguf import GGUFFile, open_gguf
    from lanewise.ops.linear import linear, swiglu
    from lanewise.ops.matrix import Matrix
    from lanewise.ops.moe import moe
    from lanewise.ops.quantize import quantize

__all__ = [
    "ContextError", "GGUFFile", "Matrix", "Model", "ModelFileError", "Reply",
    "linear", "load", "moe", "open_gguf", "quantize", "swiglu",
]  # fmt: skip

_FOR_MATRICES = {
    "ModelFileError": "files.errors",
    "GGUFFile": "files.gguf",
    "open_gguf": "files.gguf",
    "linear": "ops.linear",
    "swiglu": "ops.linear",
    "Matrix": "ops.matrix",
    "moe": "ops.moe",
    "quantize": "ops.quantize",
}
_FOR_MODELS = _FOR_MATRICES | {
    "load": "engine.loading.load",
    "Model": "engine.model",
    "Reply": "engine.reply",
    "ContextError": "engine.scheduling.generation",
}


def __getattr__(name: str) -> Any:
    """A name's first use imports its whole group, so that no later call imports, which a `fork` could cut in two."""
    for group in _FOR_MATRICES, _FOR_MODELS:
        if name in group:
            for each, module in group.items():
                globals()[each] = getattr(import_module(f"lanewise.{module}"), each)
            return globals()[name]
    raise AttributeError(f"module 'lanewise' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
