"""The architectures, a file for each family."""

from lanewise.engine.models.architecture import Architecture
from lanewise.engine.models.deepseek2 import DEEPSEEK2
from lanewise.engine.models.encoders import ENCODERS
from lanewise.engine.models.gemma2 import GEMMA2
from lanewise.engine.models.gemma3 import GEMMA3
from lanewise.engine.models.gemma4 import GEMMA4
from lanewise.engine.models.gpt_oss import GPT_OSS
from lanewise.engine.models.granite import GRANITE, GRANITE_MOE
from lanewise.engine.models.hybrids import HYBRIDS
from lanewise.engine.models.llama import LLAMA
from lanewise.engine.models.mistral3 import MISTRAL3
from lanewise.engine.models.phi3 import PHI3
from lanewise.engine.models.qwen2 import QWEN2
from lanewise.engine.models.qwen3 import QWEN3, QWEN3_MOE
from lanewise.engine.models.smollm3 import SMOLLM3

_TRANSFORMERS = (
    LLAMA, MISTRAL3, SMOLLM3, QWEN2, QWEN3, QWEN3_MOE, GRANITE, GRANITE_MOE, GEMMA2, GEMMA3, GEMMA4, PHI3, GPT_OSS,
    DEEPSEEK2,
)  # fmt: skip
ARCHITECTURES = {each.name: each for each in (*_TRANSFORMERS, *HYBRIDS, *ENCODERS)}
MODEL_TYPES = {name: each for each in ARCHITECTURES.values() for name in each.model_types}

__all__ = ["ARCHITECTURES", "MODEL_TYPES", "Architecture"]
