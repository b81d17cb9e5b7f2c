"""The settings that stretch rotary positions over a longer context."""

from lanewise.engine.decimals import logarithm
from lanewise.engine.layers.rope import Rope
from lanewise.engine.loading.settings import MAX_COUNT, Settings
from lanewise.engine.loading.weights import Weights
from lanewise.files.errors import ModelFileError

_SHORT_FACTORS, _LONG_FACTORS = "rope_factors_short.weight", "rope_factors_long.weight"
_MOST_PERIODS = 4096


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * logarithm(max(factor, 1))


def _stretch(settings: Settings) -> tuple[str, float, int]:
    """The kind of scaling, its factor, and the context before it."""
    kind = settings.choice("rope.scaling.type", "linear", "none", "yarn", "llama3", "longrope")
    factor = settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 1.0))
    context = settings.count("rope.scaling.original_context_length", 0, least=0)
    return kind, factor, context or settings.count("context_length")


def longest_context(settings: Settings) -> int:
    """Qwen's recipe for long texts adds YaRN, and leaves the stated context as it was."""
    kind, factor, context = _stretch(settings)
    stretched = int(factor * context) if kind == "yarn" else 0
    return min(max(settings.count("context_length"), stretched), MAX_COUNT)


def usual_context(settings: Settings, weights: Weights) -> int:
    """Where none is asked for. LongRoPE's long factors change every result, so they wait until they are needed."""
    longest = longest_context(settings)
    return min(_stretch(settings)[2], longest) if _LONG_FACTORS in weights else longest


def query_warming(settings: Settings) -> tuple[float, int]:
    """Llama 4's scaling of queries: its weight, and the positions in each of its periods. Both are 0 for none."""
    if not (weight := settings.number("attention.temperature_scale", 0.0)):
        return 0.0, 0
    least = longest_context(settings) // _MOST_PERIODS + 1
    return weight, settings.count("rope.scaling.original_context_length", least=least)


def frequency_divisors(weights: Weights, name: str, size: int) -> list[float]:
    if not ((divisors := weights.vector(name, size // 2)) > 0).all():
        raise ModelFileError(f"its tensor {name!r} has a factor that is not positive")
    return [float(each) for each in divisors]


def scaled_rope(settings: Settings, weights: Weights, size: int, used_context: int = 0) -> Rope:
    base = settings.number("rope.freq_base", 1e4)
    rope, (kind, factor, context) = Rope.plain(size, base), _stretch(settings)
    magnitude = settings.number("rope.scaling.attn_factor", 1.0)
    if "rope_freqs.weight" in weights:  # how a GGUF file has Llama 3's scaling
        rope = rope.slowed(frequency_divisors(weights, "rope_freqs.weight", size))
    if kind == "longrope" and _LONG_FACTORS not in weights:
        raise ModelFileError(f"its setting rope.scaling.type is 'longrope', and it lacks the tensor {_LONG_FACTORS!r}")
    if _LONG_FACTORS in weights:
        short, long = (frequency_divisors(weights, name, size) for name in (_SHORT_FACTORS, _LONG_FACTORS))
        rope = rope.slowed(long if used_context > context else short)
    if kind == "linear":
        rope = rope.linear(factor)
    elif kind == "llama3":
        low, high = (settings.number(f"rope.scaling.{end}_freq_factor") for end in ("low", "high"))
        rope = rope.llama3(factor, context, low, high)
    elif kind == "yarn":
        slow = settings.number("rope.scaling.yarn_beta_slow", 1)
        fast = settings.number("rope.scaling.yarn_beta_fast", 32)
        rope = rope.yarn(factor, context, base, slow, fast, settings.choice("rope.scaling.yarn_truncate", True, False))
        magnitude *= settings.number("rope.scaling.yarn_attn_factor", yarn_magnitude(factor))
    return Rope(rope.frequencies, magnitude)
