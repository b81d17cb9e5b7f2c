"""BERT, RoBERTa and XLM-RoBERTa: learned positions, attention both ways, and a layer norm after each residual."""

import re

from lanewise.engine.layers import NO_ROPE, Rows, Scope, attention, embed, mlp
from lanewise.engine.layers.embedding import add_positions, add_types
from lanewise.engine.layers.norm import layer_norm
from lanewise.engine.loading.settings import Settings
from lanewise.engine.models.architecture import Architecture, Tensors, Values

_FOR_TRAINING = re.compile(r"(lm_head|cls\.predictions|cls\.seq_relationship)\..*|.*\.(position_ids|token_type_ids)")
_POOLER = "cls.weight", "cls.bias"
BOTH_WAYS: Values = {"attention.causal": False}


def forward(model: Scope) -> Rows:
    x = add_positions(model, add_types(model, embed(model)))
    x = layer_norm(model, "token_embd_norm", x)
    for block in model.blocks():
        model.hidden_states.append(x)
        x = layer_norm(block, "attn_output_norm", x + attention(block, x, rope=NO_ROPE))
        x = layer_norm(block, "layer_output_norm", x + mlp(block, x, "gelu_erf"))
    model.hidden_states.append(x)
    return x


def both_ways(_: Values) -> Values:
    return BOTH_WAYS


def drop_spare_heads(tensors: Tensors, _: Settings) -> None:
    """Drops what was only for pretraining. Most models save a pooler, and only a classifier reads it."""
    spare = () if "cls.output.weight" in tensors else _POOLER
    for name in [name for name in tensors if name in spare or _FOR_TRAINING.fullmatch(name)]:
        del tensors[name]


def _settings(config: Values) -> Values:
    settings = BOTH_WAYS | {"attention.layer_norm_epsilon": config["layer_norm_eps"]}
    if "pad_token_id" not in config:
        return settings
    # RoBERTa numbers its positions from just after the padding token's id, and gives both of a pair's texts one type.
    given = Settings(config)
    offset = given.count("pad_token_id", least=0) + 1
    context = given.count("max_position_embeddings") - offset
    return settings | {"position_offset": offset, "context_length": context, "has_token_types": False}


CONFIG: Values = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "max_position_embeddings": 512,
    "layer_norm_eps": 1e-12,
    "tie_word_embeddings": True,
}
_ROBERTA = CONFIG | {"pad_token_id": 1}
EMBEDDING_NAMES = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "token_embd_norm",
}
_NAMES = EMBEDDING_NAMES | {
    "embeddings.position_embeddings": "position_embd",
    **{f"attention.self.{part}": f"attn_{part[0]}" for part in ("query", "key", "value")},
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
    "pooler.dense": "cls",
    "classifier": "cls.output",
    "classifier.dense": "cls",
    "classifier.out_proj": "cls.output",
}
_OLDEST_NAMES = {
    f"{module}.{old}": f"{name}.{new}"
    for module, name in _NAMES.items()
    for old, new in (("gamma", "weight"), ("beta", "bias"))
    if module.endswith("LayerNorm")
}

BERT = Architecture(
    "bert",
    forward,
    {"bert": CONFIG, "roberta": _ROBERTA, "xlm-roberta": _ROBERTA},
    fixed_in_gguf={"attention.causal": (False,)},
    fixed_in_config={"position_embedding_type": ("absolute",), "is_decoder": (False,)},
    tensor_names=_NAMES | _OLDEST_NAMES,
    settings_from_gguf=both_ways,
    settings_from_config=_settings,
    rearrange=drop_spare_heads,
    activation="gelu_erf",
)
