from fractions import Fraction

import numpy as np
import pytest
from exact import round_to_float32

import lanewise as lw
from lanewise.gates.weights import random_weights

EXPERTS, COLS, HIDDEN, ROWS = 6, 512, 256, 21


def stacks(formats, rng, layout="compact", target=None):
    shapes = [(HIDDEN, COLS), (HIDDEN, COLS), (ROWS, HIDDEN)]
    raws = [
        random_weights(f, EXPERTS * r, c, rng).raw.reshape(EXPERTS, r, -1)
        for f, (r, c) in zip(formats, shapes, strict=True)
    ]
    return [lw.Matrix(raw, format, layout, target=target) for raw, format in zip(raws, formats, strict=True)]


def inputs(tokens, k, rng):
    x = rng.standard_normal((tokens, COLS), np.float32) / 8
    return x, rng.integers(0, EXPERTS, (tokens, k)), rng.standard_normal((tokens, k), np.float32)


@pytest.mark.parametrize(
    ("formats", "layout"),
    [(("Q4_K",) * 3, "compact"), (("IQ3_S", "Q8_0", "BF16"), "expanded"), (("Q4_0", "Q4_0", "Q6_K"), "mapped")],
)
def test_it_is_each_experts_result_added_by_fma_in_slot_order(formats, layout, target, rng):
    (gate, up, down), (x, experts, weights) = stacks(formats, rng, layout, target), inputs(4, 3, rng)
    experts[0] = 2  # a token may repeat an expert
    expected = np.zeros((4, ROWS), np.float32)
    for (token, slot), e in np.ndenumerate(experts):
        for row, y in enumerate(lw.linear(lw.swiglu(x[token], gate[e], up[e]), down[e]).tolist()):
            exact = Fraction(y) * Fraction(float(weights[token, slot])) + Fraction(float(expected[token, row]))
            expected[token, row] = round_to_float32(exact)
    assert lw.moe(x, gate, up, down, experts, weights).tobytes() == expected.tobytes()


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("most_slots", [8192, 100])
def test_a_batch_has_the_bits_of_its_tokens_alone(threads, most_slots, rng, monkeypatch):
    monkeypatch.setattr("lanewise.ops.moe._MOST_SLOTS", most_slots)
    matrices, (x, experts, weights) = stacks(["Q4_K"] * 3, rng), inputs(150, 2, rng)
    experts[:, 0], experts[experts == 4] = 1, 0  # one expert fills several tiles, and one has no token
    alone = [lw.moe(x[t], *matrices, experts[t], weights[t], threads=1) for t in range(150)]
    assert np.array_equal(lw.moe(x, *matrices, experts.astype(np.uint8), weights.astype(float), threads=threads), alone)


def test_leading_axes_and_empty_ones(rng):
    matrices, (x, experts, weights) = stacks(["Q8_0"] * 3, rng), inputs(6, 2, rng)
    nested = lw.moe(x.reshape(2, 3, -1), *matrices, experts.reshape(2, 3, 2), weights.reshape(2, 3, 2))
    assert np.array_equal(nested.reshape(6, ROWS), lw.moe(x, *matrices, experts, weights))
    assert lw.moe(x[:0], *matrices, experts[:0], weights[:0]).shape == (0, ROWS)
    assert np.array_equal(lw.moe(x, *matrices, experts[:, :0], weights[:, :0]), np.zeros((6, ROWS)))


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        (lambda a: {"experts": [[0, 6]]}, ValueError, "expert 6 is outside a stack of 6"),
        (lambda a: {"experts": [[-1, 0]]}, ValueError, "expert -1 is outside"),
        (lambda a: {"experts": np.uint64([[2**64 - 1, 0]])}, ValueError, "is outside"),
        (lambda a: {"experts": [[0.0, 1.0]]}, TypeError, "integer dtype"),
        (lambda a: {"experts": [[0, 1, 2]]}, ValueError, r"both must be \(1, k\)"),
        (lambda a: {"x": np.ones((2, COLS))}, ValueError, r"both must be \(2, k\)"),
        (lambda a: {"x": np.ones((1, 256))}, ValueError, "512 columns"),
        (lambda a: {"gate": a["gate"][0]}, ValueError, "gate must be a stack"),
        (lambda a: {"down": a["up"]}, ValueError, "must be \\(experts, rows, hidden\\)"),
        (lambda a: {"up": a["down"]}, ValueError, "must both be"),
    ],
)
def test_bad_arguments_name_their_cause(change, error, cause, rng):
    names = "gate", "up", "down", "x", "experts", "weights"
    arguments = dict(zip(names, (*stacks(["Q8_0"] * 3, rng), *inputs(1, 2, rng)), strict=True))
    with pytest.raises(error, match=cause):
        lw.moe(**arguments | change(arguments))
