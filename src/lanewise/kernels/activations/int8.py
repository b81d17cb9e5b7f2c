"""Rounds activations to -127..127, with a float32 scale for each block."""

import numpy as np

from lanewise.compiler import F32, I8, I32, Kernel, Pointer, Target, Value, constant, loop, select
from lanewise.kernels.activations.records import (
    INFINITY,
    RECORD_SIZE,
    load_block,
    peak_bits,
    source_of,
    store_record,
    to_bytes,
)
from lanewise.kernels.elementary import ROUNDER


@Kernel
def round_to_int8(
    target: Target,
    block: int,
    *,
    begin: Value,
    end: Value,
    x: Pointer,
    cols: Value,
    order: Pointer,
    tokens: Value,
    records: Pointer,
) -> None:
    """An item is a record."""
    for item in loop(begin, end):
        source = source_of(item, block, x, cols, order, tokens)
        peak = peak_bits(load_block(target, source, block))
        inverse, finite = 127.0 / peak.view(F32), peak < INFINITY
        # Where `inverse` overflows, the scale is zero, and so is the block.
        keep = select(finite & (inverse.view(I32) < INFINITY), constant(I8, -1), 0)
        parts, length = [], min(block, target.width)
        for first in range(0, block, length):
            vectors = load_block(target, source + 4 * first, length)
            parts.append(to_bytes([(vector * inverse + ROUNDER).view(I32) for vector in vectors]) & keep)
        store_record(target, records + item * RECORD_SIZE[block], parts, select(finite, 1.0 / inverse, np.nan))
