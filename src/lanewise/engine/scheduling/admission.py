"""Which requests hold state: those that fit in memory, and have no prefix to wait for."""

from contextlib import suppress
from operator import attrgetter

from lanewise.engine.scheduling.request import Request
from lanewise.engine.state.arena import Arena
from lanewise.engine.state.layout import NO_WINDOW, StateLayout
from lanewise.engine.state.prefixes import Block, Prefix, PrefixCache, common_length
from lanewise.engine.state.sequence import WINDOWS_KEPT, SequenceState

_WORTH_SHARING = 32  # tokens
_BEFORE_THE_END = 16  # tokens of a prompt, which a chat template may write differently once the turn is over


class Admission:
    def __init__(self, layout: StateLayout, arena: Arena, most: int) -> None:
        self.running: list[Request] = []  # sorted by their tokens, so that those which share pages are neighbours
        self.arena, self._layout, self._most = arena, layout, most
        self._prefixes = PrefixCache(layout)
        self._is_closed = False  # once memory is short, until a request leaves: more would only push each other out

    @property
    def is_open(self) -> bool:
        return not self._is_closed and len(self.running) < self._most

    def admit(self, waiting: list[Request]) -> None:
        """In order, as many as can be."""
        for request in waiting:
            if not self.is_open:
                return
            if not request.is_paused and not _is_following(request):
                self._try_to_start(request)

    def _try_to_start(self, request: Request) -> None:
        if self._layout.least_size(len(request.tokens)) > self.arena.limit:
            request.fail(self._too_long(request))
            return
        if not self._layout.is_causal:  # a prefix's keys depend on what follows it
            request.shares_state = False
        reusable = request.tokens[: request.first_output] if request.shares_state else []
        prefix = self._prefixes.longest(reusable)
        if self._find_leader(request, reusable, prefix.length):
            return
        seen = self._prefixes.seen(reusable)
        with suppress(MemoryError):
            request.state = self._fork(request, prefix)
        if not request.state:
            if self.running:
                self._is_closed = True
            else:
                self.refuse(request)
            return
        if request.cached_tokens is None:
            request.cached_tokens = request.state.length
        likely = seen, request.first_turn_end, request.first_output - _BEFORE_THE_END
        request.checkpoints |= {at for at in likely if at >= prefix.length + _WORTH_SHARING and not self._rewinds(at)}
        self.running.append(request)
        self.running.sort(key=attrgetter("tokens"))

    def _fork(self, request: Request, prefix: Prefix) -> SequenceState:
        root = self._prefixes.root if request.shares_state else Block()
        try:
            state = SequenceState(self._layout, self.arena, root, prefix)
        except MemoryError:  # there is no room for both a page and its copy
            state = SequenceState(self._layout, self.arena, root, Prefix([], 0))
        try:
            state.reserve_prompt(len(request.tokens), (other.state for other in self.running if other.state))
        except MemoryError:
            state.release()
            raise
        return state

    def _find_leader(self, request: Request, tokens: list[int], cached: int) -> bool:
        """If a running request is about to feed more of its tokens, it waits for that one."""
        ahead, best = slice(cached, cached + _WORTH_SHARING), 0
        for other in self.running if len(tokens) >= ahead.stop else ():
            if other.state and other.shares_state and other.tokens[ahead] == tokens[ahead]:
                shared = min(common_length(other.tokens, tokens), other.first_output)
                if shared > max(best, other.state.length, ahead.stop - 1):
                    request.follows, best = (other, shared), shared
        if request.follows:
            request.follows[0].checkpoints.add(best)
        return request.follows is not None

    def _rewinds(self, length: int) -> bool:
        """Whether the pages that a sequence leaves behind are enough to fork from here, with no checkpoint."""
        has_windows = any(group.window != NO_WINDOW for group in self._layout.groups)
        return not self._layout.recurrent_size and (length <= WINDOWS_KEPT or not has_windows)

    def release(self, request: Request) -> None:
        """Its state stays in the prefix cache while there is room, so it may soon run again at little cost."""
        assert request.state
        if request.shares_state and request.keeps_its_end:
            request.state.checkpoint(request.tokens)
        request.state.release()
        if request.is_done and request.keeps_its_end:
            self.arena.count_request()
        request.state, self._is_closed = None, False
        self.running.remove(request)

    def preempt(self, request: Request) -> None:
        self.release(request)
        self._is_closed = True

    def refuse(self, request: Request) -> None:
        """It has had all the memory to itself, and that was not enough."""
        if request.state:
            self.release(request)
        self.arena.give_back()  # in case it was the OS that had no more
        request.fail(self._too_long(request))

    def _too_long(self, request: Request) -> MemoryError:
        count, limit = len(request.tokens), self.arena.limit
        return MemoryError(f"{count:,} tokens do not fit in memory: at most {limit:,} bytes are left for the cache")


def _is_following(request: Request) -> bool:
    if request.follows:
        leader, shared = request.follows
        if leader.state and leader.state.length < shared:
            return True
    request.follows = None
    return False
