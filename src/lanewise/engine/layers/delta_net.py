"""Gated DeltaNet, with its projections in any of the orders that files have them in."""

import numpy as np
from numpy.typing import NDArray

from lanewise.engine.graph.rows import Rows
from lanewise.engine.layers.linear import fused_or_separate, linear
from lanewise.engine.layers.norm import norm_weight
from lanewise.engine.layers.recurrent import Columns, ScanSizes, convolution, read_filters, scan_sizes, scanned
from lanewise.engine.layers.scope import Scope
from lanewise.kernels.recurrent.rules import DeltaRule


def delta_net(block: Scope, x: Rows, tiled: bool = False) -> Rows:
    """With `tiled`, value heads take the key heads in turn, and not in groups."""
    sizes = scan_sizes(block.settings)
    # Qwen3-Next has each of these two by group. The others have all the queries, then all the keys, and so on.
    vectors_by_group, scalars_by_group = "ssm_in.weight" in block, "ssm_ba.weight" in block
    vectors = fused_or_separate(block, "ssm_in", {"attn_qkv": sizes.channels, "attn_gate": sizes.width})
    scalars = fused_or_separate(block, "ssm_ba", {"ssm_beta": sizes.heads, "ssm_alpha": sizes.heads})
    matrices = fused_or_separate(block, "attn_qkv_gate", vectors) | fused_or_separate(block, "ssm_beta_alpha", scalars)
    projected = linear(block, x, matrices)

    widths = sizes.keys_width, sizes.keys_width, sizes.width, sizes.width
    queries, keys, values, gates = columns_by_group(0, widths, sizes.groups if vectors_by_group else 1)
    betas, alphas = columns_by_group(sum(widths), (sizes.heads, sizes.heads), sizes.groups if scalars_by_group else 1)

    def columns(head: int) -> Columns:
        key = (head % sizes.groups if tiled else head // sizes.in_a_group) * sizes.key_size
        value = head * sizes.value_size
        return Columns(queries[key], keys[key], values[value], gates[value], betas[head], alphas[head])

    convolved = convolution(block, projected, _filters(block, sizes, [*queries, *keys, *values]), (0,))
    rule, norm = DeltaRule(sizes.key_size, sizes.value_size), norm_weight(block, "ssm_norm", sizes.value_size)
    mixed = scanned(block, convolved, projected, rule, [*map(columns, range(sizes.heads))], norm=norm)
    return linear(block, mixed, {"ssm_out": x.size})


def columns_by_group(first: int, widths: tuple[int, ...], groups: int) -> list[list[int]]:
    """Those of each of several operands, where each group has its share of the first, then of the next, and so on."""
    by_group = np.arange(first, first + sum(widths)).reshape(groups, -1)
    return [each.ravel().tolist() for each in np.split(by_group, np.cumsum(widths[:-1]) // groups, axis=1)]


def _filters(block: Scope, sizes: ScanSizes, columns: list[int]) -> NDArray[np.float32]:
    """With each channel at its column. Any gates that lie among them are convolved to no purpose."""
    filters = np.zeros((sizes.taps + 1, max(columns) + 1), np.float32)
    filters[:, columns] = read_filters(block, "ssm_conv1d", sizes.channels, sizes.taps)
    return filters
