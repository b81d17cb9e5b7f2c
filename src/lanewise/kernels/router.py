"""Chooses each token's experts."""

from math import e, log2

from lanewise.compiler import F32, I32, I64, Array, Kernel, Pointer, Target, Value, Variable, constant, loop, maximum
from lanewise.kernels.rows import exponentiate_row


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
    """An item is a token, whose logits it overwrites. The `k` likeliest, best first, with their share of a softmax.

    The softmax is `among_chosen`, or else over all the experts. The ids are in range even if a logit is NaN.
    """
    for token in loop(begin, end):
        own = logits + token * 4 * experts
        _, total = exponentiate_row(target, experts, own, log2(e), own)
        bits, shares = Array(I32, 0, own), Array(F32, 0, weights + token * 4 * k)
        chosen = Variable(constant(F32, 0))
        for slot in loop(k):
            best = Variable(constant(I64, -1))
            for expert in loop(experts):  # a weight's bits, then the lower id, order it; a taken one is negative
                best.value = maximum(best.value, bits[expert].to(I64) << 32 | experts - 1 - expert)
            expert = experts - 1 - (maximum(best.value, 0) & 0xFFFFFFFF)
            Array(I64, 0, ids)[token * k + slot], shares[slot] = expert, bits[expert].view(F32)
            chosen.value += shares[slot]
            bits[expert] = -1
        whole = chosen.value + total.to(F32) * 0.0 if among_chosen else total.to(F32)  # a NaN anywhere spoils it
        for slot in loop(k):
            shares[slot] /= whole
