"""A reply as OpenAI's response, and its items."""

import asyncio
import json
import time
from collections.abc import Sequence

from lanewise.engine.sampling.logprobs import Logprob
from lanewise.integrations.server.body import given
from lanewise.integrations.server.jobs import Answer
from lanewise.integrations.server.protocols.blocks import Block, Blocks
from lanewise.integrations.server.protocols.chat import described_logprobs
from lanewise.integrations.server.protocols.history import pack
from lanewise.integrations.server.protocols.responses.request import Responses
from lanewise.integrations.server.protocols.responses.tools import INPUT, SEARCH
from lanewise.integrations.server.wire import Json, new_id

_ECHOED = {
    *("instructions", "max_output_tokens", "temperature", "top_p", "top_logprobs", "tools", "tool_choice"),
    *("parallel_tool_calls", "reasoning", "text", "metadata", "truncation"),
}
_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class Output:
    def __init__(self, request: Responses, started: Answer) -> None:
        self._request, self._started, self.blocks = request, started, Blocks(started)
        self._id, self._created = new_id(""), int(time.time())

    def begun(self) -> Json:
        head = {"id": f"resp_{self._id}", "object": "response", "created_at": self._created}
        state: Json = {"status": "in_progress", "output": [], "usage": None, "error": None, "incomplete_details": None}
        return head | {"model": self._started.name, "store": False} | self._request.model_dump(include=_ECHOED) | state

    async def finished(self) -> Json:
        items = [self.item(block, self.status(block)) for block in self.blocks.all]
        ending: Json = {"status": "completed", "completed_at": int(time.time())}
        if self._is_cut():
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return self.begun() | ending | {"output": items, "usage": await asyncio.to_thread(self._usage)}

    def status(self, block: Block) -> str:
        """Of one that has ended."""
        return "incomplete" if block.is_last and block.kind != "call" and self._is_cut() else "completed"

    def _is_cut(self) -> bool:
        return self._started.replies[0].finish_reason == "length"

    def item_id(self, block: Block) -> str:
        return f"{_PREFIXES[block.kind]}_{self._id}{block.index}"

    def item(self, block: Block, status: str) -> Json:
        item = {"id": self.item_id(block), "status": status}
        content = [] if status == "in_progress" or block.kind == "call" else [self.part(block)]
        match block.kind:
            case "text":
                return item | {"type": "message", "role": "assistant", "content": content}
            case "reasoning":
                is_packed = content and "reasoning.encrypted_content" in self._request.include
                packed = pack(block.text) if is_packed else None
                return item | given(type="reasoning", summary=[], content=content, encrypted_content=packed)
            case "call":
                return item | {"call_id": block.call_id} | self._call(block)

    def part(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": self.logprobs(block.logprobs)}

    def logprobs(self, logprobs: Sequence[Logprob]) -> list[Json]:
        return described_logprobs(self._started.model.tokenizer, logprobs) if self._request.has_logprobs else []

    def _call(self, block: Block) -> Json:
        """A tool that was never offered is given as a function, for the client to refuse."""
        tool = self._request.offered.get(block.name)
        named = given(name=tool.name, namespace=tool.namespace) if tool else {"name": block.name}
        if tool and tool.kind == SEARCH:
            return {"type": "tool_search_call", "execution": "client", "arguments": json.loads(block.text or "{}")}
        if tool and tool.kind == "custom":
            return named | {"type": "custom_tool_call", "input": _custom_input(block.text)}
        return named | {"type": "function_call", "arguments": block.text}

    def _usage(self) -> Json:
        usage = self._started.usage
        reasoning = "".join(block.text for block in self.blocks.all if block.kind == "reasoning")
        reasoned = self._started.model.tokenizer.encode(reasoning, bos=False, eos=False)
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": min(len(reasoned), usage.completion_tokens)},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }


def _custom_input(arguments: str) -> str:
    """Models that know the tool may give its one parameter another name."""
    parsed = json.loads(arguments or "{}")
    match [parsed[INPUT]] if INPUT in parsed else [*parsed.values()]:
        case [str(text)]:
            return text
    return arguments
