"""How the hybrids' files say which block is of which kind, and how they name the parts of Mamba-2."""

from collections.abc import Collection, Sequence
from math import inf
from typing import Any

from lanewise.engine.layers import Scope
from lanewise.engine.layers.scope import MAX_BLOCKS
from lanewise.engine.loading.settings import Settings
from lanewise.engine.models.architecture import Values
from lanewise.files.errors import ModelFileError

KEY_HEADS = "attention.head_count_kv"
ATTENTION, MAMBA = "full_attention", "linear_attention"
NO_LIMIT = [0, inf], [0, {"__float__": "Infinity"}]  # on Mamba's time steps, as older and newer configs spell it
_OLDER_KINDS = {"attention": ATTENTION, "mamba": MAMBA}


def attends(block: Scope) -> bool:
    return block.count(KEY_HEADS, 1, least=0) > 0


def block_count(config: Values) -> int:
    return Settings(config).count("num_hidden_layers", most=MAX_BLOCKS)


def block_kinds(name: str, kinds: Any, known: Collection[str], count: int | None = None) -> list[str]:
    """The list that a config has as `name`, in the newer spelling."""
    if not isinstance(kinds, list) or not 0 < len(kinds) <= MAX_BLOCKS or count not in (None, len(kinds)):
        raise ModelFileError(f"its setting {name} is {kinds!r:.60}, and must have a kind for each block")
    return [Settings({name: _OLDER_KINDS.get(kind, kind)}).choice(name, *known) for kind in kinds]


def key_heads(config: Values, kinds: Sequence[str]) -> list[int]:
    """For each block. GGUF marks those that do not attend by giving them none."""
    name = "num_attention_heads" if config["num_key_value_heads"] is None else "num_key_value_heads"
    count = Settings(config).count(name)
    return [count if kind == ATTENTION else 0 for kind in kinds]


def mamba_names(module: str) -> dict[str, str]:
    names = {
        "in_proj": "ssm_in",
        "conv1d": "ssm_conv1d",
        "dt_bias": "ssm_dt.bias",
        "A_log": "ssm_a.log",
        "D": "ssm_d",
        "norm": "ssm_norm",
        "out_proj": "ssm_out",
    }
    return {f"{module}.{part}": name for part, name in names.items()}
