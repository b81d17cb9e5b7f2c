"""A reply as blocks that start, grow and end one after another, which is how Messages and Responses both have it."""

from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from lanewise.engine.sampling.logprobs import Logprob
from lanewise.integrations.server.jobs import Answer

type Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    """As far as it has come. A call's text is its arguments."""

    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    text: str = ""
    logprobs: list[Logprob] = field(default_factory=list)
    is_last: bool = False  # which is known only once the reply has ended


class Step(NamedTuple):
    stage: Literal["start", "more", "end"]
    block: Block
    text: str = ""
    logprobs: Sequence[Logprob] = ()


class Blocks:
    """Those of an answer's only reply. `all` has the ones that have started."""

    def __init__(self, started: Answer) -> None:
        self._started = started
        self.all: list[Block] = []

    async def steps(self) -> AsyncIterator[Step]:
        """Calls wait for the end, so that the blocks do not depend on how many tokens came in one delta."""
        calls, unsent = [], list[Logprob]()
        async for _, delta in self._started.deltas():
            if delta is None:
                break
            calls += delta.tool_calls
            unsent += delta.logprobs
            for step in self._add("reasoning", delta.reasoning) if delta.reasoning else ():
                yield step
            if delta.content or self._is_in("text"):
                for step in self._add("text", delta.content, unsent):
                    yield step
                unsent = []
        for call in calls:
            for step in self._start("call", call["id"], call["function"]["name"]):
                yield step
            yield self._extend(call["function"]["arguments"])
        for step in () if self.all else self._add("text", "", unsent):  # clients take a first block for granted
            yield step
        self.all[-1].is_last = True
        yield Step("end", self.all[-1])

    async def finish(self) -> None:
        async for _ in self.steps():
            pass

    def _is_in(self, kind: Kind) -> bool:
        return bool(self.all) and self.all[-1].kind == kind

    def _add(self, kind: Kind, text: str, logprobs: Sequence[Logprob] = ()) -> Iterator[Step]:
        if not self._is_in(kind):
            yield from self._start(kind)
        yield self._extend(text, logprobs)

    def _start(self, kind: Kind, call_id: str = "", name: str = "") -> Iterator[Step]:
        if self.all:
            yield Step("end", self.all[-1])
        self.all.append(Block(kind, len(self.all), call_id, name))
        yield Step("start", self.all[-1])

    def _extend(self, text: str, logprobs: Sequence[Logprob] = ()) -> Step:
        block = self.all[-1]
        block.text += text
        block.logprobs += logprobs
        return Step("more", block, text, logprobs)
