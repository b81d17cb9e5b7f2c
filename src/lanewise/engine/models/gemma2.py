"""Gemma 2. Every other block has a sliding window, and scores have a soft cap."""

from dataclasses import replace
from functools import partial

from lanewise.engine.layers import Rows, Scope, attention, sliding_window
from lanewise.engine.models.architecture import Values
from lanewise.engine.models.gemma3 import GEMMA3, SHARED_CONFIG, score_scale, with_attention

_WINDOW_PERIOD = 2
BLOCKS_IN_27B = 46
_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}


def _attention(block: Scope, x: Rows) -> Rows:
    window = sliding_window(block.settings, block.index, _WINDOW_PERIOD)
    cap = block.settings.number("attn_logit_softcapping", 0.0)
    return attention(block, x, scale=score_scale(block, BLOCKS_IN_27B), window=window, cap=cap)


def _what_the_first_files_lack(_: Values) -> Values:
    return _CAPS | {"attention.sliding_window": 4096}


_CONFIG = SHARED_CONFIG | {"max_position_embeddings": 8192, "rope_theta": 1e4}

GEMMA2 = replace(
    GEMMA3,
    name="gemma2",
    forward=partial(with_attention, _attention),
    model_types={"gemma2": _CONFIG | _CAPS},
    settings_from_gguf=_what_the_first_files_lack,
    window_period=_WINDOW_PERIOD,
)
