"""Measures how much each tensor's errors harm the model.

A probe is the original model with a group of matrices, of one kind and from neighbouring blocks, rounded to very few
bits. Its harm is the KL divergence that results. All the probes go through the model together.
"""

import re
from collections import defaultdict
from collections.abc import Collection
from math import acos, pi, prod
from typing import NamedTuple

import numpy as np

from lanewise.engine.divergence import Divergence
from lanewise.engine.graph.rows import Rows
from lanewise.formats import FORMATS
from lanewise.ops.matrix import Matrix
from lanewise.quantizer.budget import distortion
from lanewise.quantizer.calibration import Calibration
from lanewise.quantizer.progress import Report
from lanewise.quantizer.walk import Matrices, Stream, Texts, Walk

PROBING_TEXTS = 4
FEEDBACK_TEXTS = 12
_PROBE_LENGTH = 160
_BANDS = 8
_COARSE = "Q2_K", "Q2_0", "Q4_0"  # the first that fits; its harm must stand well above that of rounding activations
_IN_A_BLOCK = re.compile(r"blk\.(\d+)\.(.*)")


class Group(NamedTuple):
    kind: str
    band: int


class Survey:
    def __init__(self, walk: Walk, texts: Texts, tensors: Collection[str], has_feedback: bool) -> None:
        """`tensors` are those whose formats are to be chosen, by their names in the file."""
        self._walk, self._tensors = walk, tensors
        self._clean = Stream([text[:_PROBE_LENGTH] for text in texts[:PROBING_TEXTS]], {})
        self._statistics = Stream(texts[PROBING_TEXTS:][: FEEDBACK_TEXTS * has_feedback], {})
        self._probes: dict[Group, Stream] = {}
        self._damage: dict[Group, dict[str, float]] = defaultdict(dict)  # each matrix's weights times its distortion
        self._blocks = 1 + max(int(match[1]) if (match := _IN_A_BLOCK.match(name)) else 0 for name in walk.tensors)

    def run(self, report: Report) -> dict[str, float]:
        """Each tensor's harm, for a distortion of 1."""
        walk, heads = self._walk, dict[Group | None, Matrices]({None: {}})
        for node in walk.steps(lambda done: report(done * (1 + done) / 2)):  # there are ever more probes
            originals = walk.originals(node)
            damaged = self._damaged(node, originals)
            if node in walk.head:
                heads = {None: originals} | {group: originals | own for group, own in damaged.items()}
                continue
            for group, probe in self._probes.items():
                walk.advance(node, probe, originals | damaged.get(group, {}))
            walk.advance(node, self._clean, originals)
            walk.advance(node, self._statistics, originals)

        sensitivities = defaultdict[str, float](float)
        for group, harm in self._harms(heads).items():
            total = sum(self._damage[group].values())
            for name in self._damage[group]:
                tensor = walk.tensors[name]
                sensitivities[tensor.name] += harm * prod(tensor.shape) / (total or 1)
        return dict(sensitivities)

    def _damaged(self, node: Rows, originals: Matrices) -> dict[Group, dict[str, Matrix]]:
        walk, formats = self._walk, {}
        for name in walk.names(node):
            tensor = walk.tensors[name]
            fitting = [format for format in _COARSE if tensor.shape[-1] % FORMATS[format].block == 0]
            if fitting and tensor.name in self._tensors:
                formats[name] = fitting[0]
        if self._statistics.texts:
            raws = Calibration(walk, self._statistics, self._statistics, originals, formats).run(node)
        else:
            raws = {name: walk.plainly(name, format) for name, format in formats.items()}
        damaged = defaultdict[Group, dict[str, Matrix]](dict)
        for name, raw in raws.items():
            group, tensor = self._group(node, name), walk.tensors[name]
            self._probes.setdefault(group, self._clean.fork())
            self._damage[group][name] = prod(tensor.shape) * distortion(tensor, formats[name], walk.machine)
            damaged[group][name] = walk.machine.matrix(raw, formats[name])
        return damaged

    def _group(self, node: Rows, name: str) -> Group:
        """The bands are narrow at each end, where blocks differ most. A matrix that is used twice is in two groups."""
        if not (match := _IN_A_BLOCK.match(name)):
            return Group(name, node in self._walk.head)
        depth = (int(match[1]) + 0.5) / self._blocks
        return Group(match[2], int(acos(1 - 2 * depth) / pi * _BANDS))

    def _harms(self, heads: dict[Group | None, Matrices]) -> dict[Group, float]:
        harms = dict.fromkeys(self._probes, 0.0)
        for clean, *probes in zip(*(each.each_text() for each in (self._clean, *self._probes.values())), strict=True):
            expected = self._walk.outputs(clean, heads[None])
            for group, probe in zip(harms, probes, strict=True):
                found = self._walk.outputs(probe, heads.get(group, heads[None]))
                if self._walk.graph.logits:
                    (divergence := Divergence()).add(expected, found)
                    harms[group] += max(divergence.mean, 0)
                else:
                    harms[group] += float(np.square(found - expected).mean())
        return harms
