"""Mistral 3's text model, and Ministral 3. They are Llamas whose queries grow with their positions."""

from lanewise.engine.layers.scaling import yarn_magnitude
from lanewise.engine.loading.settings import Settings
from lanewise.engine.models import llama
from lanewise.engine.models.architecture import Architecture, Values, pairs_side_by_side

_OLLAMA_KEYS = {
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling_beta": "attention.temperature_scale",
}


def _settings_from_gguf(settings: Values) -> Values:
    """Here the multiplier is transformers' `mscale_all_dim`. Only Ollama's files give its `mscale`."""
    renamed = {key: settings[own] for own, key in _OLLAMA_KEYS.items() if own in settings}
    number = Settings(renamed | settings).number
    if weight := number("rope.scaling.yarn_log_multiplier", 0.0):
        factor = number("rope.scaling.factor", 1.0)
        above = yarn_magnitude(factor, number("rope.scaling.mscale", 1.0))
        renamed["rope.scaling.yarn_attn_factor"] = above / yarn_magnitude(factor, weight)
    return renamed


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
