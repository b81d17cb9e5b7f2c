"""Gemma 3's text model: mostly sliding windows, a norm after each part as well as before, and GELU."""

from collections.abc import Callable
from functools import partial
from math import sqrt

from lanewise.engine.layers import (
    Rope,
    Rows,
    Scope,
    attention,
    attention_heads,
    embed,
    head_norms,
    mlp,
    rms_norm,
    sliding_window,
    unembed,
)
from lanewise.engine.loading.settings import Settings
from lanewise.engine.models.architecture import Architecture, Values

_WINDOW_PERIOD = 6
_EPSILON = "attention.layer_norm_rms_epsilon"
_STRETCHED_CONTEXT = 131_072  # of the sizes from 4B up, which all have linear scaling by 8
BLOCKS_IN_27B = 62


def forward(model: Scope) -> Rows:
    return with_attention(_attention, model)


def with_attention(attend: Callable[[Scope, Rows], Rows], model: Scope) -> Rows:
    """Gemma 2 differs only in that."""
    norm = partial(rms_norm, plus_one=True)
    x = embed(model, scale=sqrt(model.size))
    for block in model.blocks():
        model.hidden_states.append(x)
        x += norm(block, "post_attention_norm", attend(block, norm(block, "attn_norm", x)))
        x += norm(block, "post_ffw_norm", mlp(block, norm(block, "ffn_norm", x), "gelu"))
    return unembed(model, norm(model, "output_norm", x), cap=model.settings.number("final_logit_softcapping", 0.0))


def _attention(block: Scope, x: Rows) -> Rows:
    settings, heads = block.settings, attention_heads(block)
    scale = score_scale(block, BLOCKS_IN_27B)
    window = sliding_window(settings, block.index, _WINDOW_PERIOD)
    rope = Rope.plain(heads.size, settings.number("rope.freq_base_swa", 1e4)) if window else None
    return attention(block, x, scale=scale, norms=head_norms(block, plus_one=True), rope=rope, window=window)


def score_scale(block: Scope, blocks_in_27b: int) -> float:
    """That is the one size whose scores are not scaled by the head's size, which its GGUF file does not say."""
    heads = attention_heads(block)
    usual_scalar = block.size / heads.queries if block.block_count == blocks_in_27b else heads.size
    return 1 / sqrt(block.settings.number("attention.query_scalar", usual_scalar))


def _as_ollama_means_them(settings: Values) -> Values:
    """Ollama's files leave out what all of Google's models have in common, and name the bases in their own way."""
    if _EPSILON in settings and "rope.local.freq_base" not in settings and "rope.global.freq_base" not in settings:
        return {}
    is_stretched = Settings(settings).count("context_length") >= _STRETCHED_CONTEXT
    return {
        _EPSILON: 1e-6,
        "rope.freq_base": settings.get("rope.global.freq_base", 1e6),
        "rope.freq_base_swa": settings.get("rope.local.freq_base", 1e4),
        "rope.scaling.factor": 8.0 if is_stretched else 1.0,
    }


SHARED_CONFIG = {  # with Gemma 2
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "rms_norm_eps": 1e-6,
    "sliding_window": 4096,
    "layer_types": None,
    "tie_word_embeddings": True,
}
_CONFIG = SHARED_CONFIG | {
    "max_position_embeddings": 131_072,
    "final_logit_softcapping": None,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "sliding_window_pattern": 6,
}

GEMMA3 = Architecture(
    "gemma3",
    forward,
    {"gemma3": _CONFIG, "gemma3_text": _CONFIG},
    fixed_in_config={"use_bidirectional_attention": (False,)},
    tensor_names={
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    },
    settings_from_gguf=_as_ollama_means_them,
    activation="gelu",
    activation_in_config="hidden_activation",
    window_period=_WINDOW_PERIOD,
)
