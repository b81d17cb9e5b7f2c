"""gpt-oss. Every other block has a window, each head has a sink, and everything has a bias."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from lanewise.engine.layers import Rows, Scope, attention, embed, mixture, rms_norm, sliding_window, unembed
from lanewise.engine.loading.filling import PLAIN_FLOATS, as_floats
from lanewise.engine.loading.settings import Settings
from lanewise.engine.models.architecture import Architecture, Tensors, Values
from lanewise.files.errors import ModelFileError
from lanewise.files.mapping import read
from lanewise.files.stored import Derived, Stored
from lanewise.kernels.elementary import SWIGLU_ALPHA, SWIGLU_LIMIT

_WINDOW_PERIOD = 2
_ALTERNATE = {"gate": slice(0, None, 2), "up": slice(1, None, 2)}  # rows, in safetensors
_PARTS = {"alternate": _ALTERNATE, "whole": {"down": slice(None)}}


def forward(model: Scope) -> Rows:
    x = embed(model)
    for block in model.blocks():
        model.hidden_states.append(x)
        window = sliding_window(block.settings, block.index, _WINDOW_PERIOD)
        x += attention(block, rms_norm(block, "attn_norm", x), window=window)
        x += mixture(block, rms_norm(block, "post_attention_norm", x), "clamped_swiglu")
    return unembed(model, rms_norm(model, "output_norm", x))


def _rearrange(tensors: Tensors, settings: Settings) -> None:
    for index in range(settings.count("block_count")):
        for stored, parts in _PARTS.items():
            for kind, tensor in _experts(tensors, f"blk.{index}.{stored}."):
                for part, rows in parts.items():
                    tensors[f"blk.{index}.ffn_{part}_exps.{kind}"] = _some_rows(tensor, rows)


def _experts(tensors: Tensors, prefix: str) -> Iterator[tuple[str, Stored]]:
    """Takes a stack's weights and biases out of `tensors`."""
    if (floats := tensors.pop(prefix + "transposed", None)) and len(floats.shape) == 3:
        yield "weight", floats.transposed()
    elif prefix + "blocks" in tensors and prefix + "scales" in tensors:
        yield "weight", _as_mxfp4(tensors.pop(prefix + "blocks"), tensors.pop(prefix + "scales"))
    if (bias := tensors.pop(prefix + "bias", None)) and len(bias.shape) == 2 and bias.format in PLAIN_FLOATS:
        yield "bias", bias


def _some_rows(stack: Stored, rows: slice) -> Stored:
    shape = (stack.shape[0], len(range(stack.shape[1])[rows]), *stack.shape[2:])
    if len(shape) == 2:  # biases
        return stack.derive(shape, lambda part: as_floats(part, stack.format)[:, rows], "F32")
    return stack.derive(shape, lambda part: part[rows])


def _as_mxfp4(blocks: Stored, scales: Stored) -> Stored:
    """In safetensors, neighbours share a byte. In GGUF, weights that are half a block apart do, after the scale."""
    if {blocks.format, scales.format} != {"U8"} or len(scales.shape) != 3 or 0 in scales.shape:
        raise ModelFileError(f"its tensors {blocks.name!r} and {scales.name!r} are not a stack of MXFP4")
    experts, rows, count = scales.shape
    codes = blocks.require_shape(experts, rows, count, 16).parts[0]

    def expert(index: int) -> NDArray[np.uint8]:
        low, high = np.split(read(codes[index]), 2, axis=-1)
        out = np.empty((rows, count, 17), np.uint8)
        out[..., 0] = read(scales.parts[index])
        out[..., 1::2] = low & 15 | high << 4
        out[..., 2::2] = low >> 4 | high & 0xF0
        return out.reshape(rows, -1)

    return Stored(blocks.name, "MXFP4", (experts, rows, 32 * count), Derived(experts, expert, codes[0]))


def _settings_from_gguf(_: Values) -> Values:
    """The published files do not say it, and llama.cpp does not do it."""
    return {"rope.scaling.yarn_truncate": False}


_CONFIG = {
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000.0,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
    "sliding_window": 128,
    "layer_types": None,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "tie_word_embeddings": False,
}
_KINDS = {"": "transposed", "_blocks": "blocks", "_scales": "scales", "_bias": "bias"}

GPT_OSS = Architecture(
    "gpt-oss",
    forward,
    {"gpt_oss": _CONFIG},
    fixed_in_config={"swiglu_alpha": (SWIGLU_ALPHA,), "swiglu_limit": (SWIGLU_LIMIT,)},
    tensor_names={
        "post_attention_layernorm": "post_attention_norm",
        "self_attn.sinks": "attn_sinks",
        "mlp.router": "ffn_gate_inp",
        **{f"mlp.experts.gate_up_proj{ending}": f"alternate.{kind}" for ending, kind in _KINDS.items()},
        **{f"mlp.experts.down_proj{ending}": f"whole.{kind}" for ending, kind in _KINDS.items()},
    },
    settings_from_gguf=_settings_from_gguf,
    rearrange=_rearrange,
    window_period=_WINDOW_PERIOD,
)
