"""Chooses each token's experts."""

from math import e, log2

from lanewise.compiler import (
    F32,
    I32,
    I64,
    Array,
    Kernel,
    Pointer,
    Target,
    Value,
    Variable,
    constant,
    loop,
    maximum,
    select,
)
from lanewise.kernels.across import WIDTH, largest
from lanewise.kernels.rows import exponentiate_row

_TAKEN = -1  # as the bits of a weight


def _likeliest(weights: Array, vectors: int, experts: int) -> Value:
    """Weights are ordered as their bits are, and then by the lower id. If all are negative, it is the last."""
    peaks, from_last = Variable(constant(I32[WIDTH], 0)), Variable(constant(I32[WIDTH], 0))
    for index in loop(vectors):
        peaks.value = maximum(weights[index], peaks.value)
    peak = largest(peaks.value)
    for index in loop(vectors):
        distances = constant(I32, range(experts - 1, experts - 1 - WIDTH, -1)) - (index * WIDTH).to(I32)
        from_last.value = maximum(select(weights[index].equals(peak), distances, 0), from_last.value)
    return experts - 1 - largest(from_last.value).to(I64)


@Kernel
def choose_experts(
    target: Target,
    experts: int,
    among_chosen: bool,
    *,
    begin: Value,
    end: Value,
    logits: Pointer,
    k: Value,
    ids: Pointer,
    weights: Pointer,
) -> None:
    """An item is a token. The `k` likeliest, best first, with their share of a softmax.

    The softmax is `among_chosen`, or else over all the experts. The ids are in range even if a logit is NaN.
    """
    vectors = -(-experts // WIDTH)
    own = Array(I32[WIDTH], vectors)
    for token in loop(begin, end):
        own[vectors - 1] = _TAKEN
        _, total = exponentiate_row(target, experts, logits + token * 4 * experts, log2(e), own.start)
        bits, shares = Array(I32, 0, own.start), Array(F32, 0, weights + token * 4 * k)
        chosen = Variable(constant(F32, 0))
        for slot in loop(k):
            expert = _likeliest(own, vectors, experts)
            Array(I64, 0, ids)[token * k + slot], shares[slot] = expert, bits[expert].view(F32)
            chosen.value += shares[slot]
            bits[expert] = _TAKEN
        whole = chosen.value + total.to(F32) * 0.0 if among_chosen else total.to(F32)  # a NaN anywhere spoils it
        for slot in loop(k):
            shares[slot] /= whole
