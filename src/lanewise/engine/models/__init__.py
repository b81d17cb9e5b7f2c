"""The architectures, a file for each. Most are Llama with a few changes."""

from lanewise.engine.models.gemma3 import Gemma3
from lanewise.engine.models.granite import Granite
from lanewise.engine.models.granitemoe import GraniteMoe
from lanewise.engine.models.llama import Llama
from lanewise.engine.models.qwen2 import Qwen2
from lanewise.engine.models.qwen3 import Qwen3
from lanewise.engine.models.qwen3moe import Qwen3Moe

ARCHITECTURES: dict[str, type[Llama]] = {
    each.name: each for each in (Llama, Qwen2, Qwen3, Qwen3Moe, Granite, GraniteMoe, Gemma3)
}
MODEL_TYPES: dict[str, type[Llama]] = {name: each for each in ARCHITECTURES.values() for name in each.model_types}

__all__ = ["ARCHITECTURES", "MODEL_TYPES", "Llama"]
