"""The kernels on plain tensors. They take the tensors' addresses, which costs less than going through NumPy."""

from functools import lru_cache

import torch
from torch import Tensor

from lanewise.compiler.targets import choose_target
from lanewise.integrations.torch import team
from lanewise.integrations.torch.weights import Weights
from lanewise.kernels import rows as row_kernels
from lanewise.ops.mixture import Stack, record_mixture
from lanewise.ops.moe import check_experts
from lanewise.ops.precisions import choose_precision
from lanewise.ops.projection import Factor, Projection
from lanewise.runtime import Input, Plan, Recording, Step, address

_FLOATS_AT_ONCE = 1 << 22


def _floats(x: Tensor, name: str = "x") -> Tensor:
    if not x.is_cpu:
        raise ValueError(f"{name} is on {x.device}, but lanewise runs on the CPU")
    if x.dtype is not torch.float32:
        if x.dtype not in (torch.bfloat16, torch.float16):
            raise TypeError(f"{name} must be float32, bfloat16 or float16, not {x.dtype}")
        x = x.float()
    return x.contiguous().resolve_neg() if x.is_neg() else x.contiguous()


def _check_columns(x: Tensor, w: Weights) -> None:
    if x.shape[-1:] != w.shape[-1:]:
        raise ValueError(f"x has shape {tuple(x.shape)}, but its last axis must match the {w.shape[-1]} columns")


def linear(x: Tensor, w: Weights, bias: Tensor | None, precision: str | None) -> Tensor:
    floats, key = _floats(x), (x.shape, w.key, precision)
    if (projection := w.first.plans.get(key)) is None:
        _check_columns(x, w)
        factor = Factor(w.first, choose_precision(w.first, precision), w.scales[0])
        projection = w.first.remember(key, Projection([factor], tuple(x.shape), w.first.all_rows))
    y = floats.new_empty(projection.shape)
    team.run(projection.plan, floats.data_ptr(), y.data_ptr())
    if bias is not None:
        y += bias
    return y if x.dtype is torch.float32 else y.to(x.dtype)


def swiglu(x: Tensor, gate: Weights, up: Weights) -> Tensor:
    floats, key = _floats(x), (x.shape, gate.key, up.key)
    if (projection := gate.first.plans.get(key)) is None:
        _check_columns(x, gate)
        if gate.shape != up.shape or gate.first.target is not up.first.target:
            raise ValueError(f"gate {gate.matrix} and up {up.matrix} must have one shape and one target")
        factors = [Factor(w.first, choose_precision(w.first), w.scales[0]) for w in (gate, up)]
        projection = gate.first.remember(key, Projection(factors, tuple(x.shape), gate.first.all_rows))
    y = floats.new_empty(projection.shape)
    team.run(projection.plan, floats.data_ptr(), y.data_ptr())
    return y if x.dtype is torch.float32 else y.to(x.dtype)


@lru_cache(maxsize=256)
def _normalizing(shape: torch.Size, weight_shape: torch.Size, epsilon: float) -> Plan:
    if len(weight_shape) != 1 or shape[-1:] != weight_shape:
        raise ValueError(f"x has shape {tuple(shape)}, but the norm's weight has {tuple(weight_shape)}")
    kernel, arguments = (
        row_kernels.normalize.address(choose_target(None), shape[-1]),
        (Input(0), Input(1), float(epsilon), Input(2)),
    )
    return Plan([Step(kernel, 0, shape[:-1].numel(), 16 * shape[-1], arguments)], inputs=3)


def normalize(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """RMS norm, in float32."""
    x, weight, plan = _floats(x), _floats(weight, "weight"), _normalizing(x.shape, weight.shape, epsilon)
    y = torch.empty_like(x)
    team.run(plan, x.data_ptr(), weight.data_ptr(), y.data_ptr())
    return y


def transposed(y: Tensor, w: Weights) -> Tensor:
    """`y @ w`, from a few rows of floats at a time."""
    rows, cols = w.shape
    x, step = y.new_zeros((*y.shape[:-1], cols), dtype=torch.float32), _FLOATS_AT_ONCE // cols + 1
    with torch.autocast("cpu", enabled=False):
        for first in range(0, rows, step):
            x += y[..., first : first + step].float() @ w.dequantize(slice(first, first + step))
    return x.to(y.dtype)


def embedding(ids: Tensor, w: Weights) -> Tensor:
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"ids must be int32 or int64, not {ids.dtype}")
    rows = ids.numpy()
    if (outside := rows[(rows < 0) | (rows >= w.shape[0])]).size:
        raise IndexError(f"the id {outside[0]} is outside a table of {w.shape[0]}")
    return w.dequantize(rows)


def experts(x: Tensor, chosen: Tensor, shares: Tensor, gate: Weights, up: Weights, down: Weights) -> Tensor:
    floats, shares, ids = _floats(x), _floats(shares, "weights"), check_experts(chosen.numpy(), gate.shape[0])
    key = x.shape, ids.shape, shares.shape, gate.key, up.key, down.key
    if (plan := gate.first.plans.get(key)) is None:
        _check_columns(x, gate)
        if ids.ndim == 0 or ids.shape != shares.shape or ids.shape[:-1] != x.shape[:-1]:
            raise ValueError(
                f"experts has shape {ids.shape} and weights {tuple(shares.shape)}, "
                f"but both must have a row for each token of x, which has shape {tuple(x.shape)}"
            )
        recording, stacks = Recording(), [Stack(w.matrix._stack, w.scales) for w in (gate, up, down)]
        record_mixture(recording, stacks, x.shape[:-1].numel(), ids.shape[-1], *map(Input, range(4)))
        plan = gate.first.remember(key, recording.plan(inputs=4))
    y = (floats.new_empty if ids.size else floats.new_zeros)((*x.shape[:-1], down.shape[1]))
    team.run(plan, floats.data_ptr(), address(ids), shares.data_ptr(), y.data_ptr())
    return y.to(x.dtype)
