"""From the values and the scales that a search has found to the bytes of a block."""

from collections.abc import Callable, Mapping

import numpy as np

from lanewise.compiler import I32, I64, U16, U32, Array, Index, Pointer, Value, constant, loop, select, table
from lanewise.formats import Bits, Codebook, Codes, Trits
from lanewise.kernels.panels.regroup import write_rows
from lanewise.kernels.quantize.grids import level_bits
from lanewise.kernels.quantize.scales import Multiples
from lanewise.kernels.quantize.search import Search

_TRITS_IN_A_BYTE = 5

type Numbers = list[tuple[Bits, Array]]  # where each of some numbers lies in a block, and what they are


def write_blocks(search: Search, block_of: Callable[[Index], Pointer], lanes: Value) -> None:
    """For the first `lanes`."""
    numbers = _weights(search)
    for ladder in search.ladders:
        numbers.append((ladder.unit.bits, Array.of([ladder.unit_bits])))
        if isinstance(ladder, Multiples):
            numbers.append((ladder.integers.bits, ladder.codes))
    words = [(array, index) for bits, array in numbers for index in range(len(bits))]
    held = np.vstack([np.pad(bits, [(0, 0), (0, 32 - bits.shape[1])], constant_values=-1) for bits, _ in numbers])
    write_rows(search.target, lambda word: words[word][0][words[word][1]].view(U32), held, block_of, lanes)


def _weights(search: Search) -> Numbers:
    weights, codes = search.format.weights, Array(search.target.vector(I32), search.format.block)
    for run in loop(search.format.block // 4):
        for i in range(4):
            codes[4 * run + i] = _code(search.values[4 * run + i].to(I32), weights.values)
    match weights:
        case Codes():
            return [(weights.bits, codes)]
        case Trits():
            return _trits(weights, codes)
        case Codebook():
            return [(weights.indices, _indices(weights, codes)), (weights.signs, _signs(weights, codes))]


def _code(value: Value, values: Mapping[int, int]) -> Value:
    """Only its low bits count."""
    if 0 in values and all((each - values[0]) % len(values) == code for code, each in values.items()):
        return value - values[0]
    found = constant(value.type, 0)
    for code, each in values.items():
        found = select(value.equals(each), constant(value.type, code), found)
    return found


def _trits(trits: Trits, digits: Array) -> Numbers:
    numbers: Numbers = []
    for bits, count in trits.runs:
        fractions = Array(digits.type, len(bits))
        for byte in loop(len(bits)):
            total = sum(digits[byte + i * len(bits)] * 3 ** (_TRITS_IN_A_BYTE - 1 - i) for i in range(count))
            fractions[byte] = (total * 256 + (3**_TRITS_IN_A_BYTE - 1)) // 3**_TRITS_IN_A_BYTE
        numbers.append((bits, fractions))
        digits = digits.after(count * len(bits))
    return numbers


def _indices(codebook: Codebook, codes: Array) -> Array:
    size, bits = codebook.entry_size, level_bits(codebook)
    keys = codebook.levels.astype(int) @ (1 << (bits * np.arange(size)))
    entry_of = np.zeros(1 << (bits * size), np.uint16)
    entry_of[keys] = np.arange(len(keys))
    indices = Array(codes.type, len(codebook.indices))
    for entry in loop(len(codebook.indices)):
        own = [codes[entry * size + i] for i in range(size)]
        levels = [select(code < 8, 7 - code, code - 8) & ((1 << bits) - 1) for code in own]
        indices[entry] = sum(level << (bits * i) for i, level in enumerate(levels))
    for element in loop(len(codebook.indices) * codes.type.length):
        place = indices.start + 4 * element
        place.store((table(entry_of) + 2 * place.load(I32).to(I64)).load(U16).to(I32))
    return indices


def _signs(codebook: Codebook, codes: Array) -> Array:
    count, bits = codebook.signs.shape
    signs = Array(codes.type, count)
    for row in loop(count):
        first = row * (codebook.count // count)
        signs[row] = sum((codes[first + i] < 8).to(I32) << i for i in range(bits))
    return signs
