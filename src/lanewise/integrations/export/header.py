"""The exported functions' declarations."""

import textwrap
from typing import NamedTuple

from lanewise.compiler import Target
from lanewise.formats import BlockFormat
from lanewise.kernels.activations.ggml import rounded_for
from lanewise.kernels.panels.layout import Layout


class Declaration(NamedTuple):
    name: str
    parameters: str
    comment: str


_SHAPE = "int64_t rows, int64_t cols, int64_t tokens, int64_t row_begin, int64_t row_end"
DECLARATIONS = [
    Declaration("packed_size", "int64_t rows, int64_t cols", "Bytes in a packed matrix."),
    Declaration(
        "pack",
        "void *packed, const void *blocks, int64_t rows, int64_t cols, int64_t row_begin, int64_t row_end",
        "Packs a matrix whose rows lie end to end, as in a GGUF file. It is ready once ranges that cover every row "
        "have been packed. Only this object can read the result, so do not store it.",
    ),
    Declaration("activations_size", "int64_t cols, int64_t tokens", "Bytes in the quantised activations."),
    Declaration(
        "quantize",
        "void *activations, const float *x, int64_t cols, int64_t tokens, int64_t token_begin, int64_t token_end",
        "Quantises a range of the tokens of x[tokens][cols].",
    ),
    Declaration(
        "rows",
        f"float *out, const void *packed, const void *activations, {_SHAPE}",
        "out[tokens][rows] = x @ w.T, for a range of the rows. The rest of out is left alone.",
    ),
    Declaration(
        "gate_up",
        f"float *out, const void *gate, const void *up, const void *activations, {_SHAPE}",
        "The same for silu(x @ gate.T) * (x @ up.T), with two packed matrices.",
    ),
    Declaration("scratch_size", "int64_t cols, int64_t tokens", "Bytes of scratch for each thread in the next two."),
    Declaration(
        "rows_ggml",
        f"float *out, const void *blocks, const void *x, void *scratch, {_SHAPE}",
        "`rows` with nothing packed: ggml's own weight blocks, times {activations} for each token, end to end.",
    ),
    Declaration(
        "gate_up_ggml",
        f"float *out, const void *gate, const void *up, const void *x, void *scratch, {_SHAPE}",
        "`gate_up` in the same way.",
    ),
]


def _wrapped(text: str, first: str, later: str) -> str:
    return textwrap.fill(text, 116, initial_indent=first, subsequent_indent=later, break_on_hyphens=False)


def header(prefix: str, layout: Layout, target: Target) -> str:
    format, guard = layout.format, f"{prefix.upper()}_H"
    activations = (
        f"a row of {rounded_for(format).name} blocks" if isinstance(format, BlockFormat) else "a row of floats"
    )
    about = (
        f"lanewise's kernels for {format.name}, for {target.machine.triple}. "
        f"The CPU must have: {', '.join(target.features) or 'nothing special'}. "
        f"cols is a multiple of {format.block}. A size or a range that is not valid returns -1 and does nothing; "
        "otherwise a size function returns bytes, and the others 0. "
        "Threads may work at once on ranges that do not overlap, and each needs 256 KiB of stack. "
        "Any range and any address gives the same bits. It is fastest with ranges that start at multiples of "
        f"{2 * target.lanes} rows, and memory that is aligned to 64 bytes. No output may overlap an input."
    )
    parts = [
        _wrapped(f"{about} */", "/* ", " * "),
        f"#ifndef {guard}\n#define {guard}\n\n#include <stdint.h>",
        '#ifdef __cplusplus\nextern "C" {\n#endif',
    ]
    for name, parameters, comment in DECLARATIONS:
        listed = _wrapped(parameters.replace(" ", "\0").replace(",\0", ", ") + ");", "    ", "    ").replace("\0", " ")
        parts.append(
            f"{_wrapped(comment.format(activations=activations), '/* ', ' * ')} */\nint64_t {prefix}_{name}(\n{listed}"
        )
    return "\n\n".join([*parts, "#ifdef __cplusplus\n}\n#endif", "#endif\n"])
