"""Phi-3, Phi-3.5 and Phi-4. Their matrices come fused, and the long ones have two sets of rotary factors."""

from math import sqrt

from lanewise.engine.decimals import logarithm
from lanewise.engine.layers import Rows, Scope, attention, embed, mlp, partial_rope, rms_norm, unembed
from lanewise.engine.loading.settings import Settings
from lanewise.engine.models.architecture import COMMON_CONFIG, Architecture, Tensors, Values
from lanewise.files.stored import Stored

_LENGTHS = "short", "long"
_LONGROPE = "longrope", "su", "yarn"  # older configs have the last two names for it
_ORIGINAL = "original_max_position_embeddings"


def forward(model: Scope) -> Rows:
    x, rope = embed(model), partial_rope(model)
    for block in model.blocks():
        model.hidden_states.append(x)
        x += attention(block, rms_norm(block, "attn_norm", x), rope=rope)
        x += mlp(block, rms_norm(block, "ffn_norm", x))
    return unembed(model, rms_norm(model, "output_norm", x))


def _rearrange(tensors: Tensors, settings: Settings) -> None:
    for name, fused in list(tensors.items()):
        gate = name.replace(".ffn_up.", ".ffn_gate.")
        if name.endswith(".ffn_up.weight") and gate not in tensors:
            tensors[gate], tensors[name] = fused.halves()
    for length in _LENGTHS:
        if (key := f"rope.scaling.{length}_factor") in settings:
            tensors[f"rope_factors_{length}.weight"] = Stored.of_floats(f"{length}_factor", settings.numbers(key))


def _settings_from_config(config: Values) -> Values:
    rope = {name: value for name, value in config["rope"].items() if value is not None}
    if rope.get("rope_type", rope.get("type")) not in _LONGROPE:
        return {}
    given = Settings(config | rope)
    original = given.count(_ORIGINAL, least=2)
    factor = given.number("factor", given.count("max_position_embeddings") / original)
    usual_magnitude = sqrt(1 + logarithm(max(factor, 1)) / logarithm(original))
    return {f"rope.scaling.{length}_factor": given.numbers(f"{length}_factor") for length in _LENGTHS} | {
        "rope.scaling.original_context_length": original,
        "rope.scaling.attn_factor": given.number("attention_factor", usual_magnitude),
    }


_CONFIG = COMMON_CONFIG | {
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "max_position_embeddings": 4096,
    _ORIGINAL: 4096,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 1.0,
    "sliding_window": None,
}

PHI3 = Architecture(
    "phi3",
    forward,
    {"phi3": _CONFIG},
    tensor_names={"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"},
    settings_from_config=_settings_from_config,
    own_rope_types=_LONGROPE,
    rearrange=_rearrange,
)
