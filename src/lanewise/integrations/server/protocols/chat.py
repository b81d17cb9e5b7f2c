"""OpenAI's `/v1/chat/completions`."""

from collections import Counter
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from lanewise.engine.sampling.logprobs import Logprob
from lanewise.integrations.server.body import Many, given
from lanewise.integrations.server.jobs import Answer, Job
from lanewise.integrations.server.protocols.openai import Generating, as_events, heading, usage_of
from lanewise.integrations.server.service import Exchange
from lanewise.integrations.server.wire import Json, Stream, finite
from lanewise.text import Tokenizer


class Chat(Generating):
    messages: Annotated[Many[Json], Field(min_length=1)]
    max_completion_tokens: int | None = None
    tools: Many[Json] = []
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = {}
    documents: Many[Json] | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    modalities: Many[Literal["text"]] = []
    verbosity: Literal["medium"] = "medium"

    def job(self) -> Job:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if None not in (self.max_tokens, self.max_completion_tokens) and self.max_tokens != self.max_completion_tokens:
            raise ValueError("max_tokens and max_completion_tokens disagree: give only one")
        options = self.options() | given(
            max_tokens=self.max_completion_tokens,
            tools=_own_tools(self.tools) or None,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            top_logprobs=self.top_logprobs,
            documents=self.documents,
            continue_final_message=self.continue_final_message,
            add_generation_prompt=self.add_generation_prompt,
        )
        asked: dict[str, Any] = {"variables": self.chat_template_kwargs, "reasoning_effort": self.reasoning_effort}
        return Job(model=self.model, prompts=[self.messages], options=options, n=self.n, **asked)


def _own_tools(tools: list[Json]) -> list[Json]:
    """A hosted tool, such as a web search, is one that this server lacks. So the model is not shown it."""
    if any(tool.get("type") == "custom" for tool in tools):
        raise ValueError("tools of the type custom are not supported here: use a function, or /v1/responses")
    return [tool for tool in tools if tool.get("type", "function") == "function" or "function" in tool]


async def answer(exchange: Exchange, chat: Chat) -> Json | Stream:
    started = await exchange.start(chat.job())
    if chat.stream:
        head = heading("chatcmpl-", "chat.completion.chunk", started)
        return Stream(as_events(head, _chunks(started, chat.logprobs), started, chat.stream_options))
    choices = [
        {
            "index": index,
            "message": result.message,
            "finish_reason": result.finish_reason,
            "logprobs": _logprobs(started.model.tokenizer, result.logprobs) if chat.logprobs else None,
        }
        for index, result in enumerate(await started.results())
    ]
    return heading("chatcmpl-", "chat.completion", started) | {"choices": choices, "usage": usage_of(started.usage)}


async def _chunks(started: Answer, has_logprobs: bool) -> AsyncIterator[Json]:
    def chunk(index: int, delta: Json, logprobs: Json | None = None, finish_reason: str | None = None) -> Json:
        return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}

    calls = Counter[int]()
    for index in range(len(started.replies)):
        yield chunk(index, {"role": "assistant", "content": ""})
    async for index, delta in started.deltas():
        if delta is None:
            yield chunk(index, {}, finish_reason=started.replies[index].finish_reason)
            continue
        numbered = [call | {"index": number} for number, call in enumerate(delta.tool_calls, calls[index])]
        calls[index] += len(numbered)
        parts = {"reasoning_content": delta.reasoning, "content": delta.content, "tool_calls": numbered}
        logprobs = _logprobs(started.model.tokenizer, delta.logprobs) if has_logprobs and delta.logprobs else None
        if logprobs or any(parts.values()):
            yield chunk(index, {name: part for name, part in parts.items() if part}, logprobs)


def described_logprobs(tokenizer: Tokenizer, logprobs: Sequence[Logprob]) -> list[Json]:
    def described(token: int, logprob: float) -> Json:
        piece = tokenizer.piece(token)
        return {"token": piece.decode(errors="replace"), "logprob": finite(logprob), "bytes": list(piece)}

    return [
        described(each.token, each.logprob) | {"top_logprobs": [described(*pair) for pair in each.top.items()]}
        for each in logprobs
    ]


def _logprobs(tokenizer: Tokenizer, logprobs: Sequence[Logprob]) -> Json:
    return {"content": described_logprobs(tokenizer, logprobs)}
