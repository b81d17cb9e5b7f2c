"""Gemma 4's text model, dense or with experts."""

from lanewise.engine.models.architecture import Architecture
from lanewise.engine.models.gemma4.files import CONFIG, TENSOR_NAMES, UNIFIED_CONFIG, rearrange, settings_from_config
from lanewise.engine.models.gemma4.forward import forward

GEMMA4 = Architecture(
    "gemma4",
    forward,
    {"gemma4": CONFIG, "gemma4_text": CONFIG, "gemma4_unified": UNIFIED_CONFIG, "gemma4_unified_text": UNIFIED_CONFIG},
    fixed_in_config={"use_bidirectional_attention": ("vision",)},
    tensor_names=TENSOR_NAMES,
    settings_from_config=settings_from_config,
    own_rope_types=("proportional",),
    rearrange=rearrange,
    activation="gelu",
    activation_in_config="hidden_activation",
)
