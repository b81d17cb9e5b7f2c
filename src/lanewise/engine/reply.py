"""`Reply`: what `generate` and `chat` return."""

import os
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from functools import cache
from itertools import takewhile
from math import inf
from typing import Any, NamedTuple, Self

from lanewise.engine.scheduling.generation import ContextError, Ending, FinishReason, Generated, Generation, with_texts
from lanewise.engine.scheduling.scheduler import Scheduler

_MOST_UNREAD = 64  # tokens; other requests' passes take a reply this far past its reader
_MOST_AWAITED = 1024


@cache
def _waiters(process: int) -> ThreadPoolExecutor:
    """A thread for each reply that a coroutine awaits. In asyncio's own few, long prompts would hold up the others."""
    return ThreadPoolExecutor(_MOST_AWAITED, "lanewise")


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int  # of the prompt, that did not have to be fed
    completion_tokens: int


class Reply:
    """An iterator of pieces of new text, with `for` or `async for`. Reading any result runs it to its end.

    It is cancelled if it is dropped, or if an exception such as Ctrl-C interrupts a wait for it.
    """

    def __init__(self, scheduler: Scheduler, request: Generation) -> None:
        self._scheduler, self._request = scheduler, request
        self._read, self._is_exhausted = 0, False
        self._is_wanted_whole = False
        request.reader = weakref.ref(self)

    def __repr__(self) -> str:
        return f"<Reply, {len(self._generated())} tokens{'' if self._request.is_done else ' so far'}>"

    def cancel(self) -> None:
        """From any thread. What has been generated stays."""
        self._scheduler.cancel(self._request)

    close = cancel  # as a generator has

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        while not (piece := self._next_piece()):
            if self._is_exhausted:
                raise StopIteration
            self._wait_for_event()
        return piece

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        import asyncio  # which the caller has imported already

        while not (piece := self._next_piece()):
            if self._is_exhausted:
                raise StopAsyncIteration
            try:
                await asyncio.wrap_future(_waiters(os.getpid()).submit(self._wait_for_event))
            except asyncio.CancelledError:
                self.cancel()
                raise
        return piece

    def _next_piece(self) -> str:
        """Empty if none is waiting. An error comes after all the text."""
        events = self._request.events
        while not self._is_exhausted:
            last = events[self._read - 1] if self._read else None
            if isinstance(last, Ending):
                self._is_exhausted = True
                if last.error:
                    raise copy(last.error)  # the traceback would tie the stored one to the model, in a cycle
            elif self._read == len(events):
                break
            else:
                self._read += 1
                if piece := self._request.piece(self._read - 1):
                    return piece
        return ""

    def _wait_for_event(self) -> None:
        events, read = self._request.events, self._read
        if not self._is_wanted_whole:
            self._request.pause_at = read + _MOST_UNREAD
        try:
            self._scheduler.run_until(lambda: len(events) > read)
        except BaseException:
            self.cancel()
            raise

    def _ending(self) -> Ending:
        """A full context is not raised here, since the reply is right as far as it goes."""
        self._is_wanted_whole, self._request.pause_at = True, inf
        self._scheduler.run_to_end(self._request)
        ending = self._request.ending
        if ending.error and not isinstance(ending.error, ContextError):
            raise copy(ending.error)
        return ending

    def _generated(self) -> Sequence[Any]:
        return list(takewhile(lambda event: isinstance(event, Generated), self._request.events))

    @property
    def text(self) -> str:
        """All of it, whatever has been iterated over. If it filled the context, this raises `ContextError`."""
        if error := self._ending().error:
            raise with_texts(copy(error), [self._request.text])
        return self._request.text

    @property
    def tokens(self) -> list[int]:
        """All that were drawn, with the one that ended it."""
        self._ending()
        return [event.token for event in self._generated()]

    @property
    def logprobs(self) -> list[float]:
        """For each of `tokens`, as `log_probabilities` gives it: before any option changes the odds."""
        self._ending()
        return [event.log_probability for event in self._generated()]

    @property
    def finish_reason(self) -> FinishReason:
        reason = self._ending().reason
        assert reason
        return reason

    @property
    def usage(self) -> Usage:
        completion_tokens = len(self.tokens)
        return Usage(self._request.prompt_length, self._request.cached_tokens or 0, completion_tokens)

    @property
    def message(self) -> dict[str, Any]:
        """To append to a conversation's messages."""
        return {"role": "assistant", "content": self.text}
