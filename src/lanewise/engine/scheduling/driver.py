"""Coroutines cannot run passes, which would block their loop. So while any is waiting, one thread does that for all."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from threading import Lock, Thread

from lanewise.engine.scheduling.request import Request

type Condition = Callable[[], object]


class Driver:
    """It goes on while a request that was awaited can advance, so passes do not wait for readers to come back."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._waiters: dict[asyncio.Future[None], Condition] = {}
        self._followed: set[Request] = set()
        self._has_thread = False

    async def wait(self, run_until: Callable[[Condition], None], requests: Iterable[Request], until: Condition) -> None:
        """`until` must hold once the requests are done."""
        future = asyncio.get_running_loop().create_future()
        with self._lock:
            if not self._has_thread:
                Thread(target=self._drive, args=[run_until], name="lanewise-driver").start()
                self._has_thread = True
            self._followed.update(requests)
            self._waiters[future] = until
        try:
            if not until():
                await future
        finally:
            with self._lock:
                self._waiters.pop(future, None)

    def _drive(self, run_until: Callable[[Condition], None]) -> None:
        while True:
            try:
                run_until(self._wake_those_ready)
            except Exception as error:  # such as a file that has changed
                with self._lock:
                    _wake(self._waiters, error)
                    self._waiters, self._followed = {}, set()
            with self._lock:
                if not (self._waiters or self._followed):
                    self._has_thread = False
                    return

    def _wake_those_ready(self) -> bool:
        """Returns whether there is nothing more to do."""
        with self._lock:
            ready = [future for future, until in self._waiters.items() if until()]
            for future in ready:
                del self._waiters[future]
            self._followed = {request for request in self._followed if not (request.is_done or request.is_paused)}
            is_idle = not (self._waiters or self._followed)
        _wake(ready, None)
        return is_idle


def _wake(futures: Iterable[asyncio.Future[None]], error: Exception | None) -> None:
    """With one call for each loop, since that costs a system call."""
    by_loop = defaultdict(list)
    for future in futures:
        by_loop[future.get_loop()].append(future)
    for loop, own in by_loop.items():
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_resolve, own, error)


def _resolve(futures: list[asyncio.Future[None]], error: Exception | None) -> None:
    for future in (each for each in futures if not each.done()):
        if error:
            future.set_exception(error)
        else:
            future.set_result(None)
