import gc
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lanewise as lw
from lanewise.gates import oracle
from lanewise.gates.verify.memory import guarded
from lanewise.gates.weights import Weights, random_weights

SAMPLED = ["IQ3_S", "IQ3_XXS", "IQ2_S", "Q4_K"]


@pytest.fixture(scope="module")
def w(sample):
    return sample.matrix("Q4_K.gate")


@pytest.fixture(scope="module")
def x(sample):
    return sample.array("input.gate")


def expected(sample, name, x):
    format = name.split(".")[0]
    return oracle.linear(x, Weights(sample.raw(name), format), "int8")


@pytest.mark.parametrize("layout", ["compact", "expanded"])
@pytest.mark.parametrize("format", SAMPLED)
def test_real_weights_match_float64_and_ggml(sample, format, layout, target):
    for part in "gate", "down":
        name, x = f"{format}.{part}", sample.array(f"input.{part}")
        y = lw.linear(x, sample.matrix(name, layout, target=target))
        assert oracle.relative_error(y, expected(sample, name, x)) < 1e-5
        assert oracle.relative_error(y, sample.array(f"ggml.{name}")) < 1e-5


def test_swiglu_pairs_different_formats(sample, x, rng):
    h = lw.swiglu(x, sample.matrix("IQ2_S.gate"), sample.matrix("IQ3_S.up", "expanded"))
    assert (
        oracle.relative_error(h, oracle.gated(expected(sample, "IQ2_S.gate", x), expected(sample, "IQ3_S.up", x)))
        < 1e-5
    )
    for format, precision in ("Q8_0", "int8"), ("BF16", "float"):  # each rounds the activations its own way
        up = random_weights(format, 37, 2048, rng)
        both = oracle.gated(expected(sample, "Q4_K.gate", x), oracle.linear(x, up, precision))
        assert oracle.relative_error(lw.swiglu(x, sample.matrix("Q4_K.gate"), lw.Matrix(*up)), both) < 1e-5


def test_leading_axes_are_kept(w, x):
    y = lw.linear(x, w)
    assert np.array_equal(lw.linear(x[0], w), y[0])
    assert np.array_equal(lw.linear(x.reshape(2, 4, 2, -1), w), y.reshape(2, 4, 2, 37))
    assert lw.linear(x[:0], w).shape == (0, 37)
    assert lw.linear(x, w, rows=slice(9, 2)).shape == (16, 0)


def test_x_may_have_any_strides_and_float_type(w, x):
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for view in (
        np.asfortranarray(x),
        np.repeat(x, 2, 1)[:, ::2],
        x.astype(">f4"),
        x.astype(float),
        unaligned,
        x.tolist(),
    ):
        assert np.array_equal(lw.linear(view, w), lw.linear(x, w))
    assert np.array_equal(lw.linear(x[::-3], w), lw.linear(x, w)[::-3])
    assert np.array_equal(lw.linear(np.broadcast_to(x[2], x.shape), w)[5], lw.linear(x[2], w))


def test_out_may_have_any_strides(w, x):
    for index in np.s_[:16, :37], np.s_[::2, 1::2], np.s_[:15:-1, 37:]:
        whole = np.zeros((32, 74), np.float32)
        out = whole[index]
        assert lw.linear(x, w, out=out) is out
        assert np.array_equal(out, lw.linear(x, w))
        assert np.count_nonzero(whole) == out.size


@pytest.mark.parametrize("precision", ["int8", "fixed", "float"])
@pytest.mark.parametrize("tokens", [3, 200])
def test_out_may_overlap_x(rng, tokens, precision):
    w, memory = lw.Matrix(*random_weights("Q4_K", 256, 256, rng)), rng.standard_normal((tokens + 1, 256), np.float32)
    wanted = lw.linear(memory[:-1], w, precision=precision)
    assert np.array_equal(lw.linear(memory[:-1], w, out=memory[1:], precision=precision), wanted)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(tokens=st.integers(0, 140), start=st.integers(-45, 45), stop=st.integers(-45, 45), threads=st.integers(1, 5))
