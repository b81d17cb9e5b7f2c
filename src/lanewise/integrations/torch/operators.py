"""`torch.ops.lanewise`: the products as custom operators, for autograd, `torch.compile` and tracers."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from lanewise.integrations.torch import products
from lanewise.integrations.torch.weights import Weights


def is_watched(x: Tensor) -> bool:
    """Whether anything must see a call as an operator. Otherwise the dispatcher costs more than a small product."""
    if torch.compiler.is_compiling():
        return True
    if forward_ad._current_level >= 0:  # a custom operator would drop the tangent
        raise NotImplementedError("lanewise's layers have no forward-mode derivative")
    return bool(
        type(x) not in (Tensor, torch.nn.Parameter)
        or (x.requires_grad and torch.is_grad_enabled())
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def _find(handle: Tensor, dimensions: int) -> Weights:
    if len((weights := Weights.of(handle)).shape) != dimensions:
        raise ValueError(f"this operator takes weights of {dimensions} dimensions, not of shape {weights.shape}")
    return weights


@torch.library.custom_op("lanewise::linear", mutates_args=())
def linear(x: Tensor, handle: Tensor, bias: Tensor | None, rows: int, precision: str | None) -> Tensor:
    return products.linear(x, _find(handle, 2), bias, precision)


@linear.register_fake
def _(x: Tensor, handle: Tensor, bias: Tensor | None, rows: int, precision: str | None) -> Tensor:
    return x.new_empty((*x.shape[:-1], rows))


@torch.library.custom_op("lanewise::transposed", mutates_args=())
def transposed(y: Tensor, handle: Tensor, cols: int) -> Tensor:
    return products.transposed(y, _find(handle, 2))


@transposed.register_fake
def _(y: Tensor, handle: Tensor, cols: int) -> Tensor:
    return y.new_empty((*y.shape[:-1], cols))


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.cols = inputs[0].shape[-1]


def _linear_gradient(ctx: Any, y: Tensor) -> tuple[Tensor | None, ...]:
    """That of `x @ w.T + bias`. The rounding of activations is passed straight through."""
    wanted = ctx.needs_input_grad
    x = transposed(y, *ctx.saved_tensors, ctx.cols) if wanted[0] else None
    return x, None, y.reshape(-1, y.shape[-1]).sum(0) if wanted[2] else None, None, None


linear.register_autograd(_linear_gradient, setup_context=_keep)


@torch.library.custom_op("lanewise::embedding", mutates_args=())
def embedding(ids: Tensor, handle: Tensor, cols: int) -> Tensor:
    return products.embedding(ids, _find(handle, 2))


@embedding.register_fake
def _(ids: Tensor, handle: Tensor, cols: int) -> Tensor:
    return ids.new_empty((*ids.shape, cols), dtype=torch.float32)


@torch.library.custom_op("lanewise::experts", mutates_args=())
def experts(x: Tensor, chosen: Tensor, shares: Tensor, gate: Tensor, up: Tensor, down: Tensor, rows: int) -> Tensor:
    return products.experts(x, chosen, shares, _find(gate, 3), _find(up, 3), _find(down, 3))


@experts.register_fake
def _(x: Tensor, chosen: Tensor, shares: Tensor, gate: Tensor, up: Tensor, down: Tensor, rows: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], rows))


def _no_gradient(ctx: Any, y: Tensor) -> None:
    raise NotImplementedError("lanewise's Experts have no gradient: run them under torch.no_grad()")


experts.register_autograd(_no_gradient)
