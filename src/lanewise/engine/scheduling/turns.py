"""The scheduler has no thread. Whichever caller is waiting for something runs the next pass, for everyone."""

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

_LOOK_AGAIN = 0.1  # seconds: an interrupt can keep the runner from waking the others


class Turns:
    """It uses only primitives that are written in C, which a Ctrl-C cannot leave half done."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._sleepers: dict[SimpleQueue[None], Callable[[], object]] = {}

    def run_until(self, is_ready: Callable[[], object], step: Callable[[], None]) -> None:
        try:
            while not is_ready():
                if self.lock.locked():
                    self._sleep(is_ready)
                    continue
                with self.lock:
                    if not is_ready():
                        step()
                self.wake_those_ready()
        finally:
            self._hand_over()

    def _sleep(self, is_ready: Callable[[], object]) -> None:
        bell = SimpleQueue[None]()
        try:
            self._sleepers[bell] = is_ready
            if self.lock.locked() and not is_ready():
                with suppress(Empty):
                    bell.get(timeout=_LOOK_AGAIN)
        finally:
            self._sleepers.pop(bell, None)

    def wake_those_ready(self) -> None:
        for bell, is_ready in self._sleepers.copy().items():
            if is_ready():
                bell.put(None)

    def _hand_over(self) -> None:
        """This caller is leaving, so another must run the passes."""
        if self._sleepers and not self.lock.locked():
            for bell, is_ready in self._sleepers.copy().items():
                if not is_ready():
                    bell.put(None)
                    return
