"""The benchmark: every format and token count, in cache and from RAM, beside the peers."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np

from lanewise.files.gguf import GGUFFile
from lanewise.formats import FORMATS, FloatFormat
from lanewise.gates.catalogue import layouts_of
from lanewise.gates.oracle import relative_error
from lanewise.gates.peers.worker import Peer, PeerRoute
from lanewise.gates.speed.limits import Limits
from lanewise.gates.speed.routes import OurRoute, Route
from lanewise.gates.speed.timing import alternate
from lanewise.gates.weights import Weights

RAM_BYTES = 256 << 20
CACHED_WEIGHTS = 1024 * 4096  # the most, when the matrix is a slice of a model's
ROW = 4096  # times are given for a row of this many weights, whatever the shape
_SAME_PRODUCT = 0.05  # relative L2; a peer rounds differently, and may requantise the weights


@dataclass(frozen=True)
class Workload:
    place: str  # "cache" or "RAM"
    matrices: list[Weights]  # of one format


@dataclass(frozen=True)
class PeerTime:
    name: str
    route: str
    ns_per_row: float


@dataclass(frozen=True)
class Cell:
    format: str
    layout: str
    place: str
    tokens: int
    ns_per_row: float
    gb_per_second: float  # of weights, in this layout
    limit: str  # the nearer one: "memory" or "arithmetic"
    share_of_limit: float
    peers: list[PeerTime | None]  # each on its faster route; None where it lacks the format
    ratio: float | None  # the fastest peer's time over ours
    dropped: list[str]  # the peers' routes that gave another product, and were not timed


def workloads(cached: Weights, matrices: Sequence[Weights], places: Sequence[str]) -> list[Workload]:
    """From RAM, `matrices` are repeated until they are too large for any cache."""
    many: list[Weights] = []
    size = 0
    for weights in cycle(matrices):
        if size >= RAM_BYTES and len(many) % len(matrices) == 0:
            break
        many.append(weights)
        size += weights.raw.nbytes
    return [Workload(place, [cached] if place == "cache" else many) for place in places]


def model_matrices(file: GGUFFile) -> dict[str, list[Weights]]:
    """By format, the matrices that there are kernels for. Each expert counts as one."""
    by_format = defaultdict[str, list[Weights]](list)
    for name, tensor in file.tensors.items():
        if tensor.format in FORMATS and len(tensor.shape) in (2, 3) and tensor.nbytes:
            raw = file.raw(name)
            by_format[tensor.format] += [Weights(part, tensor.format) for part in raw.reshape(-1, *raw.shape[-2:])]
    return by_format


def cached_slice(matrices: Sequence[Weights]) -> Weights:
    """The first rows of a matrix of the commonest shape."""
    ((shape, _),) = Counter(weights.raw.shape for weights in matrices).most_common(1)
    weights = next(weights for weights in matrices if weights.raw.shape == shape)
    return weights._replace(raw=weights.raw[: max(64, CACHED_WEIGHTS // weights.cols // 64 * 64)])


@dataclass(frozen=True)
class Bench:
    token_counts: Sequence[int]
    layouts: Sequence[str]
    target: str
    peers: Sequence[Peer]
    limits: Limits
    rounds: int

    def measure(self, workload: Workload) -> Iterator[list[Cell]]:
        """Yields each token count's cells, one for each layout."""
        matrices, rng = workload.matrices, np.random.default_rng(0)
        distinct = [layout for layout in self.layouts if layout in layouts_of(FORMATS[matrices[0].format])]
        ours = [OurRoute(layout, self.target) for layout in distinct or self.layouts[:1]]
        loaded = [route for peer in self.peers for route in peer.routes() if route.load(matrices)]
        for route in ours:
            route.load(matrices)
        every_route: list[Route] = [*ours, *loaded]
        rows = sum(weights.rows * weights.cols for weights in matrices) / ROW

        for tokens in self.token_counts:
            inputs = {
                cols: rng.standard_normal((tokens, cols), np.float32) for cols in sorted({w.cols for w in matrices})
            }
            for each in every_route:
                each.prepare(inputs, threads=1)
            theirs = _with_our_product(ours, loaded)
            dropped = [route.name for route in loaded if route not in theirs]
            routes: list[Route] = [*ours, *theirs]
            seconds = alternate([route.time for route in routes], self.rounds)
            ns = {route: time / rows * 1e9 for route, time in zip(routes, seconds, strict=True)}
            best = [min((r for r in theirs if r.peer is peer), key=ns.__getitem__, default=None) for peer in self.peers]
            peers = [PeerTime(route.peer.name, route.route, ns[route]) if route else None for route in best]
            yield [self._cell(workload, own.layout, tokens, own.nbytes / rows, ns[own], peers, dropped) for own in ours]

    def _cell(
        self,
        workload: Workload,
        layout: str,
        tokens: int,
        row_bytes: float,
        ns: float,
        peers: list[PeerTime | None],
        dropped: list[str],
    ) -> Cell:
        format, limits = workload.matrices[0].format, self.limits
        peak = limits.float_g_per_second if isinstance(FORMATS[format], FloatFormat) else limits.int8_g_per_second
        shares = {"arithmetic": ROW * tokens / ns / peak}
        if workload.place == "RAM":
            shares["memory"] = row_bytes / ns / limits.read_gb_per_second
        limit = max(shares, key=shares.__getitem__)
        ratio = min((peer.ns_per_row / ns for peer in peers if peer), default=None)
        rate, share = row_bytes / ns, shares[limit]
        return Cell(format, layout, workload.place, tokens, ns, rate, limit, share, peers, ratio, dropped)


def _with_our_product(ours: Sequence[Route], theirs: Sequence[PeerRoute]) -> list[PeerRoute]:
    """A peer's route that gives another is left out. One of our own is a fault."""
    expected = ours[0].first_result()

    def agrees(route: Route) -> bool:
        return relative_error(route.first_result(), expected) <= _SAME_PRODUCT

    for route in ours[1:]:
        if not agrees(route):
            raise ValueError(
                f"{route.name} and {ours[0].name} give different products, so their times are not compared"
            )
    return [route for route in theirs if agrees(route)]
