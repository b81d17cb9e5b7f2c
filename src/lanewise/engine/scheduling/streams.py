"""Long streams of requests, of which only some are under way at a time."""

from collections import deque
from collections.abc import Iterable, Iterator

from lanewise.engine.scheduling.request import Request
from lanewise.engine.scheduling.scheduler import Scheduler


def in_order[R: Request](scheduler: Scheduler, requests: Iterable[R | Exception], most: int) -> Iterator[R | Exception]:
    """Gives each request once it and all before it are done. It takes the next only when fewer than `most` are not."""
    waiting, queue, active = iter(requests), deque[R | Exception](), list[R]()
    try:
        while True:
            active[:] = (request for request in active if not request.is_done)
            while len(active) < most and (request := next(waiting, None)) is not None:
                queue.append(request)
                if not isinstance(request, Exception):
                    active.append(request)
                    scheduler.add(request)
                elif queue[0] is request:
                    yield queue.popleft()
            if not queue:
                return
            while queue and (isinstance(queue[0], Exception) or queue[0].is_done):
                yield queue.popleft()
            if active:
                scheduler.run_until(lambda: True in [request.is_done for request in active])
    finally:
        for request in active:
            scheduler.cancel(request)
