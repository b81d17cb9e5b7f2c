"""What Messages and Responses both need, to turn what a client sends into a chat template's messages and tools."""

from base64 import b64decode, b64encode
from collections.abc import Iterable
from itertools import filterfalse
from typing import Any

from pydantic import BeforeValidator

from lanewise.integrations.openai import schema_of
from lanewise.integrations.server.body import given
from lanewise.integrations.server.wire import Json

_PACKED = "lanewise:"


def or_text(key: str, **others: str) -> BeforeValidator:
    """For a list that may be given as the text of its only item. A union would blame both forms for a mistake."""
    return BeforeValidator(lambda value: [{key: value, **others}] if isinstance(value, str) else value)


def usually(kind: str) -> BeforeValidator:
    """For an object whose type may be left out."""

    def typed(value: Any) -> Any:
        return value | {"type": kind} if isinstance(value, dict) and value.get("type") is None else value

    return BeforeValidator(typed)


def without_hosted(*own: str) -> BeforeValidator:
    """For a list of tools. Other types than `own` are run or defined by a vendor, so the model is not shown them."""

    def is_hosted(tool: Any) -> bool:
        return isinstance(tool, dict) and isinstance(tool.get("type"), str) and tool["type"] not in own

    return BeforeValidator(lambda tools: [*filterfalse(is_hosted, tools)] if isinstance(tools, list) else tools)


def format_schema(wanted: Json | None, field: str) -> Json | None:
    try:
        return schema_of(wanted)
    except ValueError as error:
        raise ValueError(str(error).replace("response_format", field)) from None


def joined(texts: Iterable[str]) -> str:
    return "\n".join(filter(None, texts))


def as_tool(name: str, description: str, parameters: Json | None, is_strict: bool = False) -> Json:
    parameters = parameters or {"type": "object", "properties": {}}
    function = given(name=name, description=description, parameters=parameters, strict=is_strict or None)
    return {"type": "function", "function": function}


def as_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def as_call(call_id: str, name: str, arguments: str | Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def as_result(call_id: str, text: str) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def as_reply(reasoning: str = "", text: str = "", calls: list[Json] | None = None) -> Json:
    return given(role="assistant", content=text, reasoning_content=reasoning or None, tool_calls=calls or None)


def pack(reasoning: str) -> str:
    """For a field that clients send back unread, so that the next prompt goes on from the cache. It hides nothing."""
    return _PACKED + b64encode(reasoning.encode()).decode()


def unpack(packed: str) -> str:
    """Empty for what another server made."""
    try:
        return b64decode(packed.removeprefix(_PACKED)).decode() if packed.startswith(_PACKED) else ""
    except ValueError:
        raise ValueError("a signature or an encrypted_content from this server has been changed") from None
