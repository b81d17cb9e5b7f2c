"""Scaled rotary positions. A GGUF file has some as a tensor of divisors, and implies YaRN's magnitude."""

from math import isclose

from lanewise.conversion.keys import inexpressible
from lanewise.engine.layers.rope import Rope
from lanewise.engine.layers.scaling import yarn_magnitude
from lanewise.engine.loading.checkpoint import Checkpoint, gguf_settings
from lanewise.engine.loading.settings import Settings
from lanewise.engine.models.architecture import Tensors, Values
from lanewise.engine.models.gemma4.forward import TURNING
from lanewise.files.stored import Stored

_KIND, _FACTOR = "rope.scaling.type", "rope.scaling.factor"
_ORIGINAL = "rope.scaling.original_context_length"
_MAGNITUDE, _MULTIPLIER = "rope.scaling.yarn_attn_factor", "rope.scaling.yarn_log_multiplier"
_LOW, _HIGH = "rope.scaling.low_freq_factor", "rope.scaling.high_freq_factor"
_IN_TENSORS = TURNING, _LOW, _HIGH, "rope.scaling.short_factor", "rope.scaling.long_factor"
_STANDSTILL = 1e30  # the divisor for a pair that does not turn


def head_size(checkpoint: Checkpoint, key: str = "attention.key_length") -> int:
    count = Settings(checkpoint.settings).count
    return count(key, count("embedding_length") // count("attention.head_count"))


def rotary_settings(checkpoint: Checkpoint) -> Values:
    """The changes, in which None removes a setting."""
    changes: Values = dict.fromkeys((*_IN_TENSORS, _MAGNITUDE))
    kind = checkpoint.settings.get(_KIND)
    if kind == "llama3":
        return changes | dict.fromkeys((_KIND, _FACTOR))
    return changes | (
        _yarn(checkpoint) if kind == "yarn" else {_MULTIPLIER: checkpoint.settings.get(_MULTIPLIER) or None}
    )


def _yarn(checkpoint: Checkpoint) -> Values:
    name, number = checkpoint.architecture.name, Settings(checkpoint.settings).number
    usual = yarn_magnitude(number(_FACTOR))
    wanted, multiplier = number(_MAGNITUDE, usual), number(_MULTIPLIER, 0.0)
    if name == "mistral3" and wanted < usual != 1:  # its readers divide by the magnitude that the multiplier gives
        multiplier = (usual / wanted - 1) / (usual - 1)
    implied = gguf_settings(name, {**checkpoint.settings, _MULTIPLIER: multiplier}).get(_MAGNITUDE, usual)
    if not isclose(implied, wanted, rel_tol=1e-6):
        raise inexpressible(_MAGNITUDE)
    return {_MULTIPLIER: multiplier or None}


def rotary_divisors(checkpoint: Checkpoint) -> Tensors:
    settings, is_gemma4 = Settings(checkpoint.settings), checkpoint.architecture.name == "gemma4"
    is_llama3 = checkpoint.settings.get(_KIND) == "llama3"
    if not is_llama3 and not is_gemma4:
        return {}
    size = settings.count("rope.dimension_count", head_size(checkpoint))
    scaled = plain = Rope.plain(size, settings.number("rope.freq_base", 1e4))
    if is_llama3:
        context = settings.count(_ORIGINAL, 0, least=0) or settings.count("context_length")
        scaled = plain.llama3(settings.number(_FACTOR), context, settings.number(_LOW), settings.number(_HIGH))
    divisors = [before / after for before, after in zip(plain.frequencies, scaled.frequencies, strict=True)]
    turning = divisors[: int(settings.number(TURNING, 1.0) * size // 2)]
    name = "rope_freqs.weight"
    return {name: Stored.of_floats(name, turning + [_STANDSTILL] * (len(divisors) - len(turning)))}
