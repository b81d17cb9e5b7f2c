"""The settings that stretch rotary positions over a longer context."""

from lanewise.engine.decimals import logarithm
from lanewise.engine.layers.rope import Rope
from lanewise.engine.settings import Settings
from lanewise.engine.weights import Weights
from lanewise.files.errors import ModelFileError


def scaled_rope(settings: Settings, weights: Weights, size: int, base: float) -> Rope:
    rope, kind = Rope.plain(size, base), settings.choice("rope.scaling.type", "linear", "none", "yarn", "llama3")
    factor = settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 1.0))
    context = settings.count("rope.scaling.original_context_length", settings.count("context_length"))
    magnitude = settings.number("rope.scaling.attn_factor", 1.0)
    if "rope_freqs.weight" in weights:  # how a GGUF file has Llama 3's scaling
        if not ((divisors := weights.vector("rope_freqs.weight", size // 2)) > 0).all():
            raise ModelFileError("its tensor 'rope_freqs.weight' has a factor that is not positive")
        rope = rope.slowed(divisors.tolist())
    if kind == "linear":
        rope = rope.linear(factor)
    elif kind == "llama3":
        low, high = (settings.number(f"rope.scaling.{end}_freq_factor") for end in ("low", "high"))
        rope = rope.llama3(factor, context, low, high)
    elif kind == "yarn":
        settings.choice("rope.scaling.yarn_ext_factor", 1, -1)
        slow = settings.number("rope.scaling.yarn_beta_slow", 1)
        fast = settings.number("rope.scaling.yarn_beta_fast", 32)
        rope = rope.yarn(factor, context, base, slow, fast, settings.choice("rope.scaling.yarn_truncate", True, False))
        magnitude *= settings.number("rope.scaling.yarn_attn_factor", 1 + 0.1 * logarithm(max(factor, 1)))
    return Rope(rope.frequencies, magnitude)
