"""`Reply`: what `generate` and `chat` return."""

import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from copy import copy
from itertools import takewhile
from math import inf
from numbers import Real
from time import monotonic
from typing import Any, Literal, NamedTuple, Self

from lanewise.engine.deltas import Delta, DeltaMaker, as_message
from lanewise.engine.sampling.logprobs import Logprob
from lanewise.engine.sampling.options import check_number
from lanewise.engine.scheduling.generation import ContextError, Ending, FinishReason, Generated, Generation, with_texts
from lanewise.engine.scheduling.scheduler import Scheduler

_MOST_UNREAD = 64  # tokens; other requests' passes take a reply this far past its reader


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
            self._wait_past(self._read)
        return piece

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        while not (piece := self._next_piece()):
            if self._is_exhausted:
                raise StopAsyncIteration
            await self._await_past(self._read)
        return piece

    def deltas(self, interval: float = 0.0) -> Deltas:
        """What `message` is made of, from its start and as it comes: at most every `interval` seconds or 64 tokens."""
        return Deltas(self, check_number("interval", interval, Real, 0))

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

    def _past(self, read: int, not_before: float) -> Callable[[], bool]:
        """The condition that a reader of this many events waits for."""
        request = self._request
        if not self._is_wanted_whole:
            request.pause_at = read + _MOST_UNREAD

        def is_ready() -> bool:
            is_due = monotonic() >= not_before or request.is_done or request.is_paused
            return is_due and len(request.events) > read

        return is_ready

    def _wait_past(self, read: int, not_before: float = -inf) -> None:
        try:
            self._scheduler.run_until(self._past(read, not_before))
        except BaseException:
            self.cancel()
            raise

    async def _await_past(self, read: int, not_before: float = -inf) -> None:
        await self._scheduler.wait([self._request], self._past(read, not_before))

    def __await__(self) -> Generator[Any, None, Self]:
        """Runs it to its end, after which its results are there at once."""
        request = self._request
        self._is_wanted_whole, request.pause_at = True, inf
        yield from self._scheduler.wait([request], lambda: request.is_done).__await__()
        return self

    def _delta_maker(self) -> DeltaMaker:
        return DeltaMaker(self._request.form, self._request.tokens[: self._request.prompt_length])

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
    def top_logprobs(self) -> list[Mapping[int, float]]:
        """For each of `tokens`, as many of the likeliest as were asked for."""
        self._ending()
        return [event.top for event in self._generated()]

    @property
    def finish_reason(self) -> FinishReason | Literal["tool_calls"]:
        reason = self._ending().reason
        assert reason
        return "tool_calls" if reason == "stop" and "tool_calls" in self.message else reason

    @property
    def stop(self) -> str | int | None:
        """Which of the `stop` strings or tokens ended it, if any did."""
        return self._ending().stop

    @property
    def usage(self) -> Usage:
        self._ending()
        return self.usage_so_far

    @property
    def usage_so_far(self) -> Usage:
        """It does not wait."""
        return Usage(self._request.prompt_length, self._request.cached_tokens or 0, len(self._generated()))

    @property
    def message(self) -> dict[str, Any]:
        """To append to a conversation's messages. It has any `reasoning_content` and `tool_calls` apart."""
        return as_message([self._delta_maker().make(self.text, is_last=True)])


class Deltas:
    """An iterator, with `for` or `async for`. Each `Delta` has all that came since the one before.

    A reply that fills the context just ends.
    """

    def __init__(self, reply: Reply, interval: float) -> None:
        self._reply, self._request, self._maker = reply, reply._request, reply._delta_maker()
        self._read, self._interval, self._next_time = 0, interval, -inf
        self._ending: Ending | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        if self._has_ended():
            raise StopIteration
        self._reply._wait_past(self._read, self._next_time)
        return self._take()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        if self._has_ended():
            raise StopAsyncIteration
        await self._reply._await_past(self._read, self._next_time)
        return self._take()

    def _has_ended(self) -> bool:
        """An error comes after all the text."""
        if self._ending:
            self._reply._ending()
        return self._ending is not None

    def _take(self) -> Delta:
        self._next_time = monotonic() + self._interval
        pieces, logprobs = [], []
        for event in self._request.events[self._read :]:
            pieces.append(self._request.piece(self._read))
            self._read += 1
            if isinstance(event, Ending):
                self._ending = event
                break
            logprobs.append(Logprob(event.token, event.log_probability, event.top))
        return self._maker.make("".join(pieces), self._ending is not None, logprobs)
