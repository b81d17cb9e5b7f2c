"""PyTorch modules over packed weights, and transformers models made of them."""

from lanewise.integrations.extras import needing

with needing("torch"):
    from lanewise.integrations.torch.convert import quantize_
    from lanewise.integrations.torch.loading import from_gguf
    from lanewise.integrations.torch.modules import Embedding, Experts, Linear

__all__ = ["Embedding", "Experts", "Linear", "from_gguf", "quantize_"]
