"""Messages, as OpenAI's clients send them."""

from collections.abc import Mapping, Sequence
from typing import Any


def check_conversation(messages: object) -> None:
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence):
        raise TypeError(f"messages must be a list of dicts with a role and content, not {type(messages).__name__}")
    if not messages:
        raise ValueError("there must be at least one message")
    for position, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise TypeError(f"messages[{position}] must be a dict, not {type(message).__name__}")
        if not isinstance(message.get("role"), str):
            raise ValueError(f"messages[{position}] needs a 'role', such as 'user'")
        content = message.get("content")
        if content is None and not message.get("tool_calls"):
            raise ValueError(f"messages[{position}] needs 'content'")
        if not isinstance(content, str | list | tuple | Mapping | None):
            raise TypeError(f"the content of messages[{position}] must be text, not {type(content).__name__}")


def ends_with_reply(messages: Sequence[Mapping[str, Any]]) -> bool:
    check_conversation(messages)
    return bool(messages[-1]["role"] == "assistant")
