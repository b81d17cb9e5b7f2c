"""Gemma 2. Every other block has a sliding window, and scores have a soft cap."""

from dataclasses import replace
from functools import partial

from lanewise.engine.layers import Rows, Scope, attention, sliding_window
from lanewise.engine.models.architecture import Values
from lanewise.engine.models.gemma3 import GEMMA3, score_scale, with_attention

_WINDOW_PERIOD = 2
_BLOCKS_IN_27B = 46
_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}


def _attention(block: Scope, x: Rows) -> Rows:
    window = sliding_window(block.settings, block.index, _WINDOW_PERIOD)
    cap = block.settings.number("attn_logit_softcapping", 0.0)
    return attention(block, x, scale=score_scale(block, _BLOCKS_IN_27B), window=window, cap=cap)


def _what_the_first_files_lack(_: Values) -> Values:
    return _CAPS | {"attention.sliding_window": 4096}


_CONFIG = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "query_pre_attn_scalar": 256,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "sliding_window": 4096,
    "layer_types": None,
    "tie_word_embeddings": True,
}

GEMMA2 = replace(
    GEMMA3,
    name="gemma2",
    forward=partial(with_attention, _attention),
    model_types={"gemma2": _CONFIG | _CAPS},
    settings_from_gguf=_what_the_first_files_lack,
    window_period=_WINDOW_PERIOD,
)
