"""The head-to-head: any two routes on one shape, through their public dispatch."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lanewise.compiler.targets import TARGETS, choose_target
from lanewise.formats import find_format
from lanewise.gates.peers.worker import PEER_ROUTES, Peer, PeerRoute
from lanewise.gates.speed.bench import ROW, workloads
from lanewise.gates.speed.equivalence import prove
from lanewise.gates.speed.routes import OurRoute, Route
from lanewise.gates.speed.timing import alternate, pinned
from lanewise.gates.weights import Weights
from lanewise.kernels.panels.layout import LAYOUTS
from lanewise.ops.precisions import PRECISIONS, precisions_of


class Timing(NamedTuple):
    side: str
    kernel: str
    ns_per_row: float


def _side(text: str, weights: Weights, stack: ExitStack) -> Sequence[Route]:
    """The routes that a side may take: ours is one, and a peer has its plain and its repacked one."""
    words = text.split(":")
    kinds = [[word for word in words if word in known] for known in (LAYOUTS, TARGETS, PRECISIONS)]
    if sum(map(len, kinds)) == len(words) and all(len(kind) <= 1 for kind in kinds):
        layout, target, precision = (kind[0] if kind else None for kind in kinds)
        precision = precision or precisions_of(find_format(weights.format))[0]
        return [OurRoute(layout or "compact", choose_target(target).name, precision, name=text)]
    folder, route = (":".join(words[:-1]), words[-1]) if words[-1] in PEER_ROUTES else (text, None)
    if not Path(folder).is_dir():
        names = ", ".join((*PRECISIONS, *LAYOUTS, *TARGETS))
        raise ValueError(f"{text!r} is neither a peer's folder nor a precision, layout and target from: {names}")
    peer = stack.enter_context(Peer(Path(folder)))
    if not (routes := [r for r in ([PeerRoute(peer, route)] if route else peer.routes()) if r.load([weights])]):
        raise ValueError(f"{text} has no kernel for {weights.format}")
    return routes


def _sides(texts: Sequence[str], weights: Weights, stack: ExitStack) -> list[Sequence[Route]]:
    """A comparison of precisions gains the default one, which is what users would otherwise get."""
    sides = [_side(text, weights, stack) for text in texts]
    if isinstance(first := sides[0][0], OurRoute) and {side[0].precision for side in sides} == {"fixed", "float"}:
        sides.append([OurRoute(first.layout, first.target, "int8", name="int8")])
    return sides


def _time(
    sides: Sequence[Sequence[Route]], matrices: Sequence[Weights], x: NDArray[np.float32], threads: int, rounds: int
) -> list[Timing]:
    routes, rows = [route for side in sides for route in side], sum(w.rows * w.cols for w in matrices) / ROW
    for route in routes:
        route.load(matrices)
        route.prepare({x.shape[1]: x}, threads)
        route.first_result()
    times = dict(zip(routes, alternate([route.time for route in routes], rounds), strict=True))
    fastest = (min(side, key=times.__getitem__) for side in sides)
    return [Timing(route.name, route.kernel(), times[route] / rows * 1e9) for route in fastest]


def compare(
    texts: Sequence[str], weights: Weights, tokens: int, threads: int | None, rounds: int
) -> tuple[str, list[Timing], list[Timing]]:
    """How the sides were shown to agree, their times in cache on one thread, and those from RAM on `threads`."""
    x, pooled = np.random.default_rng(0).standard_normal((tokens, weights.cols), np.float32), []
    with ExitStack() as stack:
        sides = _sides(texts, weights, stack)
        proof = prove([route for side in sides for route in side], weights, x)
        if threads:  # before pinning, which threads and processes inherit
            pooled = _time(sides, workloads(weights, [weights], ["RAM"])[0].matrices, x, threads, rounds)
    with pinned(), ExitStack() as stack:
        return proof, _time(_sides(texts, weights, stack), [weights], x, 1, rounds), pooled
