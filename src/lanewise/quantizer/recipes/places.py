"""Which tensors may be quantised, and what a recipe asks about each: its role, its depth, and its kind of model."""

import re
from collections import Counter
from collections.abc import Mapping
from enum import Enum
from math import prod
from typing import Any, NamedTuple

from lanewise.files.errors import ModelFileError

_KEPT_AS_FLOATS = re.compile(
    r"(_norm|ffn_gate_inp|ssm_conv1d|shortconv\.conv|per_layer_model_proj|position_embd|token_types)\.weight$"
)


class Role(Enum):
    """Each has a pattern for its tensors' names. The first that is found holds."""

    HEAD = r"^output\.weight"
    EMBEDDING = r"token_embd\.weight"
    QUERY = r"attn_q\.weight"
    KEY = r"attn_k\.weight"
    VALUE = r"attn_(v|qkv|kv_b)\.weight"
    ATTENTION_OUTPUT = r"attn_output\.weight"
    UP = r"ffn_up"
    GATE = r"ffn_gate"
    DOWN = r"ffn_down"
    OTHER = r""


class Traits(NamedTuple):
    """Of a whole model."""

    blocks: int
    experts: int
    queries_per_key: int  # in the first block; 0 if that does not attend
    is_70b: bool


class Place(NamedTuple):
    name: str
    role: Role
    ordinal: int  # among the tensors with its role
    depth: int  # from 0 to `full_depth`, as llama.cpp counts for this role
    full_depth: int
    model: Traits


def is_quantizable(name: str, shape: tuple[int, ...]) -> bool:
    """Whether it is a matrix of weights, and not a norm, a router, a convolution or a table of positions."""
    has_several_rows = prod(shape[:-1]) > 1
    return has_several_rows and name.endswith(".weight") and not _KEPT_AS_FLOATS.search(name)


def find_places(metadata: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> list[Place]:
    """Of the tensors that may be quantised."""
    model = _read_traits(metadata)
    names = [name for name, shape in shapes.items() if is_quantizable(name, shape)]
    names.sort(key=lambda name: (_block_of(name), name))
    roles = {name: _role_of(name, is_tied="output.weight" not in shapes) for name in names}
    totals = Counter(roles.values())
    seen = Counter[Role]()
    places = []
    for name, role in roles.items():
        ordinal = seen[role]
        seen[role] += 1
        if role is Role.VALUE:
            places.append(Place(name, role, ordinal, ordinal, totals[role], model))
        else:
            depth = _block_of(name) if model.experts > 1 else ordinal  # a shared expert gives a block two of a role
            places.append(Place(name, role, ordinal, depth, model.blocks, model))
    return places


def _block_of(name: str) -> int:
    match = re.match(r"blk\.(\d+)\.", name)
    return int(match[1]) if match else -1


def _role_of(name: str, is_tied: bool) -> Role:
    role = next(role for role in Role if re.search(role.value, name))
    return Role.HEAD if role is Role.EMBEDDING and is_tied else role


def _read_traits(metadata: Mapping[str, Any]) -> Traits:
    architecture = metadata.get("general.architecture")

    def count(key: str, default: int = 0) -> int:
        value = metadata.get(f"{architecture}.{key}", default)
        return int(value[0] if isinstance(value, list | tuple) else value)

    if not (blocks := count("block_count")):
        raise ModelFileError("the model's metadata lacks its general.architecture or its block_count")
    queries = count("attention.head_count")
    keys = count("attention.head_count_kv", queries)
    is_70b = blocks == 80 and (architecture == "qwen2" or (architecture == "llama" and keys != queries))
    return Traits(blocks, count("expert_count"), queries // keys if keys else 0, is_70b)
