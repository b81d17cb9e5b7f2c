"""Blocks with windows have smaller heads. The last blocks may share earlier ones' caches, so a prompt skips them."""

from math import sqrt

import numpy as np

from lanewise.engine.graph.prediction import Prediction
from lanewise.engine.layers import (
    Rope,
    Rows,
    Scope,
    attention_heads,
    embed,
    linear,
    mixture,
    mlp,
    rms_norm,
    sliding_window,
    unembed,
)
from lanewise.engine.layers.cache import Cache, HeadNorms, attend
from lanewise.engine.layers.columns import at, columns, multiplied, side_by_side
from lanewise.engine.layers.embedding import Embedding, vocabulary_size
from lanewise.engine.layers.linear import Linear, Weight, fused_or_separate
from lanewise.engine.layers.norm import norm_weight
from lanewise.engine.layers.prediction import CarriedIn, CarriedOut
from lanewise.engine.layers.rope import rotations
from lanewise.engine.layers.scaling import scaled_rope
from lanewise.files.errors import ModelFileError
from lanewise.kernels.attention.store import Preparation

ASSISTANT = "assistant."  # the prefix of its settings and tensors
PER_BLOCK = "embedding_length_per_layer_input"
SHARING_BLOCKS = "attention.shared_kv_layers"
TURNING = "rope.turning_share"  # of the pairs. A GGUF file has vast divisors for the others


def forward(model: Scope) -> Rows:
    x = embedded = embed(model, scale=sqrt(model.size))
    looked_up = _embeddings_for_blocks(model)
    for block in model.blocks():
        model.hidden_states.append(x)
        x = _attend_and_feed(block, x)
        if looked_up:
            x += rms_norm(block, "post_norm", _own_input(model, block, x, embedded, looked_up))
        x = _scaled(block, x)
    x = rms_norm(model, "output_norm", x)
    if assistant := model.part(ASSISTANT):
        model.prediction = _assist(assistant, embedded, x)
    return unembed(model, x, cap=model.settings.number("final_logit_softcapping", 0.0))


def _assist(assistant: Scope, embedded: Rows, hidden: Rows) -> Prediction:
    """A few narrow blocks, which have no keys of their own: they all share the model's."""
    previous = CarriedIn(hidden.size)
    x = linear(assistant, side_by_side(embedded, previous), {"nextn.pre_projection": assistant.size})
    for block in assistant.blocks():
        x = _scaled(block, _attend_and_feed(block, x))
    x = rms_norm(assistant, "output_norm", x)
    logits = linear(assistant, x, {"token_embd": vocabulary_size(assistant)}, role="vocabulary")
    following = linear(assistant, x, {"nextn.post_projection": hidden.size})
    return Prediction([CarriedOut(hidden.size, hidden)], previous, CarriedOut(hidden.size, following), [logits], False)


def _attend_and_feed(block: Scope, x: Rows) -> Rows:
    x += rms_norm(block, "post_attention_norm", _attention(block, rms_norm(block, "attn_norm", x)))
    return x + rms_norm(block, "post_ffw_norm", _feed_forward(block, x))


def _scaled(block: Scope, x: Rows) -> Rows:
    name = "layer_output_scale.weight"
    return multiplied(x, block.vector(name, 1).item()) if name in block else x


def _attention(block: Scope, x: Rows) -> Rows:
    window = sliding_window(block.settings, block.index, 6)
    suffix = "_swa" if window else ""
    heads = attention_heads(block, f"attention.key_length{suffix}")
    for key in "attention.value_length", "rope.dimension_count":
        block.settings.choice(key + suffix, heads.size)
    sizes = {"attn_q": heads.queries * heads.size}
    norms = HeadNorms(norm_weight(block, "attn_q_norm", heads.size), None)
    if block.index < block.block_count - block.settings.count(SHARING_BLOCKS, 0, least=0):
        angles = rotations(block, _rope(block, heads.size, window))
        block.shared[Cache, suffix] = Cache.add(block, heads, window), angles
        has_values = "attn_v.weight" in block or "attn_qkv.weight" in block
        sizes |= dict.fromkeys(["attn_k", "attn_v"] if has_values else ["attn_k"], heads.keys * heads.size)
        norms = HeadNorms(norms.query, norm_weight(block, "attn_k_norm", heads.size), np.ones(heads.size, np.float32))
    else:
        block.weights.skip(*(block.prefix + name for name in ("attn_k.", "attn_v.", "attn_k_norm.")))
    cache, angles = block.shared.get((Cache, suffix), (None, None))
    if not cache or (cache.heads.keys, cache.heads.size) != (heads.keys, heads.size):
        raise ModelFileError(f"its {SHARING_BLOCKS} leaves {block.prefix[:-1]} no block of its own kind to share with")
    cache = cache._replace(heads=cache.heads._replace(queries=heads.queries))
    how = Preparation(heads.size, False, True, False, projected=len(sizes) - 1, normalizes_values=True)
    projected = linear(block, x, fused_or_separate(block, "attn_qkv", sizes))
    return linear(block, attend(block, projected, angles, cache, how, 1.0, norms=norms), {"attn_output": x.size})


def _rope(block: Scope, size: int, window: int) -> Rope:
    if window:
        return Rope.plain(size, block.settings.number("rope.freq_base_swa", 1e4))
    rope = scaled_rope(block.settings, block.weights, size)
    turning = rope.frequencies[: int(block.settings.number(TURNING, 1.0) * size // 2)]
    return Rope(turning + (0.0,) * (size // 2 - len(turning)), rope.magnitude)


def _feed_forward(block: Scope, x: Rows) -> Rows:
    dense = mlp(block, rms_norm(block, "ffn_norm", x), "gelu")
    if "ffn_gate_inp.weight" not in block:
        return dense
    mixed = mixture(block, rms_norm(block, "pre_ffw_norm_2", x), "gelu", rms_norm(block, "ffn_gate_inp_norm", x))
    return rms_norm(block, "post_ffw_norm_1", dense) + rms_norm(block, "post_ffw_norm_2", mixed)


def _embeddings_for_blocks(model: Scope) -> Rows | None:
    if not (size := model.settings.count(PER_BLOCK, 0, least=0)):
        return None
    shape = model.weights.rows("token_embd"), model.block_count * size
    return Embedding(shape[1], Weight(model.matrix("per_layer_token_embd", *shape, role="table"), sqrt(size)))


def _own_input(model: Scope, block: Scope, x: Rows, embedded: Rows, looked_up: Rows) -> Rows:
    """What the token itself gives this block, as far as `x` lets it in."""
    size = looked_up.size // block.block_count
    projection = Weight(block.matrix("per_layer_model_proj", size, x.size), 1 / sqrt(x.size))
    own = rms_norm(model, "per_layer_proj_norm", Linear(size, embedded, [projection]))
    own += columns(looked_up, size, at(block.index * size))
    gated = multiplied(linear(block, x, {"inp_gate": size}, activation="gelu"), own)
    return Linear(x.size, gated, [Weight(block.matrix("proj", x.size, size), sqrt(0.5))])
