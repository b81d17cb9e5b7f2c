"""The vector language, and all that turns it into machine code. The only importer of llvmlite."""

from lanewise.compiler.control import each, forever, in_batches, loop, new_block, pieces, when
from lanewise.compiler.kernel import Call, Kernel
from lanewise.compiler.memory import CACHE_LINE, Array, Pointer, Variable, scratch, table
from lanewise.compiler.targets import Run, Target
from lanewise.compiler.types import F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, Type
from lanewise.compiler.values import (
    Index,
    Value,
    add_neighbours,
    coerce,
    concatenate,
    constant,
    deinterleave,
    interleave,
    maximum,
    minimum,
    select,
    square_root,
)
from lanewise.compiler.words import WORD, Float, Struct

__all__ = [
    "CACHE_LINE", "F16", "F32", "F64", "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64", "WORD",
    "Array", "Call", "Float", "Index", "Kernel", "Pointer", "Run", "Struct", "Target", "Type", "Value", "Variable",
    "add_neighbours", "coerce", "concatenate", "constant", "deinterleave", "each", "forever", "in_batches",
    "interleave", "loop", "maximum", "minimum", "new_block", "pieces", "scratch", "select", "square_root", "table",
    "when",
]  # fmt: skip
