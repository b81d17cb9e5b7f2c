"""`quantize` beside ggml's quantiser, on one thread, on some rows of an unquantised model's matrices.

python benchmarks/quantize.py MODEL-BF16.gguf IMATRIX GGML_FOLDER
"""

import ctypes
import sys
from functools import partial
from pathlib import Path

import numpy as np
from common import seconds

import lanewise as lw
from lanewise.files.imatrix import read_imatrix
from lanewise.files.tensor_types import TYPE_IDS
from lanewise.gates.peers.library import Library
from lanewise.kernels.quantize import QUANTIZABLE

MATRICES = "blk.2.attn_q.weight", "blk.9.attn_output.weight", "blk.14.ffn_up.weight", "blk.21.ffn_down.weight"
WEIGHTS = 1 << 16  # of each


def compare(format, floats, importance, ggml):
    """Each side's nanoseconds for a weight, and our weighted squared error over theirs. Our time includes packing."""
    ours = partial(lw.quantize, floats, format, importance=importance, threads=1)
    raw = ours().to_bytes()
    arguments = TYPE_IDS[format], floats.ctypes.data, raw.ctypes.data, 0, *floats.shape, importance.ctypes.data
    times = seconds(ours, partial(ggml.call, "ggml_quantize_chunk", *arguments, result=ctypes.c_size_t), rounds=2)
    errors = [(np.square(w.dequantize() - floats) * importance).sum() for w in (ours(), lw.Matrix(raw, format))]
    return *(time / floats.size * 1e9 for time in times), errors[0] / errors[1]


if __name__ == "__main__":
    file, imatrix, ggml = lw.open_gguf(sys.argv[1]), read_imatrix(Path(sys.argv[2])), Library(Path(sys.argv[3]))
    rows = {name: slice(WEIGHTS // file.tensors[name].shape[1]) for name in MATRICES}
    cases = [(file.matrix(name).dequantize(rows[name]), imatrix[name][0]) for name in MATRICES]
    for format in QUANTIZABLE:
        ours, theirs, errors = np.transpose([compare(format, *case, ggml) for case in cases])
        speed = f"{ours.mean():.1f} ns for a weight, {theirs.mean() / ours.mean():.1f}x ggml"
        print(f"{format}: {speed}; error {errors.mean():.2f} of ggml's, and at worst {errors.max():.2f}", flush=True)
