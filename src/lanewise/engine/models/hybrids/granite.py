"""Granite 4: Granite with Mamba-2 in most blocks, a shared expert, and as a rule no positions in its attention."""

from dataclasses import replace
from functools import partial

from lanewise.engine.layers import NO_ROPE, Rows, Scope
from lanewise.engine.layers.mamba import mamba
from lanewise.engine.loading.settings import Settings
from lanewise.engine.models import granite
from lanewise.engine.models.architecture import EXPERTS_CONFIG, Tensors, Values
from lanewise.engine.models.hybrids.common import (
    ATTENTION,
    KEY_HEADS,
    MAMBA,
    NO_LIMIT,
    attends,
    block_count,
    block_kinds,
    key_heads,
    mamba_names,
)
from lanewise.files.errors import ModelFileError


def _mixer(block: Scope, x: Rows) -> Rows:
    if not attends(block):
        return mamba(block, x)
    uses_rope = block.settings.choice(granite.USES_ROPE, True, False)
    return granite.scaled_attention(block, x, None if uses_rope else NO_ROPE)


def _settings_from_config(config: Values) -> Values:
    count, blocks = Settings(config).count, block_count(config)
    kinds = config["layer_types"] or config["layers_block_type"] or [MAMBA] * blocks
    heads, width = count("mamba_n_heads"), count("mamba_expand") * count("hidden_size")
    Settings(config).choice("mamba_d_head", "auto", width // heads)
    shared_size = count("shared_intermediate_size")
    return {
        KEY_HEADS: key_heads(config, block_kinds("layer_types", kinds, (ATTENTION, MAMBA), blocks)),
        granite.USES_ROPE: config["position_embedding_type"] == "rope",
        granite.SHARED_SIZE: shared_size,
        "feed_forward_length": config["intermediate_size"] if config["num_local_experts"] else shared_size,
        "ssm.conv_kernel": config["mamba_d_conv"],
        "ssm.state_size": config["mamba_d_state"],
        "ssm.group_count": config["mamba_n_groups"],
        "ssm.time_step_rank": heads,
        "ssm.inner_size": width,
    }


def _split_shared_layers(tensors: Tensors, settings: Settings) -> None:
    """In safetensors, one matrix has the gate's rows and then the up's. With no experts, it is the plain layer."""
    suffix = "_shexp" if settings.count("expert_count", 0, least=0) else ""
    for name in list(tensors):
        prefix, _, side = name.removesuffix(".weight").partition(".shared_")
        if side == "in":
            parts = dict(zip(("gate", "up"), tensors.pop(name).halves(), strict=True))
        else:
            parts = {"down": tensors.pop(name)} if side == "out" else {}
        for part, tensor in parts.items():
            if (other := tensors.setdefault(f"{prefix}.ffn_{part}{suffix}.weight", tensor)) is not tensor:
                raise ModelFileError(f"it has a tensor twice: as {other.name!r} and as {tensor.name!r}")


_CONFIG = {
    **granite.CONFIG,
    **EXPERTS_CONFIG,
    "shared_intermediate_size": 1024,
    "position_embedding_type": None,
    "layer_types": None,
    "layers_block_type": None,
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_head": "auto",
    "mamba_d_conv": 4,
    "mamba_expand": 2,
}

GRANITE_HYBRID = replace(
    granite.GRANITE_MOE,
    name="granitehybrid",
    forward=partial(granite.forward, mixer=_mixer),
    model_types={"granitemoehybrid": _CONFIG},
    fixed_in_config={"time_step_limit": NO_LIMIT},
    tensor_names={
        **granite.GRANITE_MOE.tensor_names,
        **mamba_names("mamba"),
        "shared_mlp.input_linear": "shared_in",
        "shared_mlp.output_linear": "shared_out",
    },
    settings_from_config=_settings_from_config,
    rearrange=_split_shared_layers,
)
