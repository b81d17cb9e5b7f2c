"""Fast CPU kernels for quantised language models, compiled from Python."""

from lanewise.files.errors import ModelFileError
from lanewise.files.gguf import GGUFFile, open_gguf
from lanewise.ops.linear import linear, swiglu
from lanewise.ops.matrix import Matrix

__all__ = ["GGUFFile", "Matrix", "ModelFileError", "linear", "open_gguf", "swiglu"]
