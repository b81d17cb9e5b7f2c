"""Granite with experts."""

from typing import Any, ClassVar

from lanewise.engine.models.granite import Granite
from lanewise.engine.models.llama import EXPERTS_CONFIG, Llama


class GraniteMoe(Granite):
    name = "granitemoe"
    model_types: ClassVar[dict[str, dict[str, Any]]] = {"granitemoe": Granite.model_types["granite"] | EXPERTS_CONFIG}
    fixed_in_gguf: ClassVar[dict[str, tuple[Any, ...]]] = Llama.fixed_in_gguf | {
        "expert_shared_feed_forward_length": (0,)
    }
    tensor_names: ClassVar[dict[str, str]] = {
        "block_sparse_moe.router.layer": "ffn_gate_inp",
        "block_sparse_moe.router": "ffn_gate_inp",
        "block_sparse_moe.experts.gate_up_proj": "ffn_gate_up_exps",
        "block_sparse_moe.experts.down_proj": "ffn_down_exps",
        "block_sparse_moe.input_linear": "ffn_gate_up_exps",
        "block_sparse_moe.output_linear": "ffn_down_exps",
    }
