"""The scheduler has no thread. Whichever caller is waiting for something runs the next pass, for everyone."""

from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import get_ident

_LOOK_AGAIN = 0.1  # seconds: an interrupt can keep the runner from waking the others
_RUNNER = "runner"


class Turns:
    """A Ctrl-C can leave a lock held. So the turn is an entry in a dict, which is atomic, and says whose it is."""

    def __init__(self) -> None:
        self._turn: dict[str, list[int]] = {}
        self._sleepers: dict[SimpleQueue[None], Callable[[], object]] = {}

    @property
    def is_taken(self) -> bool:
        return bool(self._turn)

    def run_until(self, is_ready: Callable[[], object], step: Callable[[], None]) -> None:
        caller = [get_ident()]
        try:
            while not is_ready():
                if (runner := self._turn.setdefault(_RUNNER, caller)) is not caller:
                    if runner == caller:
                        raise RuntimeError("a signal's handler cannot wait on a model whose pass it has interrupted")
                    self._sleep(is_ready)
                    continue
                while not is_ready():
                    step()
                    if self._sleepers:
                        self.wake_those_ready()
                self._turn.clear()  # here too, in case the interrupt comes as the `finally` begins
                return
        finally:
            if _RUNNER in self._turn and self._turn[_RUNNER] is caller:  # a call here would let a second signal in
                del self._turn[_RUNNER]
            if self._sleepers:
                self._hand_over()

    def _sleep(self, is_ready: Callable[[], object]) -> None:
        bell = SimpleQueue[None]()
        try:
            self._sleepers[bell] = is_ready
            if self._turn and not is_ready():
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
        if not self._turn:
            for bell, is_ready in self._sleepers.copy().items():
                if not is_ready():
                    bell.put(None)
                    return
