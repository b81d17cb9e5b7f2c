"""Chooses each token's experts."""

from math import e, inf, log2
from typing import NamedTuple

from lanewise.compiler import (
    F32,
    I32,
    I64,
    Array,
    Float,
    Kernel,
    Pointer,
    Target,
    Value,
    Variable,
    constant,
    loop,
    maximum,
    minimum,
    select,
    when,
)
from lanewise.kernels.across import WIDTH, add_lanes, largest
from lanewise.kernels.elementary import sigmoid
from lanewise.kernels.rows import copy_row, exponentiate_row

_TAKEN = -(1 << 31)  # as a key


class Routing(NamedTuple):
    experts: int
    among_chosen: bool  # whether the weights of a token's experts add up to 1
    is_sigmoid: bool = False  # or else a softmax
    biased: bool = False  # in the choice, and not in the weights
    groups: int = 1
    groups_used: int = 1

    @property
    def vectors(self) -> int:
        return -(-self.experts // WIDTH)


def _key(x: Value) -> Value:
    """An integer that is ordered as the float is."""
    bits = x.view(I32)
    return bits ^ bits >> 31 & 0x7FFFFFFF


def _likeliest(keys: Array, routing: Routing) -> Value:
    """Of those with the largest key, the one with the lowest id."""
    peaks, from_last = Variable(constant(I32[WIDTH], _TAKEN)), Variable(constant(I32[WIDTH], 0))
    last = routing.experts - 1
    for index in loop(routing.vectors):
        peaks.value = maximum(keys[index], peaks.value)
    peak = largest(peaks.value)
    for index in loop(routing.vectors):
        distances = constant(I32, range(last, last - WIDTH, -1)) - (index * WIDTH).to(I32)
        from_last.value = maximum(select(keys[index].equals(peak), distances, 0), from_last.value)
    return last - largest(from_last.value).to(I64)


def _score(target: Target, routing: Routing, logits: Pointer, scores: Array) -> Value:
    """Returns what they are to be divided by, which is NaN if any logit is."""
    scores[routing.vectors - 1] = 0
    if not routing.is_sigmoid:
        return exponentiate_row(target, routing.experts, logits, log2(e), scores.start)[1].to(F32)
    copy_row(routing.experts, logits, scores.start)
    total = Variable(constant(F32[WIDTH], 0))
    for index in loop(routing.vectors):
        scores[index] = sigmoid(scores[index])
        total.value += scores[index]
    return add_lanes(total.value) * 0.0 + 1.0


def _close_worst_groups(routing: Routing, merits: Array, keys: Array) -> None:
    """A group is as good as its best expert, or with sigmoids, as its best two."""
    size, ranks = routing.experts // routing.groups, Array(F32, routing.groups)
    for group in loop(routing.groups):
        best, second = Variable(constant(F32, -inf)), Variable(constant(F32, -inf))
        for expert in loop(group * size, (group + 1) * size):
            second.value = maximum(minimum(merits[expert], best.value), second.value)
            best.value = maximum(merits[expert], best.value)
        ranks[group] = best.value + second.value if routing.is_sigmoid and size > 1 else best.value
    for group in loop(routing.groups):
        ahead = Variable(constant(I64, 0))
        for other in loop(routing.groups):
            is_ahead = (ranks[other] > ranks[group]) | (ranks[other].equals(ranks[group]) & (other < group))
            ahead.value += is_ahead.to(I64)
        with when(ahead.value >= routing.groups_used):
            for expert in loop(group * size, (group + 1) * size):
                keys[expert] = _TAKEN


@Kernel
def choose_experts(
    target: Target,
    routing: Routing,
    *,
    begin: Value,
    end: Value,
    logits: Pointer,
    biases: Pointer,
    scale: Float,
    k: Value,
    ids: Pointer,
    weights: Pointer,
) -> None:
    """An item is a token. The `k` likeliest, best first, with their weights. `biases` is read in whole vectors.

    The ids are in range even if a logit is NaN.
    """
    experts, vectors = routing.experts, routing.vectors
    scores, merits, keys = (Array(type[WIDTH], vectors) for type in (F32, F32, I32))
    score_of, key_of = Array(F32, 0, scores.start), Array(I32, 0, keys.start)
    for token in loop(begin, end):
        total = _score(target, routing, logits + token * 4 * experts, scores)
        for index in loop(vectors):
            merit = scores[index] / total + Array(F32[WIDTH], 0, biases)[index] if routing.biased else scores[index]
            merits[index], keys[index] = merit, _key(merit)
        for spare in range(experts, vectors * WIDTH):
            key_of[spare] = _TAKEN
        if routing.groups_used < routing.groups:
            _close_worst_groups(routing, Array(F32, 0, merits.start), key_of)
        shares, chosen = Array(F32, 0, weights + token * 4 * k), Variable(constant(F32, 0))
        for slot in loop(k):
            expert = _likeliest(keys, routing)
            Array(I64, 0, ids)[token * k + slot], shares[slot] = expert, score_of[expert]
            chosen.value += shares[slot]
            key_of[expert] = _TAKEN
        # Sigmoids can all be zero, and a NaN anywhere is to spoil the weights.
        whole = chosen.value + (total * 0.0 + 1e-20) if routing.among_chosen else total
        for slot in loop(k):
            shares[slot] = shares[slot] / whole * scale
