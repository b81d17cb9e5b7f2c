"""Mistral 3's text model, and Ministral 3. They are Llamas whose queries grow with their positions."""

from lanewise.engine.layers.scaling import yarn_magnitude
from lanewise.engine.loading.settings import Settings
from lanewise.engine.models import llama
from lanewise.engine.models.architecture import Architecture, Values, pairs_side_by_side


def _settings_from_gguf(settings: Values) -> Values:
    """Here the multiplier is transformers' `mscale_all_dim`, and its `mscale` is taken to be 1."""
    number = Settings(settings).number
    if not (weight := number("rope.scaling.yarn_log_multiplier", 0.0)):
        return {}
    factor = number("rope.scaling.factor", 1.0)
    return {"rope.scaling.yarn_attn_factor": yarn_magnitude(factor) / yarn_magnitude(factor, weight)}


def _settings_from_config(config: Values) -> Values:
    return {
        "attention.temperature_scale": config["rope"].get("llama_4_scaling_beta"),
        "rope.scaling.original_context_length": config["rope"].get("original_max_position_embeddings"),
    }


_CONFIG = llama.MISTRAL_CONFIG | {
    "num_hidden_layers": 34,
    "head_dim": 128,
    "max_position_embeddings": 262_144,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16_384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}

MISTRAL3 = Architecture(
    "mistral3",
    llama.forward,
    {"ministral3": _CONFIG},
    settings_from_gguf=_settings_from_gguf,
    settings_from_config=_settings_from_config,
    gguf_order=pairs_side_by_side,
)
