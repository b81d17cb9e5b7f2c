"""Shares out the tokens of a pass: those that are generating go first, prompts take turns, and guesses get the rest."""

from operator import attrgetter
from typing import NamedTuple

from lanewise.engine.graph.network import WHOLE_TEXTS_IN_A_PASS
from lanewise.engine.graph.recorder import Shape
from lanewise.engine.scheduling.request import Request
from lanewise.engine.state.sequence import SequenceState

_BESIDE_DECODING = 128  # the most tokens of prompts in a pass with a request that is generating, which more would stall
_last_pass = attrgetter("last_pass")


class Chunk(NamedTuple):
    """The next `count` of a request's tokens. Its guesses follow them."""

    request: Request
    state: SequenceState
    count: int  # type: ignore[assignment]

    @property
    def reaches_the_end(self) -> bool:
        return self.state.length + self.count == len(self.request.tokens)


def next_chunks(running: list[Request], largest: Shape) -> list[Chunk]:
    """A pass gives one kind of result: that of the request which has waited longest."""
    if not running:
        return []
    result = min(running, key=_last_pass).result
    chunks, prompts = list[Chunk](), list[int]()
    for request in running:
        request.guesses = ()
        if request.result is result and (state := request.state):
            if len(request.tokens) - state.length > 1:
                prompts.append(len(chunks))
            chunks.append(Chunk(request, state, 1))
    if not prompts:
        return chunks

    decoding = len(chunks) - len(prompts)
    size = min(largest.tokens, decoding + _BESIDE_DECODING) if decoding else largest.tokens
    room, outputs = size - decoding, largest.outputs - decoding
    for index in sorted(prompts, key=lambda index: chunks[index].request.last_pass):
        request, state, _ = chunks[index]
        checkpoints = (at for at in request.checkpoints if at > state.length)
        stop = min(len(request.tokens), state.length + room, request.first_output + outputs, *checkpoints)
        chunks[index] = Chunk(request, state, stop - state.length)
        room -= stop - state.length
        outputs -= max(stop - request.first_output, 0)
    return [chunk for chunk in chunks if chunk.count]


def whole_texts(running: list[Request]) -> list[Chunk]:
    """For attention that looks both ways: the text that has waited longest, and as many others as fit beside it."""
    queue = sorted(running, key=_last_pass)
    chunks, room = list[Chunk](), WHOLE_TEXTS_IN_A_PASS
    for request in queue:
        count = len(request.tokens)
        if request.state and request.result is queue[0].result and (count <= room or not chunks):
            chunks.append(Chunk(request, request.state, count))
            room -= count
    return chunks
