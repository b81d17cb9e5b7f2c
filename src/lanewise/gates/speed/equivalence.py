"""Shows that two routes compute the same function, before their times are compared."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from lanewise.formats import FloatFormat, find_format
from lanewise.gates import oracle
from lanewise.gates.speed.routes import Route
from lanewise.gates.weights import Weights, random_weights, set_bits

_EXACT_SHAPE = 64, 1024
_ONE = {"F16": 0x3C00, "E8M0": 128, "UE4M3": 0x40, "F32": 0x3F800000, "BF16": 0x3F80, "F8_E4M3": 0x38}


class NotEquivalentError(ValueError):
    pass


def exact_weights(name: str, rng: np.random.Generator) -> Weights:
    """Random codes, with d = 1, dmin = 0, scales of 1 and mins of 0: every weight is a small dyadic number."""
    format, weights = find_format(name), random_weights(name, *_EXACT_SHAPE, rng)
    if isinstance(format, FloatFormat):
        signs = rng.integers(0, 2, _EXACT_SHAPE) << 8 * format.block_bytes - 1
        return Weights((signs | _ONE[format.name]).astype(f"<u{format.block_bytes}").view(np.uint8), name)
    blocks = weights.raw.reshape(weights.rows, -1, format.block_bytes)
    set_bits(blocks, format.d.bits, _ONE[format.d.kind])
    if format.scales:
        set_bits(blocks, format.scales.bits, (1 - format.scales.offset) // format.scales.step)
    for bits in (part.bits for part in (format.dmin, format.mins) if part):
        set_bits(blocks, bits, 0)
    return weights


def exact_activations(tokens: int, with_peaks: bool, rng: np.random.Generator) -> NDArray[np.float32]:
    """Small whole numbers, none of them 0. A 127 in every block makes its scale 1, so int8 loses nothing."""
    x = rng.choice(np.array([-3, -2, -1, 1, 2, 3], np.float32), (tokens, _EXACT_SHAPE[1]))
    if with_peaks:
        x[:, 5::32] = 127
    return x


def _result(route: Route, weights: Weights, x: NDArray[np.float32]) -> NDArray[np.float32]:
    if not route.load([weights]):
        raise ValueError(f"{route.name} has no kernel for {weights.format}")
    route.prepare({weights.cols: x}, threads=1)
    return route.first_result()


def _corrupted(weights: Weights, x: NDArray[np.float32]) -> Weights:
    """One bit of one weight's code is flipped."""
    format, first_row = find_format(weights.format), weights._replace(raw=weights.raw[:1])
    places = [8 * format.block_bytes - 1] if isinstance(format, FloatFormat) else format.weights.parts[0].ravel()
    for place in places:  # two codes may stand for one value
        raw = weights.raw.copy()
        raw[0, place // 8] ^= 1 << place % 8
        if np.any(oracle.linear(x, first_row._replace(raw=raw[:1]), "float") != oracle.linear(x, first_row, "float")):
            return weights._replace(raw=raw)
    raise NotEquivalentError("no weight of the first block affects the product, so the check could not fail")


def _check_and_refute(
    agrees: Callable[[Weights], bool], weights: Weights, x: NDArray[np.float32], failure: str
) -> None:
    if not agrees(weights):
        raise NotEquivalentError(f"{failure}, so their times are not compared")
    if agrees(_corrupted(weights, x)):
        raise NotEquivalentError("a corrupted weight went unnoticed, so the check of equivalence proves nothing")


def _gives(route: Route, x: NDArray[np.float32], expected: NDArray[np.floating], weights: Weights) -> bool:
    return np.array_equal(_result(route, weights, x), expected)


def prove(routes: Sequence[Route], weights: Weights, x: NDArray[np.float32]) -> str:
    """Returns how it was shown. Each route also fails the same check when one of its weights is corrupted."""
    first, rng = routes[0], np.random.default_rng(0)
    if first.precision and all(route.precision == first.precision for route in routes):
        expected = _result(first, weights, x)
        for route in routes[1:]:
            _check_and_refute(partial(_gives, route, x, expected), weights, x, f"{route.name} and {first.name} differ")
        return "their bits are equal on the matrix that is timed"

    weights = exact_weights(weights.format, rng)
    for with_peaks in (False, True):
        whole = exact_activations(len(x), with_peaks, rng)
        answer = oracle.linear(whole, weights, "float")
        for route in routes:
            if with_peaks or route.precision in ("fixed", "float"):
                failure = f"{route.name} misses the integer answer in the exact regime"
                _check_and_refute(partial(_gives, route, whole, answer), weights, whole, failure)
    return "each gives the integer answer, bit for bit, in the exact regime"
