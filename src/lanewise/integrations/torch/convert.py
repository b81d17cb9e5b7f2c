"""`quantize_`."""

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from lanewise.compiler.targets import choose_target
from lanewise.formats import Format
from lanewise.integrations.torch.modules import Experts
from lanewise.integrations.torch.replacing import has_experts, has_matrix, matrix_of, packed_like, replace
from lanewise.integrations.torch.weights import Weights
from lanewise.ops.matrix import Matrix
from lanewise.ops.quantize import check_quantizable_on_load, format_to_fit, quantize_in_pieces
from lanewise.runtime import thread_count

_ROUTERS = "gate", "router", "shared_expert_gate"


def quantize_[M: nn.Module](model: M, format: str = "Q8_0", *, skip: Collection[str] = ()) -> M:
    """Replaces a model's linear layers, embeddings and experts with packed ones, and returns it.

    The vocabulary's matrices, and those whose rows are not whole blocks of `format`, take Q8_0. Routers, and matrices
    whose rows are not whole blocks of that either, stay as they are. After an error the model is unchanged.

    Args:
        model: any module on the CPU.
        format: "Q8_0", "Q4_K" or "Q4_0".
        skip: names of modules to leave alone, with all that they contain.
    """
    wanted = check_quantizable_on_load(format)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if has_matrix(model) or has_experts(model):
        raise ValueError("a lone layer cannot be replaced in place: put it in a torch.nn.Sequential")
    left = _left_alone(model, [skip] if isinstance(skip, str) else skip)
    vocabulary = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    if hasattr(model, "get_output_embeddings") and (head := model.get_output_embeddings()):  # type: ignore[operator]
        vocabulary.add(head.weight)

    packed: dict[Tensor, Weights] = {}
    replacements: dict[nn.Module, nn.Module] = {}
    module: Any
    for name, module in model.named_modules():
        if has_matrix(module) and module.weight not in left:
            is_vocabulary = module.weight in vocabulary
            if weights := packed.get(module.weight) or _quantize(name, matrix_of(module), wanted, is_vocabulary):
                packed[module.weight], replacements[module] = weights, packed_like(module, weights)
        elif has_experts(module) and module.down_proj not in left:
            parts = *module.gate_up_proj.chunk(2, dim=1), module.down_proj
            gate, up, down = (_quantize(name, part, wanted) for part in parts)
            if gate and up and down:
                replacements[module] = Experts(gate, up, down)
    replace(model, replacements)
    return model


def _left_alone(model: nn.Module, skip: Collection[str]) -> set[Tensor]:
    """As parameters, so that a tied pair stays together."""
    modules = dict(model.named_modules(remove_duplicate=False))
    if unknown := [name for name in skip if name not in modules]:
        raise ValueError(f"skip names {unknown[0]!r}, but the model has no such module")
    mixtures = [module for module in modules.values() if hasattr(module, "experts")]
    routers = [child for module in mixtures for name, child in module.named_children() if name in _ROUTERS]
    return {parameter for module in [*map(modules.__getitem__, skip), *routers] for parameter in module.parameters()}


def _quantize(name: str, weight: Tensor, wanted: Format, is_vocabulary: bool = False) -> Weights | None:
    if not weight.is_cpu or not weight.is_floating_point():
        raise ValueError(f"{name} has {weight.dtype} weights on {weight.device}, and they must be floats on the CPU")
    if not weight.numel() or not (format := format_to_fit(wanted, weight.shape[-1], is_vocabulary)):
        return None
    flat, machine = weight.detach().reshape(-1, weight.shape[-1]), (choose_target(), thread_count(None))
    try:
        raw = quantize_in_pieces(lambda rows: flat[rows].float(), len(flat), flat.shape[1], format, *machine)
    except ValueError:
        raise ValueError(f"{name} has a weight that is not finite, or is too large for {format.name}") from None
    return Weights(Matrix(raw.reshape(*weight.shape[:-1], -1), format))
