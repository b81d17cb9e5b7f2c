import numpy as np
import pytest

import lanewise as lw
from lanewise.gates import fidelity, oracle
from lanewise.gates.weights import random_weights
from lanewise.kernels.activations.fixed import planes_for


def with_scales(weights, d, dmin):
    weights.raw.reshape(weights.rows, -1, 144)[..., :4] = np.float16([d, dmin]).view(np.uint8)
    return weights


@pytest.mark.parametrize("peak", [1e-4, 0.12, 0.125, 31.87, 31.875, 32, 8160, 8191.9, 1e7, 3e11])
@pytest.mark.parametrize("tokens", [1, 40])
def test_it_equals_big_integers_at_any_size(peak, tokens, target, rng):
    weights = with_scales(random_weights("Q4_K", 11, 512, rng), 6e-8 if peak > 1e8 else 1e-4, -6e-8)
    x = (rng.uniform(-1, 1, (tokens, 512)) * np.logspace(-12, 0, 512) * peak).astype(np.float32)
    x[0, :6] = peak, -peak, 0.5 / 1024, 1.5 / 1024, min(peak, 0.125), -min(peak, 0.375)  # ties, and digits of 128
    y = lw.linear(x, lw.Matrix(*weights, target=target), precision="fixed")
    assert np.array_equal(y, oracle.linear(x, weights, "fixed"))


@pytest.mark.parametrize("d", [63.97, 64, -65504])
def test_it_is_exact_under_the_largest_scales(d, target, rng):
    weights, x = (
        with_scales(random_weights("Q4_K", 9, 256, rng), d, 300),
        rng.uniform(-0.02, 0.02, (2, 256)).astype("f"),
    )
    y = lw.linear(x, lw.Matrix(*weights, target=target), precision="fixed")
    assert np.array_equal(y, oracle.linear(x, weights, "fixed"))


def test_a_sum_that_could_pass_64_bits_is_refused_and_one_just_under_is_right():
    weights = with_scales(random_weights("Q4_K", 1, 256, np.random.default_rng(0)), 1, 0)
    weights.raw[:, 4:] = 255
    w, limit = lw.Matrix(*weights), 2**63 / (63 * 15 * 2**24) / 1024 / 256
    x = np.full((1, 256), 0.999 * limit, np.float32)
    assert np.array_equal(lw.linear(x, w, precision="fixed"), oracle.linear(x, weights, "fixed"))
    for size in 1.001 * limit, -1e20, 3e38:
        out = np.zeros((1, 1), np.float32)
        with pytest.raises(ValueError, match="could pass 64 bits"):
            lw.linear(np.full_like(x, size), w, out=out, precision="fixed")
        assert not out.any()


def test_weights_that_are_not_finite_are_refused(rng):
    w = lw.Matrix(*with_scales(random_weights("Q4_K", 3, 256, rng), np.nan, 0))
    with pytest.raises(ValueError, match="needs finite weights"):
        lw.linear(np.ones(256), w, precision="fixed")


def test_the_planes_follow_the_peak():
    assert [planes_for(peak / 1024) for peak in (0, 127, 128, 32639, 32640, 2**23)] == [1, 1, 2, 2, 3, 4]


@pytest.mark.parametrize(("format", "precision"), [("IQ3_S", "fixed"), ("F16", "int8")])
def test_a_format_without_that_precision_says_so(format, precision, rng):
    with pytest.raises(ValueError, match=f"{format} has no {precision} precision"):
        lw.linear(np.ones(256), lw.Matrix(*random_weights(format, 2, 256, rng)), precision=precision)


def test_fidelity_on_real_weights():
    measured = list(fidelity.measure("Q4_K"))
    assert len(measured) == 3
    for each in measured:
        assert each.holds
        assert each.errors["float"] < 1e-5 < each.errors["fixed"] < each.errors["int8"]
        assert not each._replace(errors=each.errors | {"int8": 1.03 * each.errors["ggml"]}).holds


def test_a_token_that_is_not_finite_cannot_get_the_others_refused(rng):
    w, x = lw.Matrix(*random_weights("Q4_K", 3, 512, rng)), np.ones((2, 512), np.float32)
    x[0, [0, 300]] = np.inf, 3e38
    y = lw.linear(x, w, precision="fixed")
    assert np.isnan(y[0]).all()
    assert np.array_equal(y[1], lw.linear(x[1], w, precision="fixed"))
