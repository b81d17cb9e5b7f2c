"""Mamba-2."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lanewise.engine.graph.recorder import Recorder
from lanewise.engine.graph.rows import Rows
from lanewise.engine.layers.linear import linear
from lanewise.engine.layers.recurrent import Columns, convolution, read_filters, scan_sizes, scanned
from lanewise.engine.layers.scope import Scope
from lanewise.kernels.recurrent.rules import MambaRule
from lanewise.kernels.recurrent.scan import normalize_groups
from lanewise.runtime import Input, Step, address


@dataclass(frozen=True, eq=False, repr=False)
class GroupNorm(Rows):
    x: Rows
    weight: NDArray[np.float32]
    groups: int
    epsilon: float

    def record(self, run: Recorder, out: Input) -> None:
        size = self.size // self.groups
        call = normalize_groups.bind(
            run.target, size, self.groups, x=run[self.x], weight=address(self.weight), epsilon=self.epsilon, out=out
        )
        run.add(Step(call, run.count * self.groups, 16 * size))


def mamba(block: Scope, x: Rows) -> Rows:
    """The projection has the gates; then the values, keys and queries, which are convolved; and then the time steps."""
    sizes = scan_sizes(block.settings)
    projected = linear(block, x, {"ssm_in": sizes.width + sizes.channels + sizes.heads})
    filters = read_filters(block, "ssm_conv1d", sizes.channels, sizes.taps)
    convolved = convolution(block, projected, filters, (sizes.width,))

    def columns(head: int) -> Columns:
        key = sizes.width + head // sizes.in_a_group * sizes.key_size
        value, time_step = head * sizes.value_size, sizes.width + sizes.channels + head
        return Columns(query=key + sizes.keys_width, key=key, value=value, gate=value, beta=time_step, alpha=time_step)

    rule = MambaRule(sizes.key_size, sizes.value_size)
    skips = block.array("ssm_d" if block.is_gguf else "ssm_d.weight", sizes.heads).tolist()
    mixed = scanned(block, convolved, projected, rule, [*map(columns, range(sizes.heads))], skips=skips)
    shape = (sizes.groups, sizes.width // sizes.groups) if block.is_gguf else (sizes.width,)
    normed = GroupNorm(sizes.width, mixed, block.array("ssm_norm.weight", *shape), sizes.groups, block.epsilon)
    return linear(block, normed, {"ssm_out": x.size})
