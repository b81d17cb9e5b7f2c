"""OpenAI's `/v1/responses`, without its state: each request has the whole conversation."""

from lanewise.integrations.server.protocols.responses.events import KEEP_ALIVE, events
from lanewise.integrations.server.protocols.responses.output import Output
from lanewise.integrations.server.protocols.responses.request import Responses
from lanewise.integrations.server.service import Exchange
from lanewise.integrations.server.wire import Json, Stream

__all__ = ["Responses", "answer"]


async def answer(exchange: Exchange, request: Responses) -> Json | Stream:
    output = Output(request, await exchange.start(request.job()))
    if request.stream:
        return Stream(events(output), KEEP_ALIVE)
    await output.blocks.finish()
    return await output.finished()
