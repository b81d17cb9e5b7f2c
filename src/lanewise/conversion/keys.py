"""The settings that a file may have, and their types. Any other is refused, since leaving it out changes the model."""

from collections.abc import Mapping
from typing import Any

from lanewise.engine.loading.pooling import HAS_LOGITS, PROMPTS
from lanewise.files.errors import ModelFileError

_STANDARD = {
    int: """
        block_count context_length embedding_length embedding_length_per_layer_input feed_forward_length vocab_size
        leading_dense_block_count nextn_predict_layers full_attention_interval pooling_type moe_latent_size
        attention.head_count attention.head_count_kv attention.sliding_window attention.shared_kv_layers
        attention.key_length attention.key_length_swa attention.key_length_mla attention.q_lora_rank
        attention.value_length attention.value_length_swa attention.value_length_mla attention.kv_lora_rank
        rope.dimension_count rope.dimension_count_swa rope.dimension_sections rope.scaling.original_context_length
        expert_count expert_used_count expert_shared_count expert_group_count expert_group_used_count
        expert_feed_forward_length expert_shared_feed_forward_length expert_gating_func
        ssm.conv_kernel ssm.state_size ssm.group_count ssm.time_step_rank ssm.inner_size shortconv.l_cache
        dense_2_feat_in dense_2_feat_out dense_3_feat_in dense_3_feat_out
    """,
    float: """
        attention.layer_norm_epsilon attention.layer_norm_rms_epsilon attention.scale attention.temperature_scale
        embedding_scale residual_scale logit_scale expert_weights_scale attn_logit_softcapping final_logit_softcapping
        rope.freq_base rope.freq_base_swa rope.scaling.factor rope.scaling.attn_factor
        rope.scaling.yarn_beta_fast rope.scaling.yarn_beta_slow rope.scaling.yarn_log_multiplier
    """,
    bool: """
        attention.causal attention.recurrent_layers attention.rope_pattern attention.sliding_window_pattern
        rope.scaling.finetuned rope.scaling.yarn_truncate expert_weights_norm
    """,
    str: "rope.scaling.type classifier.output_labels",
}
# Only lanewise reads these. With llama.cpp, they are for the client to apply.
_AROUND_THE_MODEL = {
    "pooling.normalize": bool,
    "pooling.do_lower_case": bool,
    "pooling.max_seq_length": int,
    "pooling.default_prompt_name": str,
    HAS_LOGITS: bool,
}
_TYPES = {key: type for type, keys in _STANDARD.items() for key in keys.split()} | _AROUND_THE_MODEL
_IN_A_CONFIG = {
    "attention.query_scalar": "query_pre_attn_scalar",
    "rope.interleaved": "rope_interleave",
    "rope.scaling.yarn_attn_factor": "attention_factor (or mscale)",
    "dense_2.tanh": "activation_function, in the first Dense module,",
    "dense_3.tanh": "activation_function, in the second Dense module,",
}


def with_their_types(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _with_its_type(key, value) for key, value in settings.items()}


def _with_its_type(key: str, value: Any) -> Any:
    if not (type := str if key.startswith(f"{PROMPTS}.") else _TYPES.get(key)):
        raise inexpressible(key)
    try:
        return [*map(type, value)] if isinstance(value, list) else type(value)
    except ArithmeticError, TypeError, ValueError:
        raise ModelFileError(f"its setting {key} is {value!r:.60}, and must be of type {type.__name__}") from None


def inexpressible(key: str) -> ModelFileError:
    name = _IN_A_CONFIG.get(key, key)
    return ModelFileError(f"its setting {name} has a value that a GGUF file cannot, so the file would run differently")
