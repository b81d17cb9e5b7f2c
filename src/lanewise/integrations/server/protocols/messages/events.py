"""A reply as Anthropic's message, or as the events that add up to it."""

import json
from collections.abc import AsyncGenerator, Iterator
from typing import Any

from lanewise.integrations.server.jobs import Answer
from lanewise.integrations.server.protocols.blocks import Block, Blocks, Step
from lanewise.integrations.server.protocols.history import pack
from lanewise.integrations.server.protocols.messages.request import Messages
from lanewise.integrations.server.wire import Json, event, new_id

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def _event(kind: str, **fields: Any) -> str:
    return event({"type": kind, **fields}, kind)


PING = _event("ping")


class Writer:
    def __init__(self, request: Messages, started: Answer) -> None:
        self._request, self._started, self._blocks = request, started, Blocks(started)
        self._omits_thinking = request.thinking is not None and request.thinking.display == "omitted"

    async def whole(self) -> Json:
        await self._blocks.finish()
        return self._message() | self._ending()

    async def events(self) -> AsyncGenerator[str]:
        yield _event("message_start", message=self._message())
        async for step in self._blocks.steps():
            for each in self._events(step):
                yield each
        yield _event("message_delta", delta=self._ending(), usage=self._usage())
        yield _event("message_stop")

    def _events(self, step: Step) -> Iterator[str]:
        block, is_reasoning = step.block, step.block.kind == "reasoning"
        match step.stage:
            case "start":
                yield _event("content_block_start", index=block.index, content_block=self._content(block))
            case "more" if step.text and not (is_reasoning and self._omits_thinking):
                kind, key = _DELTAS[block.kind]
                yield _event("content_block_delta", index=block.index, delta={"type": kind, key: step.text})
            case "end":
                if is_reasoning:
                    signed = {"type": "signature_delta", "signature": self._content(block)["signature"]}
                    yield _event("content_block_delta", index=block.index, delta=signed)
                yield _event("content_block_stop", index=block.index)

    def _content(self, block: Block) -> Json:
        match block.kind:
            case "text":
                return {"type": "text", "text": block.text}
            case "call":
                arguments = json.loads(block.text or "{}")
                return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
            case "reasoning":
                shown, packed = ("", block.text) if self._omits_thinking else (block.text, "")
                return {"type": "thinking", "thinking": shown, "signature": pack(packed) if block.text else ""}

    def _message(self) -> Json:
        return {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self._started.name,
            "content": [*map(self._content, self._blocks.all)],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _usage(self) -> Json:
        """Anthropic's counts of input do not overlap: clients add them up."""
        usage = self._started.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }

    def _ending(self) -> Json:
        reason = self._stop_reason()
        sequence = self._started.replies[0].stop if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _stop_reason(self) -> str:
        reply = self._started.replies[0]
        match reply.finish_reason:
            case "tool_calls":
                return "tool_use"
            case "length" if self._started.usage.completion_tokens == self._request.max_tokens:
                return "max_tokens"
            case "length":
                return "model_context_window_exceeded"
        return "stop_sequence" if reply.stop in self._request.stop_sequences else "end_turn"