def test_any_tokens_and_rows_are_a_slice_of_the_whole(w, x, tokens, start, stop, threads):
    picks, rows = np.arange(tokens) % len(x), slice(start, stop)
    assert np.array_equal(lw.linear(x[picks], w, rows, threads=threads), lw.linear(x, w)[picks, rows])
    assert np.array_equal(lw.swiglu(x[picks], w, w, rows, threads=threads), lw.swiglu(x, w, w)[picks, rows])


def test_a_matrix_is_freed_as_soon_as_it_is_dropped(sample, w, x):
    gc.disable()
    try:
        up = sample.matrix("Q4_K.up")
        memory = weakref.ref(up._stack[0].memory)
        lw.swiglu(x, w, up), lw.linear(x, up)
        del up
        assert memory() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"x": np.ones((2, 2047), np.float32)}, ValueError, r"\(2, 2047\).*2048 columns"),
        ({"x": np.float32(1)}, ValueError, "last axis"),
        ({"x": np.ones(2048, np.int32)}, TypeError, "floating-point dtype, not int32"),
        ({"x": np.ones(2048, np.complex64)}, TypeError, "complex64"),
        ({"w": np.ones((37, 2048))}, TypeError, "must be a lanewise.Matrix"),
        ({"rows": slice(0, 9, 2)}, ValueError, "step of 1"),
        ({"rows": (0, 9)}, TypeError, "must be a slice"),
        ({"out": np.empty((16, 36), np.float32)}, ValueError, r"\(16, 36\).*\(16, 37\)"),
        ({"out": np.empty((16, 37))}, TypeError, "float32, not float64"),
        ({"out": np.broadcast_to(np.float32(0), (16, 37))}, ValueError, "read-only"),
        ({"out": []}, TypeError, "NumPy array"),
        ({"threads": 0}, ValueError, "threads must be from 1"),
        ({"threads": 1.5}, TypeError, "threads must be an integer"),
        ({"precision": "int4"}, ValueError, "unknown precision 'int4'"),
        ({"precision": 8}, TypeError, "precision must be a name"),
    ],
)
def test_bad_arguments_name_their_cause(w, x, options, error, cause):
    with pytest.raises(error, match=cause):
        lw.linear(**{"x": x, "w": w} | options)


def test_swiglu_refuses_unlike_shapes(sample, w, x):
    with pytest.raises(ValueError, match=r"\(37, 2048\) and up has shape \(19, 8192\)"):
        lw.swiglu(x, w, sample.matrix("Q4_K.down"))


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_any_dlpack_array_is_taken(rng, model):
    floats, x = rng.standard_normal((3, 64, 64), np.float32), rng.standard_normal((2, 64))
    stack, ids, shares = lw.quantize(OnlyDlpack(floats), "Q8_0"), np.array([[0], [2]]), np.ones((2, 1))
    w = lw.Matrix(OnlyDlpack(stack[0].to_bytes()), "Q8_0")
    assert np.array_equal(lw.linear(OnlyDlpack(x), w), lw.linear(x, lw.quantize(floats[0], "Q8_0")))
    mixed = lw.moe(OnlyDlpack(x), *[stack] * 3, OnlyDlpack(ids), OnlyDlpack(shares))
    assert np.array_equal(mixed, lw.moe(x, *[stack] * 3, ids, shares))
    assert np.array_equal(model.logits(OnlyDlpack(ids[:, 0])), model.logits([0, 2]))


@pytest.mark.parametrize("format", ["F8_E4M3", "BF16", "F32"])
def test_float_rows_of_every_length_are_read_whole_and_no_further(format, target, rng):
    for cols in range(1, 330):
        weights, x = random_weights(format, 16, cols, rng), rng.standard_normal((9, cols), np.float32)
        raw = guarded(weights.raw)
        compact, mapped = (lw.Matrix(raw, format, layout, target=target) for layout in ("compact", "mapped"))
        assert np.array_equal(compact.dequantize(), oracle.dequantize(weights))
        assert np.array_equal(mapped.dequantize(), compact.dequantize())
        for tokens in x[:1], x:
            assert lw.linear(tokens, mapped).tobytes() == lw.linear(tokens, compact).tobytes()
