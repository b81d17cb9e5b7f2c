"""`moe`: a layer of gated experts."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lanewise.ops.arguments import FLOAT32, check_columns, check_input, check_stack
from lanewise.ops.matrix import Matrix
from lanewise.ops.mixture import Stack, record_mixture
from lanewise.runtime import Input, Recording, address, as_array, thread_count


def moe(
    x: ArrayLike,
    gate: Matrix,
    up: Matrix,
    down: Matrix,
    experts: ArrayLike,
    weights: ArrayLike,
    threads: int | None = None,
) -> NDArray[np.float32]:
    """For each token, the sum over its experts of `weight * linear(swiglu(x, gate[e], up[e]), down[e])`.

    The terms are added by FMA, in the order in which `experts` lists them.

    Args:
        x: floating-point activations, `[..., cols]`.
        gate: a stack, `[experts, hidden, cols]`.
        up: a stack of the same shape.
        down: a stack, `[experts, rows, hidden]`.
        experts: integers, `[..., k]`: each token's experts.
        weights: floats of the same shape.
        threads: the most to use.
    """
    stacks = check_stack(gate, "gate"), check_stack(up, "up"), check_stack(down, "down")
    x, weights, threads = check_input(x), check_input(weights, "weights"), thread_count(threads)
    ids, first = check_experts(experts, len(stacks[0])), stacks[0][0]
    if ids.shape != weights.shape or ids.shape[:-1] != x.shape[:-1] or ids.ndim == 0:
        raise ValueError(
            f"experts has shape {ids.shape} and weights {weights.shape}, but for x of shape {x.shape} "
            f"both must be ({', '.join(map(str, (*x.shape[:-1], 'k')))})"
        )
    check_columns(x, first.cols)

    key = "moe", ids.shape, stacks[1][0].serial, stacks[2][0].serial
    if (plan := first.plans.get(key)) is None:
        if gate.shape != up.shape or down.shape[::2] != gate.shape[:2]:
            raise ValueError(
                f"gate {gate.shape} and up {up.shape} must both be (experts, hidden, cols), "
                f"and down {down.shape} must be (experts, rows, hidden)"
            )
        if not gate.target == up.target == down.target:
            raise ValueError(f"gate, up and down are packed for {gate.target}, {up.target} and {down.target}")
        recording, unscaled = Recording(), [Stack(stack, [1.0] * len(stack)) for stack in stacks]
        record_mixture(recording, unscaled, x.size // first.cols, ids.shape[-1], *map(Input, range(4)))
        plan = first.remember(key, recording.plan(inputs=4))
    out = (np.empty if ids.size else np.zeros)((*x.shape[:-1], stacks[2][0].rows), FLOAT32)
    plan.run(threads, address(x), address(ids), address(weights), address(out))
    return out


def check_experts(experts: ArrayLike, count: int) -> NDArray[np.int64]:
    """A private copy, which cannot change once it is checked."""
    given = as_array(experts)
    if given.dtype.kind not in "iu" and given.size:
        raise TypeError(f"experts must have an integer dtype, not {given.dtype}")
    ids = given.astype(np.int64, order="C")
    if ids.size and ids.view(np.uint64).max() >= count:
        raise ValueError(f"expert {given[ids.view(np.uint64) >= count].flat[0]} is outside a stack of {count}")
    return ids
