"""The kernels on plain tensors. They take the tensors' addresses, which costs less than going through NumPy."""

from functools import lru_cache

import torch
from torch import Tensor

from lanewise.compiler.targets import choose_target
from lanewise.integrations.torch import team
from lanewise.integrations.torch.weights import Weights
from lanewise.kernels.rows import normalize as normalize_rows
from lanewise.ops.linear import find_projection
from lanewise.ops.moe import check_experts, find_mixture
from lanewise.ops.projection import Projection
from lanewise.runtime import Input, Plan, Step, address

_FLOATS_AT_ONCE = 1 << 22


def _floats(x: Tensor, name: str = "x") -> Tensor:
    if not x.is_cpu:
        raise ValueError(f"{name} is on {x.device}, but lanewise runs on the CPU")
    if x.dtype is not torch.float32:
        if x.dtype not in (torch.bfloat16, torch.float16):
            raise TypeError(f"{name} must be float32, bfloat16 or float16, not {x.dtype}")
        x = x.float()
    return x.contiguous().resolve_neg() if x.is_neg() else x.contiguous()


def _project(x: Tensor, projection: Projection) -> Tensor:
    floats = _floats(x)
    y = floats.new_empty(projection.shape)
    team.run(projection.plan, floats.data_ptr(), y.data_ptr())
    return y


def linear(x: Tensor, w: Weights, bias: Tensor | None, precision: str | None) -> Tensor:
    y = _project(x, find_projection(x.shape, w.first, None, w.first.all_rows, precision, 0, (w.scales[0], 1.0)))
    if bias is not None:
        y += bias
    return y if x.dtype is torch.float32 else y.to(x.dtype)


def swiglu(x: Tensor, gate: Weights, up: Weights) -> Tensor:
    scales = gate.scales[0], up.scales[0]
    y = _project(x, find_projection(x.shape, gate.first, up.first, gate.first.all_rows, None, 0, scales))
    return y if x.dtype is torch.float32 else y.to(x.dtype)


@lru_cache(maxsize=256)
def _normalizing(shape: torch.Size, weight_shape: torch.Size, epsilon: float) -> Plan:
    if len(weight_shape) != 1 or shape[-1:] != weight_shape:
        raise ValueError(f"x has shape {tuple(shape)}, but the norm's weight has {tuple(weight_shape)}")
    call = normalize_rows.bind(choose_target(), shape[-1], x=Input(0), weight=Input(1), epsilon=epsilon, out=Input(2))
    return Plan([Step(call, shape[:-1].numel(), 16 * shape[-1])], inputs=3)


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
    plan = find_mixture(x.shape, ids.shape, shares.shape, gate.stack, up.stack, down.stack)
    y = (floats.new_empty if ids.size else floats.new_zeros)((*x.shape[:-1], down.shape[1]))
    team.run(plan, floats.data_ptr(), address(ids), shares.data_ptr(), y.data_ptr())
    return y.to(x.dtype)
