"""Times the kernels' public calls over shapes that nothing was tuned on, each beside the machine's limit.

python benchmarks/sweep.py
"""

from functools import partial
from itertools import product

import numpy as np
from common import raw_weights, rng, seconds

import lanewise as lw
from lanewise.cli.terminal import print_table
from lanewise.compiler.targets import choose_target
from lanewise.formats import FORMATS
from lanewise.gates.speed.bench import RAM_BYTES
from lanewise.gates.speed.limits import Limits
from lanewise.gates.speed.timing import pinned

SHAPES = [(1, 28672), (7, 1280), (100, 32), (5000, 96), (250_000, 256), (3000, 1280), (1111, 28672), (14336, 3584)]
TOKENS = 1, 5, 9, 33, 65, 300, 4096
ROUTES = [
    ("Q4_K", "compact", "int8"),
    ("Q4_K", "mapped", "int8"),
    ("Q4_K", "compact", "fixed"),
    ("Q4_K", "compact", "float"),
    ("IQ3_S", "expanded", "int8"),
    ("Q4_0", "compact", "int8"),
    ("Q8_0", "compact", "int8"),
    ("BF16", "compact", "float"),
]
LONGEST = 0.1  # seconds; a cell whose limit is longer is left out


def products(limits, overhead):
    """The limit is the slower of the arithmetic and of moving every byte at RAM's speed, plus an empty call."""
    table = []
    for (format, layout, precision), (rows, cols) in product(ROUTES, SHAPES):
        if cols % FORMATS[format].block:
            continue
        w, cells = lw.Matrix(raw := raw_weights(format, rows, cols), format, layout), []
        peak = limits.float_g_per_second if precision == "float" else limits.int8_g_per_second
        for tokens in TOKENS:
            arithmetic = tokens * rows * cols * (2 if precision == "fixed" else 1) / peak / 1e9
            memory = (raw.nbytes + 4 * tokens * (cols + rows)) / limits.read_gb_per_second / 1e9
            if max(arithmetic * max(1, 8 / rows), 5 * memory) > LONGEST:
                cells.append("")
                continue
            x, out = rng.standard_normal((tokens, cols), np.float32), np.empty((tokens, rows), np.float32)
            limit = max(arithmetic, memory) + overhead
            (time,) = seconds(partial(lw.linear, x, w, None, out, 1, precision), rounds=2)
            cells.append(f"{limit / time:.0%}")
        table.append([f"{format} {layout} {precision}", f"{rows} x {cols}", *cells])
    print_table(["linear, as a share of the limit", "shape", *map(str, TOKENS)], table, text_columns=2)


def other_calls():
    floats, raw = rng.standard_normal((8192, 2048), np.float32), raw_weights("IQ3_S", 50_000, 2048)
    w, ids = lw.Matrix(raw, "IQ3_S"), rng.integers(50_000, size=512)
    calls = {
        "pack IQ3_S, compact": (partial(lw.Matrix, raw, "IQ3_S", threads=1), raw.nbytes),
        "pack IQ3_S, expanded": (partial(lw.Matrix, raw, "IQ3_S", "expanded", threads=1), raw.nbytes),
        "to_bytes": (w.to_bytes, raw.nbytes),
        "dequantize": (partial(w.dequantize, slice(8192)), floats.nbytes),
        "dequantize 512 scattered rows": (partial(w.dequantize, ids), 512 * 2048 * 4),
        **{
            f"quantize to {to}": (partial(lw.quantize, floats, to, threads=1), floats.nbytes) for to in ("Q8_0", "Q4_K")
        },
    }
    times = {name: (*seconds(call), size) for name, (call, size) in calls.items()}
    table = [[name, f"{time * 1e3:.2f}", f"{size / time / 1e9:.1f}"] for name, (time, size) in times.items()]
    print_table(["call", "ms", "GB/s"], table, text_columns=1)


if __name__ == "__main__":
    with pinned():
        limits, tiny = Limits.measure(choose_target(), RAM_BYTES, 3), lw.Matrix(raw_weights("Q4_K", 8, 256), "Q4_K")
        (overhead,) = seconds(partial(lw.linear, np.ones((1, 256), np.float32), tiny))
        print(f"{limits}; a call on 8 x 256 takes {overhead * 1e6:.1f} us")
        products(limits, overhead)
        other_calls()
