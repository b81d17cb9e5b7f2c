"""Anthropic's messages and their blocks, as a chat template's messages."""

import re
from typing import Annotated, Literal

from pydantic import Field

from lanewise.integrations.server.body import Body, Many
from lanewise.integrations.server.protocols.history import as_call, as_reply, as_result, joined, or_text, unpack
from lanewise.integrations.server.wire import Json

# Claude Code's differs between requests. Left at the head of the prompt, it would keep all the rest out of the cache.
_STAMP = re.compile(r"\Ax-anthropic-billing-header:(?: *[\w-]+=[^;\n]*;)*\n*")

type Content[T] = Annotated[Many[Annotated[T, Field(discriminator="type")]], or_text("text", type="text")]


class Cacheable(Body):
    harmless = frozenset({"cache_control"})  # every prefix is cached


class Text(Cacheable):
    harmless = Cacheable.harmless | {"citations", "parsed_output"}
    type: Literal["text"]
    text: str


class Thought(Cacheable):
    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""


class Redacted(Cacheable):
    """Only Anthropic can read it."""

    type: Literal["redacted_thinking"]
    data: str


class ToolUse(Cacheable):
    harmless = Cacheable.harmless | {"caller"}
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json = {}


class ToolReference(Cacheable):
    """What a client's search among its deferred tools has found."""

    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} can now be called."


class ToolResult(Cacheable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Content[Text | ToolReference] = []
    is_error: bool = False

    def message(self) -> Json:
        text = joined(block.text for block in self.content)
        return as_result(self.tool_use_id, f"Error: {text}" if self.is_error else text)  # templates have no such flag


class Effort(Body):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None


class SystemTurn(Cacheable):
    role: Literal["system"]
    content: Content[Text] = []
    output_config: Effort = Effort()
    clear_at: Literal["never", "next_user_message"] = "never"

    def messages(self) -> list[Json]:
        text = joined(_STAMP.sub("", block.text) for block in self.content)
        return [{"role": "system", "content": text}] if text else []


class UserTurn(Cacheable):
    role: Literal["user"]
    content: Content[Text | ToolResult]

    @property
    def results(self) -> list[ToolResult]:
        return [block for block in self.content if isinstance(block, ToolResult)]

    def messages(self) -> list[Json]:
        results = [result.message() for result in self.results]
        text = joined(block.text for block in self.content if isinstance(block, Text))
        return [*results, {"role": "user", "content": text}] if text or not results else results


class AssistantTurn(Cacheable):
    role: Literal["assistant"]
    content: Content[Text | Thought | Redacted | ToolUse]

    def messages(self) -> list[Json]:
        blocks = self.content
        reasoning = joined(each.thinking or unpack(each.signature) for each in blocks if isinstance(each, Thought))
        text = joined(each.text for each in blocks if isinstance(each, Text))
        calls = [as_call(each.id, each.name, each.input) for each in blocks if isinstance(each, ToolUse)]
        return [as_reply(reasoning, text, calls)] if reasoning or text or calls else []


type Turn = Annotated[SystemTurn | UserTurn | AssistantTurn, Field(discriminator="role")]


def as_messages(turns: list[Turn]) -> list[Json]:
    last_user = max((position for position, turn in enumerate(turns) if turn.role == "user"), default=0)
    kept = [turn for turn in turns[:last_user] if turn.role != "system" or turn.clear_at == "never"]
    return [message for turn in (*kept, *turns[last_user:]) for message in turn.messages()]


def found_tools(turns: list[Turn]) -> set[str]:
    results = [result for turn in turns if turn.role == "user" for result in turn.results]
    return {block.tool_name for result in results for block in result.content if isinstance(block, ToolReference)}
