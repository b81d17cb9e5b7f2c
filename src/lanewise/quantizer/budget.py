"""Shares a budget of bytes among the tensors, where they do most good."""

import heapq
from collections.abc import Mapping
from math import ceil, exp2, prod
from statistics import median
from typing import NamedTuple

import numpy as np

from lanewise.files.stored import Stored
from lanewise.formats import FORMATS
from lanewise.quantizer.machine import Machine
from lanewise.quantizer.rounding.matrices import bits_of, floats_of, rounded, size_in
from lanewise.quantizer.source import Formats, Source
from lanewise.runtime import divide_up

# Those that every recent llama.cpp runs. Of two that take the same bytes, only the one that is usually better.
_CANDIDATES = (
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "Q2_K", "IQ3_XXS", "IQ3_S", "IQ4_XS", "IQ4_NL", "Q4_K", "Q4_1"),
    *("Q5_0", "Q5_K", "Q5_1", "Q6_K", "Q8_0", "F16"),
)
_ALIGNMENT = 32
_WEIGHTS_IN_A_SAMPLE = 1 << 15


class Option(NamedTuple):
    format: str
    size: int
    harm: float


def _sizes_of(tensor: Stored) -> dict[str, int]:
    """Its bytes in each format that it may have: its own, and the smaller ones that fit its rows."""
    fitting = [format for format in _CANDIDATES if tensor.shape[-1] % FORMATS[format].block == 0]
    sizes = {format: size_in(format, prod(tensor.shape)) for format in (*fitting, tensor.format)}
    kept = (format for format, size in sizes.items() if size < sizes[tensor.format] or format == tensor.format)
    return {format: divide_up(sizes[format], _ALIGNMENT) * _ALIGNMENT for format in kept}


def distortion(tensor: Stored, format: str, machine: Machine) -> float:
    """The squared error as a share of the squared weights, in some rows from the middle."""
    if format == tensor.format:
        return 0.0
    stored = tensor.parts[0]
    raw = stored[len(stored) // 2 :][: divide_up(_WEIGHTS_IN_A_SAMPLE, tensor.shape[-1])]
    sample = tensor._replace(shape=(len(raw), tensor.shape[-1]), parts=[raw])
    weights = floats_of(raw, tensor.format, machine)
    errors = floats_of(rounded(sample, 0, format, None, machine), format, machine) - weights
    if not errors.any():  # such as rows that were never trained
        return exp2(-2 * bits_of(format))
    return float(np.square(errors, dtype=float).sum() / np.square(weights, dtype=float).sum())


class Budget:
    def __init__(self, source: Source, size: int) -> None:
        """`size` is the most for the whole file."""
        self._source, self._sizes = source, {name: _sizes_of(tensor) for name, tensor in source.matrices.items()}
        smallest = {name: min(own, key=own.__getitem__) for name, own in self._sizes.items()}
        if size < (least := source.size_with(smallest)):
            bits = ceil(800 * least / source.weights) / 100
            raise ValueError(f"{source.name} needs at least {least:,} bytes, which is {bits} bits for a weight")
        self._for_matrices = size - least + sum(self._sizes[name][format] for name, format in smallest.items())

    def spend(self, sensitivities: Mapping[str, float]) -> Formats:
        """A tensor that has no sensitivity is taken to be like most, weight for weight."""
        matrices, machine = self._source.matrices, self._source.machine
        usual = median([each / prod(matrices[name].shape) for name, each in sensitivities.items()] or [1.0])
        options = {}
        for name, tensor in matrices.items():
            sensitivity, sizes = sensitivities.get(name, usual * prod(tensor.shape)), self._sizes[name].items()
            options[name] = [
                Option(each, size, sensitivity * distortion(tensor, each, machine)) for each, size in sizes
            ]
        chosen = allocate(options, self._for_matrices)
        return {name: option.format for name, option in chosen.items() if option.format != matrices[name].format}


def allocate(options: Mapping[str, list[Option]], budget: int) -> dict[str, Option]:
    """From the smallest of each, it always takes the step that saves most harm for a byte, and still fits."""
    chosen = {name: min(own, key=lambda option: (option.size, option.harm)) for name, own in options.items()}
    left = budget - sum(option.size for option in chosen.values())
    steps: list[tuple[float, str, Option, Option]] = []

    def offer(name: str) -> None:
        now = chosen[name]
        for option in options[name]:
            if option.size > now.size and option.harm < now.harm:
                heapq.heappush(steps, ((option.harm - now.harm) / (option.size - now.size), name, now, option))

    for name in options:
        offer(name)
    while steps:
        _, name, before, after = heapq.heappop(steps)
        if chosen[name] == before and after.size - before.size <= left:
            chosen[name], left = after, left - (after.size - before.size)
            offer(name)
    return chosen
