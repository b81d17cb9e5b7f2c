"""One kernel call in place of several PyTorch operations, for the two modules where those cost generation most.

Each keeps the original's members, and does what the original does whenever a call is more than plain inference.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from lanewise.integrations.torch import products
from lanewise.integrations.torch.modules import Linear
from lanewise.integrations.torch.operators import is_watched
from lanewise.integrations.torch.replacing import is_silu

# By name, since other families' classes look the same and compute something else.
_FAMILIES = "Llama", "Mistral", "Mixtral", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe", "Granite", "GraniteMoe"


class RMSNorm(nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        self.weight, self.variance_epsilon = original.weight, original.variance_epsilon

    def forward(self, x: Tensor) -> Tensor:
        weight: Tensor = self.weight
        if is_watched(x) or is_watched(weight) or not x.dtype is weight.dtype is torch.float32:
            return weight * torch.rms_norm(x.float(), weight.shape, eps=self.variance_epsilon).to(x.dtype)
        return products.normalize(x, weight, self.variance_epsilon)


class SwiGLU(nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = original.gate_proj, original.up_proj, original.down_proj

    def forward(self, x: Tensor) -> Any:
        gate, up = self.gate_proj, self.up_proj
        if is_watched(x) or not (_is_bare(gate) and _is_bare(up)):
            return self.down_proj(nn.functional.silu(gate(x)) * up(x))
        return self.down_proj(products.swiglu(x, gate.packed["weight"], up.packed["weight"]))


def _is_bare(layer: nn.Module) -> bool:
    """Whether calling it is only a product. An adapter or a hook must still be called."""
    return (
        type(layer) is Linear
        and (layer.bias is None and layer.precision is None and layer.columns is None)
        and not (layer._forward_hooks or layer._forward_pre_hooks)
        and not (every_module._global_forward_hooks or every_module._global_forward_pre_hooks)
    )


def fuse(model: nn.Module) -> None:
    for name, module in list(model.named_modules()):
        kind = type(module).__name__
        if kind in (f"{family}RMSNorm" for family in _FAMILIES):
            model.set_submodule(name, RMSNorm(module))
        elif kind in (f"{family}MLP" for family in _FAMILIES) and is_silu(module.act_fn):
            model.set_submodule(name, SwiGLU(module))
