"""The memory that a plan runs in, and the word that stops it."""

import ctypes
from collections.abc import Callable
from ctypes import c_int64, c_void_p

import numpy as np
from numpy.typing import NDArray

from lanewise.runtime import dispatch
from lanewise.runtime.arrays import address
from lanewise.runtime.steps import as_words

_restore_exception = ctypes.PYFUNCTYPE(None, c_void_p, c_void_p, c_void_p)(("PyErr_Restore", ctypes.pythonapi))


def _python_function(name: str) -> int | None:
    return ctypes.cast(getattr(ctypes.pythonapi, name), c_void_p).value


_interpreter = as_words(
    dispatch.Interpreter.words(
        take_gil=_python_function("PyGILState_Ensure"),
        check_signals=_python_function("PyErr_CheckSignals"),
        fetch_exception=_python_function("PyErr_Fetch"),
        release_gil=_python_function("PyGILState_Release"),
    )
)
INTERPRETER = address(_interpreter)


class Workspace:
    """For one run at a time."""

    def __init__(self, allocate: Callable[[int], NDArray[np.uint8]], size: int) -> None:
        self._memory = allocate(dispatch.CONTROL_SIZE + size)
        self.size, self.address = size, address(self._memory) + dispatch.CONTROL_SIZE
        self._stop = c_int64.from_address(address(self._memory) + dispatch.STOP)
        self._exception = (c_void_p * 3).from_address(address(self._memory) + dispatch.EXCEPTION)

    def stop(self) -> None:
        """From any thread: the run that is under way skips the rest of its work."""
        self._stop.value = 1

    def has_finished(self) -> bool:
        """After a run. If a signal's handler stopped it, this raises that handler's exception."""
        if not self._stop.value:
            return True
        if self._exception[0]:
            _restore_exception(*self._exception)
        return False
