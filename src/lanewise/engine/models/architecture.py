"""`Architecture`: a `forward` function, and how to read the files of the models that have it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lanewise.engine.layers import Rows, Scope
from lanewise.engine.loading.settings import Settings
from lanewise.files.stored import Stored

Values = dict[str, Any]
Tensors = dict[str, Stored]

COMMON_CONFIG: Values = {
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "tie_word_embeddings": False,
}
EXPERTS_CONFIG: Values = {"num_local_experts": 8, "num_experts_per_tok": 2}
FIXED_IN_GGUF: dict[str, Sequence[Any]] = {
    "attention.causal": (True,),
    "expert_group_count": (0, 1),
    "nextn_predict_layers": (0,),
}


def _no_more(_: Values) -> Values:
    return {}


def _as_they_are(tensors: Tensors, settings: Settings) -> None:
    pass


class Order(NamedTuple):
    """A matrix in a GGUF file is `in_safetensors.take(indices, axis)`."""

    indices: NDArray[np.intp]
    axis: int = 0


def in_order(settings: Settings, block: int, name: str, shape: tuple[int, ...]) -> None:
    pass


def pairs_side_by_side(settings: Settings, block: int, name: str, shape: tuple[int, ...]) -> Order | None:
    """The `gguf_order` of the families whose rotary pairs are neighbours there, and halves of a head in safetensors."""
    if name not in ("attn_q", "attn_k"):
        return None
    queries = settings.count("attention.head_count", block=block)
    size = settings.count("attention.key_length", settings.count("embedding_length") // queries)
    if size < 2 or size % 2 or shape[0] % size:
        return None  # the model is about to be refused
    return Order(np.arange(shape[0]).reshape(-1, 2, size // 2).transpose(0, 2, 1).ravel())


@dataclass(frozen=True)
class Architecture:
    name: str  # in a GGUF file
    forward: Callable[[Scope], Rows]
    # Each `model_type` of a config.json, with the settings that transformers reads for it, and their defaults.
    model_types: dict[str, Values]
    # The settings that llama.cpp reads and `forward` does not, with the values that make no difference.
    fixed_in_gguf: Mapping[str, Sequence[Any]] = field(default_factory=FIXED_IN_GGUF.copy)
    fixed_in_config: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # likewise, for transformers
    tensor_names: dict[str, str] = field(default_factory=dict)  # in safetensors, besides the common ones
    settings_from_gguf: Callable[[Values], Values] = _no_more  # those that some converter leaves out, or renames
    # Those that are more than a renaming. It also gets the rotary parameters, as "rope".
    settings_from_config: Callable[[Values], Values] = _no_more
    own_rope_types: tuple[str, ...] = ()  # which `settings_from_config` reads
    # How the converter reorders a block's matrix of this name and shape, so that an adapter can follow.
    gguf_order: Callable[[Settings, int, str, tuple[int, ...]], Order | None] = in_order
    # Cuts up or converts, in place, the tensors that some file has in another form than `forward` takes.
    rearrange: Callable[[Tensors, Settings], None] = _as_they_are
    activation: str = "silu"
    activation_in_config: str = "hidden_act"
    predicts_further: bool = False  # whether `forward` takes a block for multi-token prediction
    window_period: int = 0  # where the settings give none
