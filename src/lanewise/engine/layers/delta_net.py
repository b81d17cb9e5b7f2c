"""Gated DeltaNet, a layer whose state has one size however long the text is."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lanewise.engine.decimals import exponential
from lanewise.engine.graph.recorder import SEQUENCES, SPAN_TABLE, Recorder
from lanewise.engine.graph.rows import Rows
from lanewise.engine.layers.linear import fused_or_separate, linear
from lanewise.engine.layers.norm import norm_weight
from lanewise.engine.layers.scope import Scope
from lanewise.files.errors import ModelFileError
from lanewise.kernels.delta_net import MAX_HEAD_SIZE, MAX_TAPS, DeltaHeads, scan
from lanewise.runtime import Input, Step, address, derive

_LARGEST_LOGARITHM = 88  # of a float32


@dataclass(frozen=True, eq=False, repr=False)
class Scanned(Rows):
    is_stateful = True
    projected: Rows
    heads: DeltaHeads
    filters: NDArray[np.float32]
    rates: NDArray[np.float32]
    biases: NDArray[np.float32]
    norm: NDArray[np.float32]
    epsilon: float
    offset: int

    def record(self, run: Recorder, out: Input) -> None:
        call = scan.bind(
            run.target,
            self.heads,
            spans=SPAN_TABLE,
            count=SEQUENCES,
            offset=self.offset,
            rows=run[self.projected],
            filters=address(self.filters),
            rates=address(self.rates),
            biases=address(self.biases),
            norm=address(self.norm),
            epsilon=self.epsilon,
            out=out,
        )
        usual_length = run.count // derive(max, SEQUENCES, 1)
        run.add(Step(call, SEQUENCES * self.heads.values, usual_length * (2 * self.heads.matrix_size)))


def delta_net(block: Scope, x: Rows) -> Rows:
    heads = _heads(block)
    width = heads.values * heads.value_size
    sizes = fused_or_separate(block, "attn_qkv_gate", {"attn_qkv": heads.channels, "attn_gate": width})
    sizes |= fused_or_separate(block, "ssm_beta_alpha", {"ssm_beta": heads.values, "ssm_alpha": heads.values})
    scanned = Scanned(
        width,
        linear(block, x, sizes),
        heads,
        _filters(block, heads),
        _rates(block, heads.values),
        block.vector("ssm_dt.bias", heads.values),
        norm_weight(block, "ssm_norm", heads.value_size),
        block.epsilon,
        block.state.add_recurrent(heads.values * heads.part_size),
    )
    return linear(block, scanned, {"ssm_out": x.size})


def _heads(block: Scope) -> DeltaHeads:
    count = block.settings.count
    keys, values, width = count("ssm.group_count"), count("ssm.time_step_rank"), count("ssm.inner_size")
    if values % keys or width % values or width // values > MAX_HEAD_SIZE:
        raise ModelFileError(
            f"its ssm settings give {keys} key heads, and {values} value heads with {width} dimensions in all: "
            f"each must divide the next, and a head's size be at most {MAX_HEAD_SIZE}"
        )
    key_size, taps = count("ssm.state_size", most=MAX_HEAD_SIZE), count("ssm.conv_kernel", most=MAX_TAPS)
    return DeltaHeads(keys, values, key_size, width // values, taps, tiled=block.is_gguf)


def _filters(block: Scope, heads: DeltaHeads) -> NDArray[np.float32]:
    """The convolution's weights, as `[value head, tap, own channel]`."""
    by_tap = block.array("ssm_conv1d.weight", heads.channels, heads.taps).T
    sizes = heads.key_size, heads.key_size, heads.value_size

    def of(head: int) -> NDArray[np.float32]:
        return np.hstack([by_tap[:, first:][:, :size] for first, size in zip(heads.columns(head), sizes, strict=True)])

    return np.array([of(head) for head in range(heads.values)], order="C")


def _rates(block: Scope, count: int) -> NDArray[np.float32]:
    """They are negative. Safetensors hold the logarithms of their sizes."""
    if block.is_gguf:
        return block.vector("ssm_a", count)
    logarithms = np.minimum(block.vector("ssm_a.log", count), _LARGEST_LOGARITHM)
    return np.array([-exponential(each) for each in logarithms.tolist()], np.float32)
