"""Which of a model's modules have a packed equal, and the swap itself."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.activations import SiLUActivation
from transformers.integrations.moe import _default_apply_gate
from transformers.pytorch_utils import Conv1D

from lanewise.integrations.torch.modules import Embedding, Linear
from lanewise.integrations.torch.weights import Weights

_PLAIN_EXPERTS = {
    "has_gate": True,
    "is_concatenated": True,
    "is_transposed": False,
    "has_bias": False,
    "has_post_expert_norm": False,
}


def _is_scaled_table(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) and hasattr(module, "scalar_embed_scale")


def has_matrix(module: nn.Module) -> bool:
    """Subclasses are left alone unless they are known, since they may compute something else."""
    if isinstance(module, nn.Embedding):
        return module.max_norm is None and (type(module) is nn.Embedding or _is_scaled_table(module))
    return type(module) in (nn.Linear, Conv1D) or type(module).__name__ == "FalconLinear"


def is_silu(activation: object) -> bool:
    return isinstance(activation, nn.SiLU | SiLUActivation)


def has_experts(module: nn.Module) -> bool:
    """Whether it is a layer of transformers' experts that computes what `Experts` does."""
    return (
        all(getattr(module, name, None) is value for name, value in _PLAIN_EXPERTS.items())
        and getattr(type(module), "_apply_gate", None) is _default_apply_gate
        and is_silu(getattr(module, "act_fn", None))
    )


def matrix_of(module: Any) -> Any:
    """`[rows, cols]`."""
    return module.weight.T if isinstance(module, Conv1D) else module.weight


def packed_like(module: Any, weights: Weights) -> Linear | Embedding:
    new: Linear | Embedding
    if isinstance(module, nn.Embedding):
        new = Embedding(weights, getattr(module, "scalar_embed_scale", 1.0))
    else:
        new = Linear(weights, module.bias)
    new.like = new.like.to(module.weight.dtype)
    return new


def replace(model: nn.Module, replacements: dict[nn.Module, nn.Module]) -> None:
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module in replacements:
            model.set_submodule(name, replacements[module].train(module.training))
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and replacements:
            # Packed modules are tied by sharing their `Weights`, which transformers cannot see.
            vars(module).update(_tied_weights_keys={}, all_tied_weights_keys={}, save_pretrained=_refuse_to_save)


def _refuse_to_save(*_: Any, **__: Any) -> None:
    raise NotImplementedError("transformers could not load packed weights back: use torch.save, or keep the GGUF file")
