"""The architectures, a file for each family."""

from lanewise.engine.models.architecture import Architecture
from lanewise.engine.models.encoders import ENCODERS
from lanewise.engine.models.gemma3 import GEMMA3
from lanewise.engine.models.granite import GRANITE, GRANITE_MOE
from lanewise.engine.models.hybrids import HYBRIDS
from lanewise.engine.models.llama import LLAMA
from lanewise.engine.models.qwen2 import QWEN2
from lanewise.engine.models.qwen3 import QWEN3, QWEN3_MOE

_TRANSFORMERS = LLAMA, QWEN2, QWEN3, QWEN3_MOE, GRANITE, GRANITE_MOE, GEMMA3
ARCHITECTURES = {each.name: each for each in (*_TRANSFORMERS, *HYBRIDS, *ENCODERS)}
MODEL_TYPES = {name: each for each in ARCHITECTURES.values() for name in each.model_types}

__all__ = ["ARCHITECTURES", "MODEL_TYPES", "Architecture"]
