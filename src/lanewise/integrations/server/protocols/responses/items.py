"""The `input` of `/v1/responses`, as a chat template's messages."""

from typing import Annotated, Literal

from pydantic import AliasChoices, Field

from lanewise.integrations.server.body import Body, Many
from lanewise.integrations.server.protocols.history import (
    as_call,
    as_reply,
    as_result,
    joined,
    or_text,
    unpack,
    usually,
)
from lanewise.integrations.server.protocols.responses.tools import INPUT, SEARCH, Tools, full_name, offered_tools
from lanewise.integrations.server.wire import Json


class Part(Body):
    harmless = frozenset({"annotations", "logprobs", "parsed", "prompt_cache_breakpoint"})
    type: Literal["input_text", "output_text", "text", "refusal", "summary_text", "reasoning_text"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


type Parts = Annotated[Many[Annotated[Part, Field(discriminator="type")]], or_text("text", type="text")]


def _text(parts: Parts) -> str:
    return joined(part.text for part in parts)


class Item(Body):
    harmless = frozenset({"id", "status", "phase", "caller", "created_by", "execution", "parsed_arguments"})


class Message(Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts

    def message(self) -> Json:
        return {"role": self.role, "content": _text(self.content)}


class Reasoning(Item):
    type: Literal["reasoning"]
    summary: Parts = []
    content: Parts = []
    encrypted_content: str = ""

    def message(self) -> Json:
        return as_reply(reasoning=_text(self.content) or unpack(self.encrypted_content) or _text(self.summary))


class Call(Item):
    call_id: str
    name: str
    namespace: str | None = None

    def _with(self, arguments: str | Json) -> Json:
        return as_reply(calls=[as_call(self.call_id, full_name(self.namespace, self.name), arguments)])


class FunctionCall(Call):
    type: Literal["function_call", "tool_search_call"]
    name: str = SEARCH
    arguments: str | Json

    def message(self) -> Json:
        return self._with(self.arguments)


class CustomCall(Call):
    type: Literal["custom_tool_call"]
    input: str

    def message(self) -> Json:
        return self._with({INPUT: self.input})


class CallOutput(Item):
    harmless = Item.harmless | {"name", "namespace"}  # its call has them
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Parts = []

    def message(self) -> Json:
        return as_result(self.call_id, _text(self.output))


class SearchOutput(Item):
    type: Literal["tool_search_output"]
    call_id: str
    tools: Tools

    def message(self) -> Json:
        names = ", ".join(offered_tools([], self.tools))
        return as_result(self.call_id, f"These tools can now be called: {names}" if names else "No tool was found.")


class MoreTools(Item):
    type: Literal["additional_tools"]
    role: Literal["developer"] = "developer"
    tools: Tools


type AnyItem = Message | Reasoning | FunctionCall | CustomCall | CallOutput | SearchOutput | MoreTools
type Items = Annotated[
    Many[Annotated[AnyItem, Field(discriminator="type"), usually("message")]], or_text("content", role="user")
]


def added_tools(items: Items) -> Tools:
    return [tool for item in items if isinstance(item, SearchOutput | MoreTools) for tool in item.tools]


def as_messages(items: Items) -> list[Json]:
    """The items that one reply became are one message again, so that the prompt has what the model wrote."""
    messages: list[Json] = []
    for message in (item.message() for item in items if not isinstance(item, MoreTools)):
        if messages and messages[-1]["role"] == message["role"] == "assistant":
            message = _merged(messages.pop(), message)
        messages.append(message)
    return messages


def _merged(*replies: Json) -> Json:
    reasoning = joined(each.get("reasoning_content", "") for each in replies)
    calls = [call for each in replies for call in each.get("tool_calls", ())]
    return as_reply(reasoning, joined(each["content"] for each in replies), calls)
