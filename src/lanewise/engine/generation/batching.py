"""Continuous batching: each pass serves every reply under way, and one that ends makes room for the next."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

from lanewise.engine.generation.reply import Reply
from lanewise.engine.network import Network

Starter = Callable[[Reply], AbstractContextManager[object]]  # starts a reply, and takes back its memory afterwards
Progress = Iterator[tuple[Reply, str]]
Runner = Callable[[Iterable[Reply]], Progress]


class Outcome(NamedTuple):
    text: str  # as far as it went
    error: ValueError | TypeError | None = None


def run_replies(network: Network, most: int, started: Starter, replies: Iterable[Reply]) -> Progress:
    """Gives each reply's new text, for up to `most` at once. A reply comes for the last time when it is `done`."""
    waiting, active = iter(replies), dict[Reply, ExitStack]()
    try:
        while True:
            while len(active) < min(most, network.batch) and (reply := next(waiting, None)):
                if reply.done:
                    yield reply, ""
                    continue
                active[reply] = ExitStack()
                active[reply].enter_context(started(reply))
            if not active:
                return
            feeds, room = {}, network.batch
            for reply in sorted(active, key=lambda each: each.pending > 1):  # no prompt holds up those generating
                if room:
                    feeds[reply] = reply.feed(room)
                    room -= len(feeds[reply].tokens)
            logits = network.forward(list(feeds.values()))
            for reply, feed in feeds.items():
                text, logits = reply.accept(logits[: feed.outputs]), logits[feed.outputs :]
                if reply.done:
                    active.pop(reply).close()
                if text or reply.done:
                    yield reply, text
    finally:
        for lease in active.values():
            lease.close()


def text_of(progress: Progress) -> Iterator[str]:
    for reply, text in progress:
        if text:
            yield text
        if reply.error:
            raise reply.error


def in_order(requests: Iterable[tuple[Any, ...]], make: Callable[..., Reply], run: Runner) -> Iterator[Outcome]:
    """Each request's outcome, as soon as all those before it are in."""
    queue, pieces = deque[Reply | Outcome](), dict[Reply, list[str]]()

    def replies() -> Iterator[Reply]:
        for request in requests:
            try:
                reply = make(*request)
            except (TypeError, ValueError) as error:
                queue.append(Outcome("", error))
                continue
            queue.append(reply)
            pieces[reply] = []
            yield reply

    finished = dict[Reply, Outcome]()
    for reply, text in run(replies()):
        pieces[reply].append(text)
        if reply.done:
            finished[reply] = Outcome("".join(pieces.pop(reply)), reply.error)
        while queue and (isinstance(queue[0], Outcome) or queue[0] in finished):
            first = queue.popleft()
            yield first if isinstance(first, Outcome) else finished.pop(first)
    yield from (each for each in queue if isinstance(each, Outcome))  # all that can be left
