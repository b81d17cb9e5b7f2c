"""Multi-head latent attention. The cache has one latent for each position, and queries are taken to meet it."""

from copy import copy
from dataclasses import dataclass
from functools import lru_cache
from math import sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lanewise.engine.graph.recorder import Recorder
from lanewise.engine.graph.rows import Rows
from lanewise.engine.layers.cache import Cache, attend
from lanewise.engine.layers.columns import Joined, Runs, at, columns
from lanewise.engine.layers.linear import linear
from lanewise.engine.layers.norm import rms_norm
from lanewise.engine.layers.rope import rotations
from lanewise.engine.layers.scaling import scaled_rope
from lanewise.engine.layers.scope import Scope
from lanewise.engine.loading.settings import Settings
from lanewise.files.errors import ModelFileError
from lanewise.kernels.attention.heads import MAX_HEAD_SIZE, Heads
from lanewise.kernels.attention.store import Preparation
from lanewise.ops.mixture import record_mixture
from lanewise.ops.stack import Stack
from lanewise.runtime import Input, value_at

_EPSILON = 1e-6  # of the latents' norms, whatever the other norms' is


class LatentSizes(NamedTuple):
    heads: int
    rank: int  # of a latent
    rotated: int  # dimensions of a query or a key, which follow its `plain` ones
    plain: int
    value: int

    @staticmethod
    def of(settings: Settings) -> LatentSizes:
        """Files from before the latent was cached give the heads' sizes under the usual names."""
        count = settings.count
        suffix = "_mla" if "attention.key_length_mla" in settings else ""
        rank, rotated = count("attention.kv_lora_rank"), count("rope.dimension_count")
        if rank % 16 or rotated % 2 or rank + rotated > MAX_HEAD_SIZE:
            raise ModelFileError(
                f"its kv_lora_rank is {rank}, with {rotated} rotary dimensions: the first must be a multiple of 16, "
                f"the second even, and their sum at most {MAX_HEAD_SIZE}"
            )
        plain = count(f"attention.key_length{suffix}", least=rotated + 1) - rotated
        return LatentSizes(
            count("attention.head_count"), rank, rotated, plain, count(f"attention.value_length{suffix}")
        )


@dataclass(frozen=True, eq=False, repr=False)
class ByHead(Rows):
    """Each head's part of a row times a matrix of its own. It runs as a mixture in which a head has one expert."""

    x: Rows
    stack: Stack

    def record(self, run: Recorder, out: Input) -> None:
        heads = len(self.stack.matrices)
        ids, ones = _own_experts(heads, value_at(run.count, run.largest))
        record_mixture(run, [self.stack], run.count * heads, 1, run[self.x], run.constant(ids), run.constant(ones), out)


@lru_cache(maxsize=2)
def _own_experts(heads: int, tokens: int) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    return np.tile(np.arange(heads, dtype=np.int64), tokens), np.ones(heads * tokens, np.float32)


def _by_head(block: Scope, name: str, x: Rows, heads: int, size: int) -> Rows:
    return ByHead(heads * size, x, block.matrix(name, heads, size, x.size // heads))


def _latent_norm(block: Scope, name: str, x: Rows) -> Rows:
    block = copy(block)
    block.epsilon = _EPSILON
    return rms_norm(block, name, x)


def latent_attention(block: Scope, x: Rows, interleaved: bool, sharpness: float) -> Rows:
    """`sharpness` multiplies the scores."""
    heads, rank, rotated, plain, value = LatentSizes.of(block.settings)
    stored, cached = plain + rotated, rotated + rank  # a query's size, before and after it is taken to the latents
    if "attn_q_a.weight" in block:
        low = linear(block, x, {"attn_q_a": block.settings.count("attention.q_lora_rank")})
        queries = linear(block, _latent_norm(block, "attn_q_a_norm", low), {"attn_q_b": heads * stored})
    else:
        queries = linear(block, x, {"attn_q": heads * stored})
    absorbed = _by_head(block, "attn_k_b", columns(queries, plain, range(0, queries.size, stored)), heads, rank)
    keys = linear(block, x, {"attn_kv_a_mqa": rank + rotated})
    latent = _latent_norm(block, "attn_kv_a_norm", columns(keys, rank, at(0)))
    key_start = heads * cached
    pieces = [
        Runs(queries, rotated, range(plain, queries.size, stored), range(0, key_start, cached)),
        Runs(absorbed, rank, range(0, absorbed.size, rank), range(rotated, key_start, cached)),
        Runs(keys, rotated, at(rank), at(key_start)),
        Runs(latent, rank, at(0), at(key_start + rotated)),
    ]
    angles = rotations(block, scaled_rope(block.settings, block.weights, rotated))
    cache = Cache.add(block, Heads(heads, 1, cached, latent=rank), window=0)
    how = Preparation(rotated, interleaved, False, False, projected=1)
    attended = attend(block, Joined(key_start + cached, pieces), angles, cache, how, sharpness / sqrt(stored))
    return linear(block, _by_head(block, "attn_v_b", attended, heads, value), {"attn_output": x.size})
