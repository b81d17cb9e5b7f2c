"""Shares out memory among a model's weights, the workspace of its passes, and its cache."""

from collections.abc import Callable

from lanewise.engine.graph.network import Network
from lanewise.engine.loading.storage import Storage
from lanewise.kernels.attention.heads import PAGE
from lanewise.kernels.multiply import MAX_TOKENS
from lanewise.runtime.machine import free_memory

MOST_IN_A_PASS = 512
_LEFT_FOR_THE_REST = 256 << 20  # of the process: the compiler and the tokenizer end it if they run out
_WORTH_KEEPING = 32_768  # tokens, or two contexts if that is more
_SNAPSHOTS_WORTH_KEEPING = 64


def pass_size(threads: int, gains_from_more: bool) -> int:
    """The most tokens in a pass. A request that arrives waits for one to end, so it is no longer than is useful.

    A product takes a tile at a time. But an expert sees only some of the tokens, and a disk is slow to read.
    """
    return MOST_IN_A_PASS if gains_from_more else min(MAX_TOKENS * max(threads // 4, 1), MOST_IN_A_PASS)


class Budget:
    """`memory` is the most that was asked for. What is free is measured once, before the model takes any of it."""

    def __init__(self, storage: Storage, memory: int | None) -> None:
        self._storage, self._memory = storage, memory
        self._usable = _usable(free_memory())
        self._usable_once_unmapped = _usable(free_memory(unmapping=storage.mapped_bytes))

    def arrange(self, record: Callable[[int], Network], cache: int) -> Network:
        """Lays the weights out to leave room for `cache`, if any layout can. `record` takes the tokens in a pass."""
        storage = self._storage
        self._leave(cache)
        for tokens in pass_size(storage.threads, storage.has_experts or storage.maps_weights), MAX_TOKENS:
            network = record(tokens)  # only now is the size of its workspace known
            if self._leave(cache + network.nbytes):
                del network
                network = record(tokens)
            if storage.nbytes + network.nbytes + cache <= self._capped(self._usable):
                break
        return network

    def _leave(self, spare: int) -> bool:
        """Expanding is only a little faster, so it never takes over half of what is free."""
        room = self._capped(self._usable) - spare
        return self._storage.arrange(room, min(room, (self._usable - spare) // 2))

    def _capped(self, size: int) -> int:
        return min(size, self._memory or size)

    def cache_limits(self, source: str, network: Network) -> tuple[int, int]:
        """The `Arena`'s limit, and how much of that it may fill with prefixes that nothing is using."""
        storage, memory, layout = self._storage, self._memory, network.graph.layout
        taken, least = storage.nbytes + network.nbytes, layout.size_for(PAGE, network.largest.tokens)
        if memory is not None and memory < taken + least:
            raise MemoryError(f"memory is {memory:,} bytes, and {source} needs at least {taken + least:,}")
        total = self._capped(self._usable if storage.maps_weights else self._usable_once_unmapped)
        limit = max(total - taken, least)
        if total == memory:
            return limit, limit
        tokens = max(_WORTH_KEEPING, 2 * network.largest.context)
        useful = layout.size_for(tokens, tokens) + _SNAPSHOTS_WORTH_KEEPING * layout.recurrent_size
        return limit, min(limit // 3, useful)


def _usable(free: int) -> int:
    return free - max(free // 10, min(_LEFT_FOR_THE_REST, free // 2))
