import copy
import pickle

import numpy as np
import pytest

import lanewise as lw
from lanewise.files.tensor_types import TENSOR_TYPES, TYPE_IDS
from lanewise.formats import FORMATS
from lanewise.gates import oracle
from lanewise.gates.catalogue import layouts_of
from lanewise.gates.weights import Weights, random_weights


@pytest.mark.parametrize("name", FORMATS)
def test_any_bytes_come_back_and_dequantize_as_gguf_does(name, rng):
    """The scales too are random bytes here: huge, subnormal, infinite and NaN."""
    format = FORMATS[name]
    assert (format.block, format.block_bytes) == TENSOR_TYPES[TYPE_IDS[name]][1:3]
    raw = rng.integers(0, 256, (64, 32 * format.block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        expected = oracle.dequantize(Weights(raw, name))
    for layout in layouts_of(format):
        w = lw.Matrix(raw, name, layout)
        assert np.array_equal(w.to_bytes(), raw)
        found, finite = w.dequantize(), np.isfinite(expected)
        assert np.array_equal(found[finite], expected[finite])
        assert not np.isfinite(found[~finite]).any()


@pytest.mark.parametrize("name", FORMATS)
def test_compact_takes_the_memory_of_the_file(name, rng):
    raw = random_weights(name, 64, 512, rng).raw
    assert lw.Matrix(raw, name).nbytes == raw.nbytes


def test_expanded_grows_with_the_width_of_the_levels_and_not_at_all_without_a_codebook(rng):
    for name, block_bytes in ("IQ3_S", 134), ("IQ2_S", 106), ("IQ1_S", 70), ("Q4_K", 144):
        w = lw.Matrix(random_weights(name, 64, 512, rng).raw, name, "expanded")
        assert (w.nbytes, w.layout, w.format, w.shape) == (64 * 2 * block_bytes, "expanded", name, (64, 512))


@pytest.mark.parametrize(
    "rows",
    [slice(5, 30), slice(-3, None), slice(None, None, -4), slice(9, 2), range(3, 9), [36, 0, -1, 7], [[1], [2]], 5, []],
)
def test_dequantize_takes_rows_as_numpy_does(sample, rows):
    w = sample.matrix("IQ3_S.gate")
    assert np.array_equal(w.dequantize(rows), w.dequantize()[rows])


def test_raw_may_have_any_strides_and_is_copied(rng):
    raw = random_weights("Q4_K", 21, 512, rng).raw
    for view in raw[::-2], np.asfortranarray(raw), raw[:, :144], np.broadcast_to(raw[0], raw.shape):
        assert np.array_equal(lw.Matrix(view, "Q4_K").to_bytes(), view)
    w, before = lw.Matrix(raw, "Q4_K"), raw.copy()
    raw[:] = 0
    assert np.array_equal(w.to_bytes(), before)


def test_a_stack_holds_experts(rng):
    raw = random_weights("IQ2_S", 3 * 11, 256, rng).raw.reshape(3, 11, -1)
    stack, x = lw.Matrix(raw, "IQ2_S", "expanded"), rng.standard_normal(256, np.float32)
    assert stack.shape == stack.dequantize().shape == (3, 11, 256)
    assert np.array_equal(stack.to_bytes(), raw)
    assert np.array_equal(lw.linear(x, stack[-1]), lw.linear(x, lw.Matrix(raw[2], "IQ2_S")))
    with pytest.raises(ValueError, match="stack of 3 experts"):
        lw.linear(x, stack)
    with pytest.raises(IndexError, match="expert 3 is outside"):
        stack[3]


def test_a_pickle_holds_the_files_bytes(sample):
    w, raw = sample.matrix("IQ3_XXS.up", "expanded"), sample.raw("IQ3_XXS.up")
    assert raw.tobytes() in pickle.dumps(w)
    for twin in pickle.loads(pickle.dumps(w)), copy.deepcopy(w):
        assert (twin.layout, twin.to_bytes().tobytes()) == ("expanded", raw.tobytes())


def test_a_matrix_may_have_no_rows():
    w = lw.Matrix(np.zeros((0, 110), np.uint8), "IQ3_S", "expanded")
    assert (w.to_bytes().shape, w.dequantize().shape, lw.linear(np.ones(256), w).shape) == ((0, 110), (0, 256), (0,))


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ((np.zeros((2, 110), np.int8), "IQ3_S"), TypeError, "uint8, not int8"),
        ((np.zeros(110, np.uint8), "IQ3_S"), ValueError, r"not \(110,\)"),
        ((np.zeros((2, 144), np.uint8), "IQ3_S"), ValueError, "144 bytes is not a whole number of IQ3_S blocks"),
        ((np.zeros((2, 0), np.uint8), "IQ3_S"), ValueError, "0 bytes"),
        ((np.zeros((2, 110), np.uint8), "IQ3_M"), ValueError, "'IQ3_M': the formats are"),
        ((bytes(110), "IQ3_S"), TypeError, "not bytes"),
        ((np.zeros((10**9, 0, 110), np.uint8), "IQ3_S"), ValueError, "at least one expert and one row"),
        ((np.zeros((2, 220), np.uint8)[:, :110], "IQ3_S", "mapped"), ValueError, "makes no copy"),
        ((np.zeros((2, 110), np.uint8), 21), TypeError, "format must be a name"),
        ((np.zeros((2, 110), np.uint8), "IQ3_S", "dense"), ValueError, "unknown layout 'dense'"),
    ],
)
def test_bad_arguments_name_their_cause(arguments, error, cause):
    with pytest.raises(error, match=cause):
        lw.Matrix(*arguments)


@pytest.mark.parametrize(("rows", "error"), [([37], ValueError), (range(30, 40), ValueError), ([1.0], TypeError)])
def test_dequantize_refuses_bad_rows(sample, rows, error):
    with pytest.raises(error, match="row"):
        sample.matrix("Q4_K.gate").dequantize(rows)


def test_mapped_reads_the_callers_own_bytes_and_keeps_them_alive(rng):
    raw, x = random_weights("Q8_0", 64, 512, rng).raw.copy(), rng.standard_normal(512, np.float32)
    w, expected = lw.Matrix(raw, "Q8_0", "mapped"), lw.linear(x, lw.Matrix(raw, "Q8_0"))
    assert w.nbytes <= 64
    raw[:5], expected[:5] = 0, 0
    del raw
    assert np.array_equal(lw.linear(x, w), expected)


@pytest.mark.parametrize("layout", ["compact", "mapped"])
@pytest.mark.parametrize("name", ["F32", "F16", "BF16", "F8_E4M3"])
def test_float_rows_may_have_any_length(name, layout, target, rng):
    for cols in [*range(1, 10), *range(63, 68)]:
        weights, x = random_weights(name, 17, cols, rng), np.eye(cols, dtype=np.float32)
        w, expected = lw.Matrix(*weights, layout, target=target), oracle.dequantize(weights)
        assert np.array_equal(w.dequantize(), expected)
        assert np.array_equal(lw.linear(x, w), expected.T)
        assert np.array_equal(lw.linear(x[-1], w), expected[:, -1])
