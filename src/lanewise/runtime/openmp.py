"""Runs plans on another library's OpenMP threads.

Those spin for milliseconds after each operation, so our own workers would have to take their cores from them. Here
they take the seats of a pool that has no workers, for the length of one parallel region.
"""

import ctypes
from ctypes import c_char_p, c_uint, c_void_p
from struct import pack

from lanewise.runtime import dispatch
from lanewise.runtime.pool import Pool, pool_target


class OpenMpTeam:
    """Raises `AttributeError` if neither the library nor what it depends on has GNU OpenMP's entry point."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._parallel = ctypes.CFUNCTYPE(None, c_void_p, c_char_p, c_uint, c_uint)(("GOMP_parallel", library))
        self._kernel = dispatch.serve_as_guest.address(pool_target())
        self._run_plan = dispatch.run_plan.address(pool_target())
        self.pool = Pool()
        self.pool.seat_guests()

    def run(self, threads: int, arguments: bytes) -> None:
        """`arguments` are those of `run_plan`."""
        arrived = ctypes.c_int64()
        header = pack("3q", self._run_plan, self.pool.address, ctypes.addressof(arrived))
        self._parallel(self._kernel, header + arguments, threads, 0)
