"""Fast CPU kernels for quantised language models, compiled from Python."""

from lanewise.engine.generation.reply import ContextError
from lanewise.engine.loading import load
from lanewise.engine.model import Model
from lanewise.files.errors import ModelFileError
from lanewise.files.gguf import GGUFFile, open_gguf
from lanewise.ops.linear import linear, swiglu
from lanewise.ops.matrix import Matrix
from lanewise.ops.moe import moe
from lanewise.ops.quantize import quantize

__all__ = [
    "ContextError", "GGUFFile", "Matrix", "Model", "ModelFileError",
    "linear", "load", "moe", "open_gguf", "quantize", "swiglu",
]  # fmt: skip
