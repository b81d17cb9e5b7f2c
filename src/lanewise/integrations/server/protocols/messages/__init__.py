"""Anthropic's `/v1/messages`, and its `count_tokens`."""

from lanewise.integrations.server.protocols.messages.events import PING, Writer
from lanewise.integrations.server.protocols.messages.request import Messages
from lanewise.integrations.server.protocols.tokens import chat_tokens
from lanewise.integrations.server.service import Exchange
from lanewise.integrations.server.wire import Json, Stream

__all__ = ["Messages", "answer", "count_tokens"]


async def answer(exchange: Exchange, request: Messages) -> Json | Stream:
    writer = Writer(request, await exchange.start(request.job()))
    return Stream(writer.events(), PING) if request.stream else await writer.whole()


async def count_tokens(exchange: Exchange, request: Messages) -> Json:
    _, model = exchange.service.find(request.model, "generate")
    return {"input_tokens": len(await chat_tokens(model, request.job()))}
