"""The worker threads. They run only native code, so they never hold the GIL.

Threads and locks come from CPython's C API, which is the same on every OS and needs no interpreter state.
"""

import ctypes
import os
import threading
from ctypes import c_int, c_long, c_void_p
from functools import cache

from lanewise.compiler import Target
from lanewise.compiler.targets import PORTABLE
from lanewise.compiler.targets.neon import Atomics
from lanewise.runtime import dispatch, numa
from lanewise.runtime.arrays import address, aligned_bytes
from lanewise.runtime.threads import MAX_THREADS

_STACK_SIZE = 1 << 20  # kernels keep up to about 200 KiB there
_allocate_lock = ctypes.PYFUNCTYPE(c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire_lock = ctypes.PYFUNCTYPE(c_int, c_void_p, c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_release_lock = ctypes.PYFUNCTYPE(None, c_void_p)(("PyThread_release_lock", ctypes.pythonapi))
_start_thread = ctypes.PYFUNCTYPE(c_long, c_void_p, c_void_p)(("PyThread_start_new_thread", ctypes.pythonapi))


@cache
def pool_target() -> Target:
    """What the pool's own code is compiled for."""
    return PORTABLE if Atomics().missing_features else Atomics()


class Pool:
    def __init__(self) -> None:
        self._memory = aligned_bytes(dispatch.SEATS + MAX_THREADS * dispatch.SEAT_SIZE)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._memory))  # the workers outlive the interpreter
        self.address = address(self._memory)
        self.reset()

    def reset(self) -> None:
        """Forgets the workers. A forked child has none of its parent's."""
        self.size = 0
        self._growing = threading.Lock()

    def grow(self, size: int) -> int:
        """Seats `size` threads, the caller included, or as many as the OS allows. Returns how many to use."""
        with self._growing:
            if self.size == 0:
                self._memory[: dispatch.SEATS] = 0
                self._set(dispatch.ACQUIRE, ctypes.cast(_acquire_lock, c_void_p).value)
                self._set(dispatch.RELEASE, ctypes.cast(_release_lock, c_void_p).value)
                self._set(dispatch.NODES, len(numa.nodes()))
            while self.size < size and self._add_seat():
                pass
            return max(1, min(size, self.size))

    def seat_guests(self) -> None:
        """In place of `grow`: leaves every seat but the caller's for threads that are not ours, and never sleep."""
        self._memory[:] = 0
        self.grow(1)

    def _add_seat(self) -> bool:
        index = self.size
        seat, lock = dispatch.SEATS + index * dispatch.SEAT_SIZE, _allocate_lock()
        if not lock:
            return False
        _acquire_lock(lock, 1)  # a sleeper waits to take it a second time
        self._memory[seat : seat + dispatch.SEAT_SIZE] = 0
        for offset, value in (dispatch.POOL_ADDRESS, self.address), (dispatch.INDEX, index), (dispatch.LOCK, lock):
            self._set(seat + offset, value)
        serve = dispatch.serve.address(pool_target())
        # Counted first, in case of Ctrl-C: others do an empty seat's work, but a taken one must never be cleared.
        self.size += 1
        if index == 0:
            return True
        programs_own = threading.stack_size(_STACK_SIZE)
        try:
            with numa.on_node_of(index):
                return bool(_start_thread(serve, self.address + seat) != -1)
        finally:
            threading.stack_size(programs_own)

    def _set(self, offset: int, value: int | None) -> None:
        c_void_p.from_address(self.address + offset).value = value


POOL = Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL.reset)
