"""SmolLM3. Some of its blocks have no rotary positions."""

from lanewise.engine.layers import NO_ROPE, Rows, Scope, attention, embed, mlp, rms_norm, unembed
from lanewise.engine.loading.settings import Settings
from lanewise.engine.models.architecture import COMMON_CONFIG, Architecture, Values, pairs_side_by_side

ROTATES, INTERVAL = "attention.rope_pattern", "attention.no_rope_interval"
_USUAL_INTERVAL = 4


def forward(model: Scope) -> Rows:
    x = embed(model)
    for block in model.blocks():
        model.hidden_states.append(x)
        rope = None if rotates(block.settings, block.index) else NO_ROPE
        x += attention(block, rms_norm(block, "attn_norm", x), interleaved=model.is_gguf, rope=rope, window=0)
        x += mlp(block, rms_norm(block, "ffn_norm", x))
    return unembed(model, rms_norm(model, "output_norm", x))


def rotates(settings: Settings, index: int) -> bool:
    by_interval = (index + 1) % settings.count(INTERVAL, _USUAL_INTERVAL) != 0
    return settings.count(ROTATES, by_interval, block=index, least=0, most=1) == 1


def _settings_from_config(config: Values) -> Values:
    flags = config["no_rope_layers"]  # which, for all its name, is 1 for those that do
    return {ROTATES: flags and flags[: config["num_hidden_layers"]], INTERVAL: config["no_rope_layer_interval"]}


_CONFIG = COMMON_CONFIG | {
    "hidden_size": 2048,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32_768,
    "rope_theta": 2e6,
    "no_rope_layers": None,
    "no_rope_layer_interval": _USUAL_INTERVAL,
    "tie_word_embeddings": True,
}

SMOLLM3 = Architecture(
    "smollm3",
    forward,
    {"smollm3": _CONFIG},
    fixed_in_config={"use_sliding_window": (False,)},
    settings_from_config=_settings_from_config,
    gguf_order=pairs_side_by_side,
)
