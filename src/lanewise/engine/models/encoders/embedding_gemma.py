"""EmbeddingGemma: Gemma 3, with attention both ways."""

from dataclasses import replace

from lanewise.engine.layers import Rows, Scope
from lanewise.engine.models.encoders.bert import both_ways
from lanewise.engine.models.gemma3 import GEMMA3

_WINDOW = "attention.sliding_window"


def forward(model: Scope) -> Rows:
    # The files give a window's whole width. Attention takes how far it reaches, counting the token itself.
    reach = model.settings.count(_WINDOW) // 2 + 1
    model.settings = model.settings.replaced(_WINDOW, reach)
    return GEMMA3.forward(model)


BIDIRECTIONAL_GEMMA = replace(
    GEMMA3,
    name="gemma-embedding",
    forward=forward,
    fixed_in_gguf={"attention.causal": (False,)},
    fixed_in_config={},
    settings_from_gguf=both_ways,
    settings_from_config=both_ways,
)
# It claims no model_type, since a folder has Gemma 3's, and only a flag tells them apart.
EMBEDDING_GEMMA = replace(BIDIRECTIONAL_GEMMA, model_types={})
