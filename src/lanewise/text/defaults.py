"""How a model's publisher says to sample from it, under the names of `generate`'s options."""

from collections.abc import Mapping
from typing import Any

from lanewise.files.errors import ModelFileError

_IN_GGUF = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_IN_TRANSFORMERS = {"temperature": 1.0, "top_k": 50}  # where a file does not say


def sampling_from_config(config: Mapping[str, Any]) -> dict[str, Any]:
    if not config.get("do_sample"):  # transformers penalises repeats even when it takes the likeliest token
        return _given({"repetition_penalty": config.get("repetition_penalty")})
    return _IN_TRANSFORMERS | _given({name: config.get(name) for name in _IN_GGUF})


def sampling_from_gguf(metadata: Mapping[str, Any]) -> dict[str, Any]:
    stored = _given({name: metadata.get(f"general.sampling.{key}") for name, key in _IN_GGUF.items()})
    sampling = {name: _as_written(value) for name, value in stored.items()}
    if metadata.get("general.sampling.penalty_last_n") == 0:
        sampling.pop("repetition_penalty", None)
    if sampling.keys() & {"top_k", "top_p", "min_p"}:  # the converter leaves out a temperature that was left at 1
        sampling.setdefault("temperature", 1.0)
    return sampling


def sampling_to_gguf(sampling: Mapping[str, Any]) -> dict[str, Any]:
    return {f"general.sampling.{_IN_GGUF[name]}": value for name, value in sampling.items()}


def _given(sampling: dict[str, Any]) -> dict[str, Any]:
    no_limit = {"top_k": 0} if sampling.get("top_k") == -1 else {}
    return {name: value for name, value in sampling.items() if value is not None} | no_limit


def _as_written(value: Any) -> Any:
    """A float32 of 0.6 as 0.6, so that a GGUF file draws just as its folder does."""
    return float(f"{value:.6g}") if isinstance(value, float) else value


def suppressed_tokens(stored: Any) -> list[int]:
    """Those that the model is never to generate."""
    if not isinstance(stored, list | None) or not all(type(token) is int for token in stored or ()):
        raise ModelFileError(f"its suppress_tokens is {stored!r:.60}, and must be a list of token ids")
    return stored or []
