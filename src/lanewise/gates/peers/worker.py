"""A peer in a process of its own, which inherits this one's CPU affinity."""

import os
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Self

import loky
import numpy as np
from numpy.typing import NDArray

from lanewise.gates.peers.blas import BlasProduct
from lanewise.gates.peers.library import Library, library_files
from lanewise.gates.peers.product import Product
from lanewise.gates.weights import Weights

PEER_ROUTES = ("plain", "repacked", "blas")


@cache
def _library(folder: Path) -> Library:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # ggml prints as it works
    loky.process_executor._USE_PSUTIL = False  # or it takes the weights held here for a leak, and restarts this process
    library = Library(folder)
    if library.has("ggml_log_set"):
        library.call("ggml_log_set", library.function("ggml_time_us"), None)  # a callback that ignores its message
    return library


def _with_library[T](folder: Path, function: Callable[..., T], *arguments: Any) -> T:
    return function(_library(folder), *arguments)


@cache
def _product(library: Library, route: str) -> Product | BlasProduct:
    return BlasProduct(library) if route == "blas" else Product(library, repack=route == "repacked")


def _on_product(library: Library, route: str, method: str, *arguments: Any) -> Any:
    return getattr(_product(library, route), method)(*arguments)


def _project_name(library: Library) -> str:
    return "ik_llama.cpp" if library.is_ik else "llama.cpp"


class Peer:
    def __init__(self, folder: Path) -> None:
        library_files(folder)
        self.folder = folder
        # NumPy asks for huge pages for our weights, so have malloc do the same for the peer's.
        self._process = loky.ProcessPoolExecutor(1, env={"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"})
        self.name = self.run(_project_name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.shutdown(kill_workers=True)

    def run[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls `function(library, *arguments)` in the peer's process."""
        try:
            result: T = self._process.submit(_with_library, self.folder, function, *arguments).result()
        except loky.BrokenProcessPool:
            raise ValueError(f"the ggml in {self.folder} crashed: was it built for this CPU?") from None
        return result

    def routes(self) -> list[PeerRoute]:
        return [PeerRoute(self, route) for route in ("plain", "repacked")]


class PeerRoute:
    """A `Product` in a peer's process."""

    def __init__(self, peer: Peer, route: str) -> None:
        self.peer, self.route, self.name = peer, route, f"{peer.name} {route}"
        self.precision: str | None = None

    def load(self, matrices: Sequence[Weights]) -> bool:
        return bool(self.peer.run(_on_product, self.route, "load", matrices))

    def prepare(self, inputs: dict[int, NDArray[np.float32]], threads: int) -> None:
        self.peer.run(_on_product, self.route, "prepare", inputs, threads)

    def first_result(self) -> NDArray[np.float32]:
        return np.asarray(self.peer.run(_on_product, self.route, "first_result"))

    def kernel(self) -> str:
        return str(self.peer.run(_on_product, self.route, "kernel"))

    def time(self) -> float:
        return float(self.peer.run(_on_product, self.route, "time"))
