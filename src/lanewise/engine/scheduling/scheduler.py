"""Continuous batching: each pass serves every request that is under way, whichever thread it came from."""

import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from time import perf_counter

from lanewise.engine.graph.batch import Batch
from lanewise.engine.graph.network import Network
from lanewise.engine.scheduling.admission import Admission
from lanewise.engine.scheduling.chunks import Chunk, next_chunks, whole_texts
from lanewise.engine.scheduling.driver import Driver
from lanewise.engine.scheduling.guessing.choosing import add_guesses
from lanewise.engine.scheduling.guessing.costs import PassCosts
from lanewise.engine.scheduling.guessing.predicted import Predictor
from lanewise.engine.scheduling.request import Request
from lanewise.engine.scheduling.turns import Turns
from lanewise.engine.state.arena import Arena
from lanewise.kernels.tokens import MOST_GUESSES


class Scheduler:
    """`limit` and `plenty` are the `Arena`'s."""

    def __init__(self, network: Network, context: int, limit: int, plenty: int, costs: PassCosts) -> None:
        self.network, self.context, self._budget = network, context, (limit, plenty)
        self.costs = costs
        self.predictor = Predictor(network, network.graph.prediction) if network.graph.prediction else None
        self.passes = self.tokens_fed = 0
        self._is_causal = network.graph.layout.is_causal
        self._requests: dict[Request, None] = {}  # in the order of their arrival
        self._in_pass: list[Chunk] = []
        self._turns, self._driver, self._is_torn = Turns(), Driver(), False
        self._start_afresh()
        _SCHEDULERS.add(self)

    # These are for any thread.

    def add(self, request: Request) -> None:
        request.last_pass = self.passes
        if not request.is_done:
            self._requests[request] = None

    def run_until(self, is_ready: Callable[[], object]) -> None:
        self._turns.run_until(is_ready, self._step)

    def run_to_end(self, request: Request) -> None:
        try:
            self.run_until(lambda: request.is_done)
        finally:
            self.cancel(request)

    async def wait(self, requests: Sequence[Request], until: Callable[[], object]) -> None:
        """`run_until`, for a coroutine. If that is cancelled, so are the requests."""
        try:
            await self._driver.wait(self.run_until, requests, until)
        except BaseException:
            for request in requests:
                self.cancel(request)
            raise

    async def finish(self, requests: Sequence[Request]) -> None:
        """Adds them, and waits for them all."""
        for request in requests:
            self.add(request)
        await self.wait(requests, lambda: all(request.is_done for request in requests))

    def cancel(self, request: Request) -> None:
        if request.is_done:
            return
        request.cancel()
        if (chunks := self._in_pass) and all(chunk.request.is_done for chunk in chunks):
            self.network.stop()
        self._turns.wake_those_ready()

    @property
    def is_busy(self) -> bool:
        return self._turns.is_taken

    @property
    def load(self) -> tuple[int, int]:
        """How many requests are running, and how many are waiting."""
        live = [request for request in list(self._requests) if not request.is_done]
        running = sum(request.state is not None for request in live)
        return running, len(live) - running

    # The rest are for the thread whose turn it is.

    def _step(self) -> None:
        """An exception such as Ctrl-C can come anywhere, so while the books are being changed they count as torn."""
        if self._is_torn:
            self._start_afresh()
        chunks = self._schedule()
        start = perf_counter()
        if chunks and self._forward(chunks):
            self._is_torn = True
            self._commit(chunks)
            self._is_torn = False
            if all(chunk.count == 1 for chunk in chunks):
                self.costs.observe(
                    len(chunks), sum(len(chunk.request.guesses) for chunk in chunks), perf_counter() - start
                )

    def _schedule(self) -> list[Chunk]:
        admission, largest = self.admission, self.network.largest
        self._is_torn = True
        self._retire(admission.running)
        if len(self._requests) > len(admission.running) and admission.is_open:
            self._retire(self._requests)
            admission.admit([request for request in list(self._requests) if not (request.state or request.is_done)])
        chunks = next_chunks(admission.running, largest) if self._is_causal else whole_texts(admission.running)
        if self.predictor:
            self._make_ready_to_predict(self.predictor, chunks)
        self._is_torn = False  # while a draft model runs
        add_guesses(chunks, largest, self.costs)
        self._is_torn = True
        for chunk in chunks:
            if chunk.reaches_the_end:
                chunk.request.before_drawing()
        while not self._reserve(chunks):
            self._make_room(chunks)
        self._is_torn = False
        return chunks

    def _make_ready_to_predict(self, predictor: Predictor, chunks: list[Chunk]) -> None:
        predictor.waiting.clear()  # an interrupt may have left some
        for request, state, count in chunks:
            if count == 1 and request.draft:
                with suppress(MemoryError):
                    state.reserve(min(request.room_for_guesses, MOST_GUESSES))

    def _start_afresh(self) -> None:
        """Drops all state, which is then computed again."""
        self.admission = Admission(self.network.graph.layout, Arena(*self._budget), self.network.largest.sequences)
        for request in list(self._requests):
            request.state = request.follows = None
            request.recover()
        self._is_torn = False

    def _retire(self, requests: Iterable[Request]) -> None:
        for request in list(requests):
            if request.reader and request.reader() is None:
                request.cancel()
            if request.state and (request.is_done or request.is_paused):
                self.admission.release(request)
            if request.is_done and not request.state:
                del self._requests[request]

    def _reserve(self, chunks: list[Chunk]) -> bool:
        try:
            for request, state, count in chunks:
                state.reserve(count + len(request.guesses))
        except MemoryError:
            return False
        return True

    def _make_room(self, chunks: list[Chunk]) -> None:
        """The latest to arrive gives way, so the earliest always gets on."""
        latest = next(request for request in reversed(list(self._requests)) if request.state)
        if len(self.admission.running) > 1:
            self.admission.preempt(latest)
        elif latest.guesses or chunks[0].count > 1:
            latest.guesses, chunks[0] = (), chunks[0]._replace(count=1)
        else:
            self.admission.refuse(latest)
        chunks[:] = (chunk for chunk in chunks if chunk.request.state)

    def _forward(self, chunks: list[Chunk]) -> bool:
        batch = Batch()
        for request, state, count in chunks:
            if not self._is_causal:
                outputs = slice(1) if request.reads_first else slice(request.first_output, None)
                batch.add_whole(state, request.tokens, request.second_text, outputs)
                continue
            stop, guesses = state.length + count, request.guesses
            draws = request.draws(request.first_output, stop + len(guesses)) if stop > request.first_output else ()
            batch.add(state, [*request.tokens[state.length : stop], *guesses], count, draws)
        try:
            self._in_pass = chunks
            return self.network.forward(batch, chunks[0].request.result)
        finally:
            self._in_pass = []

    def _commit(self, chunks: list[Chunk]) -> None:
        self.passes += 1
        row = 0
        for request, state, count in chunks:
            guessed, right = len(request.guesses), 0
            if (outputs := state.length + count + guessed - request.first_output) > 0:
                if not request.is_done:
                    right = request.accept(self.network, row, self.network.drawn(row, outputs))
                row += outputs
            state.commit(request.tokens, count, right)
            if state.length in request.checkpoints:
                state.checkpoint(request.tokens)
            request.last_pass = self.passes
            self.tokens_fed += count + guessed
            if request.is_done:
                self._retire([request])

    @staticmethod
    def _after_fork() -> None:
        """The thread that was running a pass is not in the child."""
        for scheduler in _SCHEDULERS:
            scheduler._turns, scheduler._driver, scheduler._in_pass = Turns(), Driver(), []


_SCHEDULERS = weakref.WeakSet[Scheduler]()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Scheduler._after_fork)
