import gguf
import numpy as np
import pytest

import lanewise as lw
from lanewise.gates import oracle

FORMATS = ["Q8_0", "Q4_0", "Q4_K"]


def squared_errors(found, array):
    return ((found.astype(float) - array) ** 2).reshape(-1, 32).sum(1)


@pytest.mark.parametrize("format", ["Q8_0", "Q4_0"])
@pytest.mark.parametrize("size", [1e-5, 0.02, 3000])
def test_no_block_is_worse_than_ggufs(format, size, rng):
    array, type = (rng.standard_t(4, (37, 96)) * size).astype(np.float32), gguf.GGMLQuantizationType[format]
    theirs = squared_errors(gguf.dequantize(gguf.quantize(array, type), type), array)
    assert (squared_errors(lw.quantize(array, format).dequantize(), array) <= theirs * (1 + 1e-5)).all()


def test_q4_k_finds_a_grid_that_real_weights_already_lie_on_and_beats_q4_0(sample, rng):
    array = sample.matrix("Q4_K.down").dequantize()
    assert oracle.relative_error(lw.quantize(array, "Q4_K").dequantize(), array) < 0.04
    array = rng.standard_normal((19, 512), np.float32)
    k, plain = (oracle.relative_error(lw.quantize(array, name).dequantize(), array) for name in ("Q4_K", "Q4_0"))
    assert k < 0.85 * plain


@pytest.mark.parametrize("format", FORMATS)
def test_the_bytes_are_the_same_on_every_target_and_thread_count(format, target, rng):
    array = rng.standard_normal((3, 101, 768))
    w = lw.quantize(array, format, target=target, threads=3)
    assert (w.shape, w.format) == (array.shape, format)
    assert np.array_equal(w.to_bytes(), lw.quantize(array, format, target="portable", threads=1).to_bytes())


@pytest.mark.parametrize("format", FORMATS)
def test_flat_and_one_sided_rows(format, rng):
    array = np.float32([np.zeros(256), np.full(256, 3), np.full(256, -3), 5 + rng.random(256), -5 - rng.random(256)])
    found = lw.quantize(array, format).dequantize()
    assert not found[0].any()
    np.testing.assert_allclose(found[1:3], array[1:3], rtol=1e-3)
    np.testing.assert_allclose(found[3:], array[3:], rtol=0.08)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e9, -3e38])
def test_a_weight_that_cannot_be_stored_is_named(format, value):
    array = np.ones((9, 256), np.float32)
    array[8, 77] = value
    with pytest.raises(ValueError, match=r"array\[8, 77\] is .*cannot reach"):
        lw.quantize(array, format)


@pytest.mark.parametrize(
    ("array", "format", "error", "cause"),
    [
        (np.ones((2, 256)), "IQ3_S", ValueError, "only to Q8_0, Q4_0, Q4_K"),
        (np.ones((2, 96)), "Q4_K", ValueError, "96 is not a whole number"),
        (np.ones(256), "Q4_K", ValueError, "must have shape"),
        (np.ones((2, 32), int), "Q8_0", TypeError, "floating-point"),
    ],
)
def test_bad_arguments_name_their_cause(array, format, error, cause):
    with pytest.raises(error, match=cause):
        lw.quantize(array, format)
