"""Continuous batching: each pass serves every reply under way, and one that ends makes room for the next."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack

from lanewise.engine.generation.reply import Reply
from lanewise.engine.network import Network

Starter = Callable[[Reply], AbstractContextManager[object]]  # starts a reply, and takes back its memory afterwards


def run_replies(network: Network, replies: Iterable[Reply], most: int, started: Starter) -> Iterator[tuple[Reply, str]]:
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
