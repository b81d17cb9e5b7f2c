"""How a model makes one row of a text, as its settings say. GGUF has a name only for `pooling_type`."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any, NamedTuple

from lanewise.engine.loading.settings import MAX_COUNT, Settings
from lanewise.files.errors import ModelFileError
from lanewise.files.stored import Stored

LANGUAGE_HEAD, RANKING_HEAD = "output.", "cls.output."
HAS_LOGITS = "has_logits"  # false for a folder that was saved without its output matrix
PROMPTS = "pooling.prompts"  # by name. A GGUF file has no dicts, so there each has a key under this one
DENSE_LAYERS = "dense_2", "dense_3"  # which follow the pooling, in this order
VERDICT_ARCHITECTURE = "qwen3"  # the one causal family whose rerankers' prompt is known


class PoolingType(IntEnum):
    """With GGUF's numbers."""

    NONE = 0
    MEAN = 1
    CLS = 2
    LAST = 3
    RANK = 4


class Pooling(NamedTuple):
    type: PoolingType
    normalizes: bool
    length: int  # the most tokens that it was meant to read
    lowercases: bool
    prompts: Mapping[str, str]  # by name
    default_prompt: str


def read_pooling(architecture: str, values: Mapping[str, Any], tensors: Mapping[str, Stored]) -> Pooling | None:
    """None for a model that only generates. A causal one can pool only its last token."""
    settings = Settings(values)
    type = PoolingType(settings.count("pooling_type", 0, least=0, most=max(PoolingType)))
    if settings.choice("attention.causal", True, False):
        if type is not PoolingType.LAST and (type, architecture) != (PoolingType.RANK, VERDICT_ARCHITECTURE):
            return None
    elif "cls.output.weight" in tensors:  # the converter gives a cross-encoder no pooling_type
        type = PoolingType.RANK
    by_key = {key.removeprefix(f"{PROMPTS}."): text for key, text in values.items() if key.startswith(f"{PROMPTS}.")}
    prompts = values.get(PROMPTS, by_key)
    if not isinstance(prompts, dict) or not all(isinstance(each, str) for each in prompts.values()):
        raise ModelFileError(f"its prompts are {prompts!r:.60}, and must be texts by name")
    return Pooling(
        type or PoolingType.MEAN,  # sentence-transformers' default
        normalizes=settings.choice("pooling.normalize", True, False),  # llama.cpp's default
        length=settings.count("pooling.max_seq_length", MAX_COUNT),
        lowercases=settings.choice("pooling.do_lower_case", False, True),
        prompts=prompts,
        default_prompt=prompts.get(settings.choice("pooling.default_prompt_name", "", *prompts), ""),
    )


def without_other_heads(
    tensors: Mapping[str, Stored], pooling: Pooling | None, settings: Settings
) -> dict[str, Stored]:
    """A file may have the last matrix for logits, or for scores, where the model gives none."""
    spare = [] if settings.choice("attention.causal", True, False) else [LANGUAGE_HEAD]
    if not pooling or pooling.type is not PoolingType.RANK:
        spare.append(RANKING_HEAD)
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(tuple(spare))}
