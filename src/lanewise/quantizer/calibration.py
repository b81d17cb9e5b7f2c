"""Finds what each of a node's matrices is fed, and rounds it to suit."""

from collections.abc import Mapping
from itertools import batched

import numpy as np

from lanewise.engine.graph.rows import Rows
from lanewise.engine.layers.embedding import Embedding
from lanewise.engine.layers.feed_forward import Mixture
from lanewise.engine.layers.latent import ByHead
from lanewise.engine.layers.linear import Linear, Weight
from lanewise.engine.layers.prediction import CarriedIn
from lanewise.ops.matrix import Matrix
from lanewise.ops.stack import Stack
from lanewise.quantizer.machine import Bytes, Floats
from lanewise.quantizer.rounding.matrices import Guide, rounded
from lanewise.quantizer.rounding.objective import Objective
from lanewise.quantizer.walk import Matrices, Stream, Walk, empty_rows
from lanewise.runtime import Plan, address

_DAMPING_IF_TIED = 0.3  # feedback adds to the plain error, which is what a looked-up row has


class Calibration:
    """Of one node. The `drifted` stream has come through the quantised layers. It may be the `original` one."""

    def __init__(
        self, walk: Walk, original: Stream, drifted: Stream, originals: Matrices, formats: Mapping[str, str]
    ) -> None:
        self._walk, self._original, self._drifted = walk, original, drifted
        self._originals, self._formats, self._aims = originals, formats, drifted is not original
        self._parts: dict[str, list[Bytes]] = {}

    def run(self, node: Rows) -> dict[str, Bytes]:
        """`[parts, rows, row_bytes]`, for each of its matrices that has one of the `formats`."""
        names = self._walk.names(node)
        if self._formats.keys().isdisjoint(names):
            return {}
        with np.errstate(all="ignore"):  # the search refuses what is not finite
            match node:
                case Linear():
                    self._fit(names, 0, self._drifted.rows[node.x], self._original.rows[node.x])
                case Mixture():
                    self._round_experts(node, names)
                case ByHead():
                    self._round_heads(node, names)
                case Embedding():
                    self._round(names, 0, None)
        return {name: np.stack(parts) for name, parts in self._parts.items()}

    def _round(self, names: list[str], part: int, guide: Guide) -> None:
        for name in names:
            if format := self._formats.get(name):
                raw = rounded(self._walk.tensors[name], part, format, guide, self._walk.machine)
                self._parts.setdefault(name, []).append(raw)

    def _fit(self, names: list[str], part: int, x: Floats, original_x: Floats) -> None:
        if names[0] in self._walk.looked_up:
            objective = Objective(x, damping=_DAMPING_IF_TIED)
        else:
            rows = sum(self._walk.tensors[name].shape[-2] for name in names)
            objective = Objective(x, original_x if self._aims else None, rows)
        self._round(names, part, objective)

    def _round_heads(self, node: ByHead, names: list[str]) -> None:
        heads = len(node.stack.scales)
        inputs = (np.hsplit(stream.rows[node.x], heads) for stream in (self._drifted, self._original))
        for head, pair in enumerate(zip(*inputs, strict=True)):
            self._fit(names, head, *pair)

    def _round_experts(self, node: Mixture, names: list[str]) -> None:
        """Each sees the tokens that it is chosen for, weighted as the router weighs it."""
        ids, weights = self._route(node)
        for expert in range(node.routing.experts):
            tokens, slots = np.nonzero(ids == expert)
            shares = weights[tokens, slots, None]
            x, original_x = (_take(stream.rows[node.x], tokens) for stream in (self._drifted, self._original))
            self._fit(names[:-1], expert, x * shares, original_x * shares)
            originals = [self._originals[name][expert] for name in names[:-1]]
            hidden = original = self._hidden(node, expert, originals, original_x)
            if self._aims:
                hidden = self._hidden(node, expert, [self._latest(name, expert) for name in names[:-1]], x)
            self._fit(names[-1:], expert, hidden * shares, original * shares)

    def _route(self, node: Mixture) -> tuple[np.ndarray, Floats]:
        logits, (target, threads) = self._drifted.rows[node.router_logits], self._walk.machine
        ids, weights = np.empty((len(logits), node.used), np.int64), empty_rows(len(logits), node.used)
        Plan([node.choosing(target, len(logits), address(logits), address(ids), address(weights))]).run(threads)
        return ids, weights

    def _latest(self, name: str, expert: int) -> Matrix:
        if name not in self._parts:
            return self._originals[name][expert]
        return self._walk.machine.matrix(self._parts[name][expert], self._formats[name])

    def _hidden(self, node: Mixture, expert: int, matrices: list[Matrix], x: Floats) -> Floats:
        """What one expert's last matrix is fed."""
        rows, weights = matrices[0].shape[0], []
        for stack, matrix in zip(node.stacks[:-1], matrices, strict=True):
            biases = None if stack.biases is None else stack.biases[expert * rows :]
            weights.append(Weight(Stack(matrix._stack, [stack.scales[expert]], biases)))
        given, texts = CarriedIn(x.shape[1]), list(batched([0] * len(x), self._walk.length, strict=False))
        return self._walk.evaluate(Linear(rows, given, weights, node.activation), Stream(texts, {given: x}), {})


def _take(rows: Floats, tokens: np.ndarray) -> Floats:
    return np.take(rows, tokens, axis=0, out=empty_rows(len(tokens), rows.shape[1]), mode="clip")
