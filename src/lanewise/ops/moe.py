"""`moe`: a layer of gated experts."""

from math import prod

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lanewise.ops.arguments import FLOAT32, Shape, check_columns, check_input, check_stack
from lanewise.ops.mapped import checked
from lanewise.ops.matrix import Matrix
from lanewise.ops.mixture import record_mixture
from lanewise.ops.stack import Stack
from lanewise.runtime import Input, Plan, Recording, address, as_array, thread_count

_MOST_SLOTS = 8192  # at a time, which bounds the workspace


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
    ids = check_experts(experts, gate.shape[0])
    plan = find_mixture(x.shape, ids.shape, weights.shape, *stacks)
    out = (np.empty if ids.size else np.zeros)((*x.shape[:-1], down.shape[1]), FLOAT32)
    plan.run(threads, address(x), address(ids), address(weights), address(out))
    return out


def find_mixture(x: Shape, ids: Shape, weights: Shape, gate: Stack, up: Stack, down: Stack) -> Plan:
    """Checked and recorded on the first call with these shapes. Its inputs are those three arrays, and the output."""
    first, key = gate.matrices[0], (x, ids, weights, gate.key, up.key, down.key)
    if (plan := first.plans.get(key)) is None:
        if ids != weights or ids[:-1] != x[:-1] or not ids:
            raise ValueError(
                f"experts has shape {ids} and weights {tuple(weights)}, but for x of shape {tuple(x)} "
                f"both must be ({', '.join(map(str, (*x[:-1], 'k')))})"
            )
        check_columns(x, first.cols)
        check_fit(gate, up, down)
        plan = first.remember(key, _record((gate, up, down), prod(x[:-1]), ids[-1]))
    return plan


def _record(stacks: tuple[Stack, Stack, Stack], tokens: int, k: int) -> Plan:
    recording, most = Recording(), max(1, _MOST_SLOTS // max(1, k))
    cols, rows = stacks[0].shape[2], stacks[2].shape[1]
    strides = 4 * cols, 8 * k, 4 * k, 4 * rows  # of the inputs
    for first in range(0, tokens if k and rows else 0, most):
        x, ids, weights, out = (Input(number, first * stride) for number, stride in enumerate(strides))
        record_mixture(recording, stacks, min(most, tokens - first), k, x, ids, weights, out)
    return checked(recording.plan(inputs=4), (stack.matrices[0] for stack in stacks))


def check_fit(gate: Stack, up: Stack, down: Stack) -> None:
    if gate.shape != up.shape or down.shape[::2] != gate.shape[:2]:
        raise ValueError(
            f"gate {gate.shape} and up {up.shape} must both be (experts, hidden, cols), "
            f"and down {down.shape} must be (experts, rows, hidden)"
        )
    if len(set(targets := [stack.matrices[0].target.name for stack in (gate, up, down)])) > 1:
        raise ValueError("gate, up and down are packed for {}, {} and {}".format(*targets))


def check_experts(experts: ArrayLike, count: int) -> NDArray[np.int64]:
    """A private copy, which cannot change once it is checked."""
    given = as_array(experts)
    if given.dtype.kind not in "iu" and given.size:
        raise TypeError(f"experts must have an integer dtype, not {given.dtype}")
    ids = given.astype(np.int64, order="C")
    if ids.size and ids.view(np.uint64).max() >= count:
        raise ValueError(f"expert {given[ids.view(np.uint64) >= count].flat[0]} is outside a stack of {count}")
    return ids
