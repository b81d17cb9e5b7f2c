"""`quantize` beside ggml's quantiser with no importance matrix, on one thread, on a matrix of an unquantised model.

python benchmarks/quantize.py MODEL-BF16.gguf GGML_FOLDER
"""

import ctypes
import sys
from functools import partial
from pathlib import Path

from common import seconds

import lanewise as lw
from lanewise.files.tensor_types import TYPE_IDS
from lanewise.gates.oracle import relative_error
from lanewise.gates.peers.library import Library
from lanewise.kernels.quantize import QUANTIZERS

if __name__ == "__main__":
    floats, ggml = lw.open_gguf(sys.argv[1]).matrix("blk.11.ffn_gate.weight").dequantize(), Library(Path(sys.argv[2]))
    for format in QUANTIZERS:
        ours = partial(lw.quantize, floats, format, threads=1)
        raw = ours().to_bytes()
        arguments = TYPE_IDS[format], floats.ctypes.data, raw.ctypes.data, 0, *floats.shape, None
        times = seconds(ours, partial(ggml.call, "ggml_quantize_chunk", *arguments, result=ctypes.c_size_t))
        for side, time, w in zip(("lanewise", "ggml"), times, (ours(), lw.Matrix(raw, format)), strict=True):
            error = relative_error(w.dequantize(), floats)
            print(f"{format}, {side}: {time / floats.size * 1e9:.2f} ns for a weight, relative error {error:.3%}")
