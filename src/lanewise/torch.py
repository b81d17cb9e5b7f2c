"""lanewise in PyTorch. It needs the `torch` extra."""

from lanewise.integrations.torch import Embedding, Experts, Linear, from_gguf, quantize_

__all__ = ["Embedding", "Experts", "Linear", "from_gguf", "quantize_"]
