"""The numeric contract, and inputs that have broken other projects' kernels."""

import ctypes
import ctypes.util
import platform
import sys
from fractions import Fraction

import numpy as np
import pytest
from exact import round_to_float32

import lanewise as lw
from lanewise.formats import FORMATS, BlockFormat, Codebook, Codes
from lanewise.gates import oracle
from lanewise.gates.speed.equivalence import exact_weights
from lanewise.gates.weights import Weights, random_weights, set_bits
from lanewise.ops.precisions import precisions_of

BLOCK_FORMATS = [name for name, format in FORMATS.items() if isinstance(format, BlockFormat)]
EVERY_KIND = [(name, p) for name in ("Q4_K", "IQ3_S", "Q4_1", "Q8_0", "F16") for p in precisions_of(FORMATS[name])]


def fma(a, b, c):
    return round_to_float32(Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c)))


def test_int8_follows_its_formula_to_the_bit(sample, target):
    raw, x = sample.raw("Q4_K.gate")[:5], sample.array("input.gate")[0]
    blocks, expected = raw.reshape(5, -1, 144), np.zeros(5, np.float32)
    d, dmin = blocks[..., :4].copy().view(np.float16).astype(np.float32).transpose(2, 0, 1)
    unit = [
        Weights(
            np.dstack([np.tile(np.float16(scales).view(np.uint8), (5, 8, 1)), blocks[..., 4:]]).reshape(5, -1), "Q4_K"
        )
        for scales in ([1, 0], [0, -1])
    ]
    values, mins = (oracle.dequantize(weights).astype(int).reshape(5, -1, 256) for weights in unit)
    for row, block in np.ndindex(d.shape):
        part = x[256 * block :][:256]
        inverse = np.float32(127) / np.abs(part).max()
        q, a = np.rint(part * inverse).astype(int), np.float32(1) / inverse
        expected[row] = fma(np.float32(values[row, block] @ q), d[row, block] * a, expected[row])
        expected[row] = fma(-np.float32(mins[row, block] @ q), dmin[row, block] * a, expected[row])
    assert lw.linear(x, lw.Matrix(raw, "Q4_K", target=target)).tobytes() == expected.tobytes()


@pytest.mark.parametrize("format", ["Q4_K", "IQ3_S", "BF16"])
def test_float_is_one_chain_of_fmas_in_column_order(format, target, rng):
    weights, x = random_weights(format, 2, 512, rng), rng.standard_normal(512, np.float32)
    expected = np.zeros(2, np.float32)
    for (row, column), weight in np.ndenumerate(oracle.dequantize(weights)):
        expected[row] = fma(weight, x[column], expected[row])
    assert lw.linear(x, lw.Matrix(*weights, target=target), precision="float").tobytes() == expected.tobytes()


def test_activations_round_ties_to_even(target):
    identity = np.dstack([np.tile(np.float16([1]).view(np.uint8), (32, 1, 1)), np.eye(32, dtype=np.uint8)[:, None]])
    x = np.float32([127, 0.5, 1.5, 2.5, -0.5, -1.5, -126.5, *[0] * 25])
    y = lw.linear(x, lw.Matrix(identity.reshape(32, -1), "Q8_0", target=target))
    assert y[:7].tolist() == [127, 0, 2, 2, 0, -2, -126]


@pytest.mark.parametrize(("format", "precision"), EVERY_KIND)
@pytest.mark.parametrize("size", [3000, 1e7])
def test_large_activations_stay_finite_and_close(format, precision, size, target, rng):
    weights, x = random_weights(format, 19, 512, rng), rng.standard_normal((2, 512), np.float32)
    if precision == "fixed":  # as small as a real layer's, or 64 bits could not hold the sum
        weights.raw.reshape(19, 2, 144)[..., :4] = np.float16([1e-4, 1e-4]).view(np.uint8)
    x[:, 64:96] = size
    y = lw.linear(x, lw.Matrix(*weights, target=target), precision=precision)
    assert oracle.relative_error(y, oracle.linear(x, weights, "float")) < 2e-3


