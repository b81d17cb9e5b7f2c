"""Shares out memory among a model's weights, the workspace of its passes, and its cache."""

from collections.abc import Callable
from contextlib import suppress

from lanewise.engine.graph.network import Network
from lanewise.engine.loading.storage import Storage
from lanewise.engine.state.layout import StateLayout
from lanewise.kernels.attention.heads import PAGE
from lanewise.kernels.multiply import MAX_TOKENS
from lanewise.runtime.machine import free_memory

_MOST_IN_A_PASS = 512
_LEFT_FOR_THE_REST = 256 << 20  # of the process: the compiler and the tokenizer end it if they run out
_WORTH_KEEPING = 32_768  # tokens, or two contexts if that is more
_SNAPSHOTS_WORTH_KEEPING = 64


def pass_size(threads: int, gains_from_more: bool) -> int:
    """The most tokens in a pass. A request that arrives waits for one to end, so it is no longer than is useful.

    A product takes a tile at a time. But an expert sees only some of the tokens, and a disk is slow to read.
    """
    return _MOST_IN_A_PASS if gains_from_more else min(MAX_TOKENS * max(threads // 4, 1), _MOST_IN_A_PASS)


class Budget:
    """What is free is measured once, before the model takes any of it."""

    def __init__(self, storage: Storage, state: StateLayout, memory: int | None, tokens: int) -> None:
        """`memory` is the most that was asked for. The weights leave room to cache `tokens`, if any layout can."""
        self._storage, self._state, self._memory = storage, state, memory
        self._least_cache, self._cache = (state.size_for(count, _MOST_IN_A_PASS) for count in (PAGE, tokens))
        self._usable = _usable(free_memory())
        self._total = min(self._usable, memory or self._usable)

    def arrange(self, record: Callable[[int], Network]) -> Network:
        """Lays the weights out. `record` takes the tokens in a pass, which are few if memory is short."""
        storage = self._storage
        self._leave_room(workspace=0)
        with suppress(MemoryError):
            network = self._arrange_for(record, pass_size(storage.threads, storage.has_experts or storage.maps_weights))
            keeps_pickle = storage.maps_weights and not storage.is_in_files
            if storage.nbytes + network.nbytes + self._cache <= self._total and not keeps_pickle:
                return network
            del network
        return self._arrange_for(record, MAX_TOKENS)

    def _arrange_for(self, record: Callable[[int], Network], tokens: int) -> Network:
        network = record(tokens)  # only now is the size of its workspace known
        if not self._leave_room(network.nbytes):
            return network
        del network
        return record(tokens)

    def _leave_room(self, workspace: int) -> bool:
        """Returns whether the weights have moved."""
        storage, spare = self._storage, workspace + self._cache
        room = self._total - spare
        room_to_expand = min(room, (self._usable - spare) // 2)  # it is not worth most of the machine
        if not storage.is_in_files and storage.compact_bytes + workspace + self._least_cache <= self._total:
            room = max(room, storage.compact_bytes)  # a pickle's bytes take as much memory if they are mapped
        return storage.arrange(room, room_to_expand)

    def cache_limits(self, source: str, network: Network) -> tuple[int, int]:
        """The `Arena`'s limit, and how much of that it may fill with prefixes that nothing is using."""
        taken, memory = self._storage.nbytes + network.nbytes, self._memory
        if memory is not None and memory < taken + self._least_cache:
            raise MemoryError(f"memory is {memory:,} bytes, and {source} needs at least {taken + self._least_cache:,}")
        limit = max(self._total - taken, self._least_cache)
        if self._total == memory:
            return limit, limit
        tokens = max(_WORTH_KEEPING, 2 * network.largest.context)
        useful = self._state.size_for(tokens, tokens) + _SNAPSHOTS_WORTH_KEEPING * self._state.recurrent_size
        return limit, min(limit // 3, useful)


def _usable(free: int) -> int:
    return free - max(free // 10, min(_LEFT_FOR_THE_REST, free // 2))
