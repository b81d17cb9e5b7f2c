import gguf
import numpy as np
import pytest

import lanewise as lw
from lanewise.gates import oracle
from lanewise.kernels.quantize import QUANTIZABLE
from lanewise.kernels.quantize.trellis import trellis_of

FORMATS = ["Q8_0", "Q4_0", "Q4_K"]
ONE_OF_EACH_KIND = ["Q8_0", "Q4_1", "Q3_K", "Q4_K", "IQ4_NL", "IQ2_XXS", "TQ1_0", "MXFP4"]
# The squared error of llama.cpp's quantiser, as a share of the squared weights, on `weighted_case` with its importance.
LLAMA_CPP_ERRORS = {
    "Q4_0": 0.008893, "Q4_1": 0.005199, "Q5_0": 0.002231, "Q5_1": 0.001235, "Q8_0": 4.21e-05, "Q1_0": 0.4266,
    "Q2_0": 0.5699, "Q2_K": 0.06788, "Q3_K": 0.02398, "Q4_K": 0.005417, "Q5_K": 0.001442, "Q6_K": 0.0003631,
    "IQ1_S": 0.241, "IQ1_M": 0.1804, "IQ2_XXS": 0.1066, "IQ2_XS": 0.0809, "IQ2_S": 0.06492, "IQ3_XXS": 0.02814,
    "IQ3_S": 0.01872, "IQ4_NL": 0.006387, "IQ4_XS": 0.006566, "TQ1_0": 0.7436, "TQ2_0": 0.7436, "MXFP4": 0.01523,
}  # fmt: skip


def weighted_case():
    rng = np.random.default_rng(0)
    return (0.02 * rng.standard_t(6, (48, 1024))).astype(np.float32), np.exp(rng.standard_normal(1024, np.float32))


def weighted_error(found, array, importance):
    return (np.square(found - array) * importance).sum() / (np.square(array) * importance).sum()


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
    assert k < 0.9 * plain


@pytest.mark.parametrize("format", QUANTIZABLE)
def test_the_weighted_error_is_no_more_than_llama_cpps(format):
    array, importance = weighted_case()
    found = lw.quantize(array, format, importance=importance).dequantize()
    assert weighted_error(found, array, importance) <= LLAMA_CPP_ERRORS[format] * 1.001


def test_each_expert_has_its_own_importance(rng):
    array, importance = rng.standard_normal((2, 9, 256)), np.exp(3 * rng.standard_normal((2, 256)))
    found = lw.quantize(array, "Q3_K", importance=np.asfortranarray(importance)).dequantize()
    for expert in range(2):
        alone, plain = (lw.quantize(array[expert], "Q3_K", importance=each) for each in (importance[expert], None))
        assert np.array_equal(found[expert], alone.dequantize())
        errors = [weighted_error(each.dequantize(), array[expert], importance[expert]) for each in (alone, plain)]
        assert errors[0] < 0.6 * errors[1]


@pytest.mark.parametrize("size", [0, 1e-40, 1e300])
def test_only_the_proportions_of_the_importance_count(size, rng):
    array = rng.standard_normal((9, 256))
    found, expected = (lw.quantize(array, "Q3_K", importance=np.full(256, each)) for each in (size, 1))
    assert np.array_equal(found.to_bytes(), expected.to_bytes())


@pytest.mark.parametrize("format", ["TQ1_0", "TQ2_0"])
def test_ternary_weights_are_kept_exactly(format, rng):
    array = rng.integers(-1, 2, (9, 512)) * 0.375
    assert np.array_equal(lw.quantize(array, format).dequantize(), array)


@pytest.mark.parametrize("format", ["IQ2_S", "IQ3_XXS"])
def test_a_trellis_has_each_entry_of_its_codebook_and_no_other(format):
    codebook = QUANTIZABLE[format].weights
    endings, merges, starts = trellis_of(codebook)
    reached = [[ending] for ending in endings]
    for first, second in merges:
        reached.append(reached[first] + reached[second])
    entries = [start + ending for start, nodes in starts.items() for node in nodes for ending in reached[node]]
    assert sorted(entries) == sorted(map(tuple, codebook.levels.tolist()))


@pytest.mark.parametrize("format", ONE_OF_EACH_KIND)
def test_the_bytes_are_the_same_on_every_target_and_thread_count(format, target, rng):
    array, importance = rng.standard_normal((3, 37, 768)), None if format in FORMATS else rng.random(768)
    w = lw.quantize(array, format, importance=importance, target=target, threads=3)
    expected = lw.quantize(array, format, importance=importance, target="portable", threads=1)
    assert (w.shape, w.format) == (array.shape, format)
    assert np.array_equal(w.to_bytes(), expected.to_bytes())


@pytest.mark.parametrize("format", QUANTIZABLE)
def test_zeros_and_tiny_weights_stay_so(format, rng):
    array = np.float32([np.zeros(256), 1e-30 * rng.standard_normal(256), np.eye(256)[7]])
    found = lw.quantize(array, format, importance=np.ones(256)).dequantize()
    assert not found[0].any()
    assert np.abs(found[1]).max() < 1e-29
    assert np.square(found[2] - array[2]).sum() < 1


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
        (np.ones((2, 256)), "NVFP4", ValueError, "cannot quantise to NVFP4, only to Q4_0, "),
        (np.ones((2, 96)), "Q4_K", ValueError, "96 is not a whole number"),
        (np.ones(256), "Q4_K", ValueError, "must have shape"),
        (np.ones((2, 32), int), "Q8_0", TypeError, "floating-point"),
    ],
)
def test_bad_arguments_name_their_cause(array, format, error, cause):
    with pytest.raises(error, match=cause):
        lw.quantize(array, format)


@pytest.mark.parametrize(
    ("importance", "error", "cause"),
    [
        (np.ones(255), ValueError, r"shape \(255,\), and must have \(256,\)"),
        (np.ones((2, 256)), ValueError, "must have"),
        (-np.ones(256), ValueError, "not negative"),
        (np.full(256, np.nan), ValueError, "finite"),
        (["1"] * 256, TypeError, "real numbers"),
    ],
)
def test_bad_importance_names_its_cause(importance, error, cause):
    with pytest.raises(error, match=cause):
        lw.quantize(np.ones((2, 256)), "Q4_K", importance=importance)