@pytest.mark.parametrize(("format", "precision"), EVERY_KIND)
def test_zero_blocks_add_exactly_zero(format, precision, target, rng):
    weights, x = random_weights(format, 9, 512, rng), rng.standard_normal((3, 512), np.float32)
    x[0], x[1, :256], x[2, :256] = 0, 0, 1e-40 if precision != "float" else 0  # too small to have an inverse
    y = lw.linear(x, lw.Matrix(*weights, target=target), precision=precision)
    second_half = lw.Matrix(weights.raw[:, weights.raw.shape[1] // 2 :], format, target=target)
    assert not y[0].any()
    assert np.array_equal(y[1:], lw.linear(x[1:, 256:], second_half, precision=precision))


@pytest.mark.parametrize(("format", "precision"), EVERY_KIND)
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_spoils_its_own_token_only(format, precision, poison, target, rng):
    w, x = lw.Matrix(*random_weights(format, 21, 512, rng), target=target), rng.standard_normal((11, 512), np.float32)
    for operation in lambda: lw.linear(x, w, precision=precision), lambda: lw.swiglu(x, w, w, precision=precision):
        x[4, 300] = 1
        clean = operation()
        x[4, 300] = poison
        spoilt = operation()
        assert not np.isfinite(spoilt[4]).any()
        assert np.array_equal(np.delete(spoilt, 4, 0), np.delete(clean, 4, 0))


def extreme_rows(name, rng):
    """Rows of the highest and of the lowest values, under the largest scales of either sign."""
    format, raw = FORMATS[name], exact_weights(name, rng).raw[:4]
    blocks, weights = raw.reshape(4, -1, format.block_bytes), format.weights
    for row, pick in enumerate([np.argmax, np.argmin] * 2):
        if isinstance(weights, Codes):
            set_bits(blocks[row], weights.bits, pick(weights.table))
        elif isinstance(weights, Codebook):
            set_bits(blocks[row], weights.indices, (pick if weights.minus else np.argmax)(weights.levels.sum(1)))
            set_bits(blocks[row], weights.signs, 255 * (row % 2))
        else:
            set_bits(blocks[row], np.vstack(weights.parts), 255 * (1 - row % 2))
        for part in format.integers:
            top = (1 << part.bits.shape[1]) - 1
            codes = (top >> 1, top // 2 + 1) if part.signed else (top, 0 if part.offset < 0 else top)
            set_bits(blocks[row], part.bits, codes[row // 2])
    if format.dmin:
        set_bits(blocks, format.dmin.bits, 0x3C00)
    return Weights(raw, name)


@pytest.mark.parametrize("name", BLOCK_FORMATS)
@pytest.mark.parametrize("layout", ["compact", "expanded"])
def test_the_largest_codes_times_the_largest_activations_do_not_saturate(name, layout, target, rng):
    """One block's sum is a whole number, so it must be the 64-bit answer, rounded once."""
    weights, format = extreme_rows(name, rng), FORMATS[name]
    weights = weights._replace(raw=weights.raw[:, : format.block_bytes])
    x = np.float32([[127], [-127]] * 5).repeat(format.block, 1)
    expected, w = oracle.linear(x, weights, "float"), lw.Matrix(*weights, layout, target=target)
    assert np.abs(expected).max() >= 127 * format.block
    for tokens in 1, 10:
        np.testing.assert_allclose(lw.linear(x[:tokens], w), expected[:tokens], rtol=2**-22)


@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_a_negative_peak_times_negative_weights(name, target, rng):
    weights, x = extreme_rows(name, rng), -rng.integers(1, 127, (1, 1024)).astype(np.float32)
    x[:, ::32] = -127
    y = lw.linear(x, lw.Matrix(*weights, target=target))
    np.testing.assert_allclose(y, oracle.linear(x, weights, "float"), rtol=1e-6)


@pytest.mark.skipif(sys.platform != "linux", reason="the layout of fenv_t is glibc's")
@pytest.mark.parametrize("precision", ["int8", "float"])
def test_the_callers_float_mode_changes_nothing_and_is_kept(precision, target, rng):
    w = lw.Matrix(*random_weights("Q4_K", 20, 512, rng), target=target)
    x = rng.standard_normal((2, 512)) * [[1e-36], [1]]  # as float64, so that converting it counts too
    expected = lw.linear(x, w, precision=precision)
    libm = ctypes.CDLL(ctypes.util.find_library("m"))
    saved, changed, after = ((ctypes.c_uint32 * 8)() for _ in range(3))
    libm.fegetenv(saved), libm.fegetenv(changed)
    word, bits = (7, 0xE040) if platform.machine() == "x86_64" else (0, 7 << 22)  # flush to zero, round towards it
    changed[word] |= bits
    libm.fesetenv(changed)
    try:
        found = lw.linear(x, w, precision=precision)
        libm.fegetenv(after)
    finally:
        libm.fesetenv(saved)
    assert found.tobytes() == expected.tobytes()
    assert after[word] & bits == bits
