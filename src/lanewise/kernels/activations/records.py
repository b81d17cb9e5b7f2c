"""Records of int8 activations, which every format reads alike."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from lanewise.compiler import (
    CACHE_LINE,
    F32,
    I8,
    I16,
    I32,
    I64,
    Pointer,
    Target,
    Value,
    add_neighbours,
    concatenate,
    constant,
    maximum,
)
from lanewise.kernels.across import largest
from lanewise.kernels.panels.layout import lane_order

INFINITY = 0x7F800000

# By a block's length. A record starts with the values, in lane order. Then come their float32 scale, and their sums by
# 16 and by 32: as int16 in a record of 256, and as float32 in one of 32.
SCALE = {256: 256, 32: 32}
SUMS = {256: {16: 272, 32: 304}, 32: {16: 36, 32: 44}}
STARTS = {256: (320, 384), 32: (48, 52, 56)}  # the start of every run, for each of the target's centred runs
RECORD_SIZE = {256: 576, 32: 60}  # 576 is an odd number of cache lines: tokens do not compete for the same cache sets


def source_of(item: Value, length: int, x: Pointer, cols: Value, order: Pointer, tokens: Value) -> Pointer:
    """Where an item's `length` activations are. `order` has the row of `x` for each of the tokens, as int64.

    Items go from token to token, which no CPU foresees, so it prefetches what this token gives next.
    """
    source = x + ((order + item % tokens * 8).load(I64) * cols + item // tokens * length) * 4
    for offset in range(4 * length, 8 * length, CACHE_LINE):
        (source + offset).prefetch()
    return source


def load_block(target: Target, source: Pointer, block: int) -> list[Value]:
    return [(source + 4 * i).load(target.vector(F32)) for i in range(0, block, target.lanes)]


def peak_bits(vectors: Sequence[Value]) -> Value:
    """The bits of the largest magnitude. Compared as integers, a NaN is larger than any number: it is not lost."""
    return largest(reduce(maximum, (vector.view(I32) & 0x7FFFFFFF for vector in vectors)))


def to_bytes(words: Sequence[Value]) -> Value:
    """The low byte of each word, in lane order."""
    joined = concatenate(words).to(I8)
    return joined.shuffle(lane_order(np.arange(joined.type.length)).ravel().tolist())


def store_record(target: Target, record: Pointer, parts: Sequence[Value], scale: Value) -> None:
    """`parts` are a block's values, from `to_bytes`, in vectors of the target's width or less."""
    block = sum(part.type.length for part in parts)
    (record + SCALE[block]).store(scale)
    pair_sums = []
    for index, part in enumerate(parts):
        (record + index * part.type.length).store(part)
        whole = concatenate([part] * (target.width // part.type.length))
        sums = target.multiply_bytes(constant(target.vector(I8), 1), whole)
        pair_sums.append(sums.shuffle(range(part.type.length // 2)))
    by_run = {1: concatenate(pair_sums)}  # two int16 for each run of this many vectors, at most 16 * 128 each
    for vectors in (2, 4, 8):
        words = by_run[vectors // 2]
        even, odd = (words.shuffle(i for i in range(words.type.length) if i // 2 % 2 == half) for half in range(2))
        by_run[vectors] = even + odd
    for size, offset in SUMS[block].items():
        sums = add_neighbours(by_run[size // 4])
        (record + offset).store(sums.to(I16 if block == 256 else F32))
    for run, offset in zip(target.centred_runs[block], STARTS[block], strict=False):
        (record + offset).store(target.run_starts(by_run[run.vectors], run.bias))
