"""Checks messages in any shape that OpenAI's clients send, and brings them all into one.

In that shape, content is a str, except for a tool's result, which may be a dict, a list or a number. A call's arguments
are a dict. No field is None.
"""

import json
from collections.abc import Container, Mapping, Sequence
from typing import Any

Message = dict[str, Any]

PART_FIELDS = "fields of its parts"  # the key of what they have besides text, such as a language to translate into
REASONING_FIELDS = "reasoning_content", "thinking", "reasoning"

_SYNONYMS = {"developer": "system", "function": "tool"}
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}  # by type of part
_MEDIA = "image", "image_url", "input_image", "audio", "audio_url", "input_audio", "video", "video_url", "input_file"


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


def ends_with_reply(messages: Sequence[Mapping[str, Any]]) -> bool:
    check_conversation(messages)
    return bool(messages[-1]["role"] == "assistant")


def standardise(messages: Sequence[Mapping[str, Any]], known_roles: Container[str]) -> list[Message]:
    """A role with a more common synonym keeps its own name only if it is among `known_roles`."""
    check_conversation(messages)
    return [_message(message, f"messages[{position}]", known_roles) for position, message in enumerate(messages)]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _message(given: Mapping[str, Any], where: str, known_roles: Container[str]) -> Message:
    message = {key: value for key, value in given.items() if value is not None}
    role = message["role"]
    message["role"] = role = role if role in known_roles else _SYNONYMS.get(role, role)
    for key in "audio", "images":
        if message.get(key):
            raise ValueError(f"{where} has {key}, and lanewise takes only text")

    calls = message.pop("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise TypeError(f"the tool_calls of {where} must be a list, not {type(calls).__name__}")
    if "function_call" in message:
        calls = [*calls, message.pop("function_call")]
    if calls:
        message["tool_calls"] = [_call(call, f"a tool call in {where}") for call in calls]

    if role == "assistant":
        content = message.get("content", "")
        if refusal := message.pop("refusal", None):
            content = [*(_parts(content) if content else ()), {"type": "refusal", "refusal": refusal}]
        has_something = "content" in given or content or calls or message.keys() & REASONING_FIELDS
    else:
        content = message.get("content")
        has_something = "content" in (given if role in ("tool", "ipython", "function") else message)
    if not has_something:
        raise ValueError(f"{where} needs 'content'")
    if role in ("tool", "ipython", "function") and not _is_parts(content):
        message["content"] = content if content and content is not True else as_text(content)
    else:
        message |= _content(content, where, thinks=role == "assistant")

    if (field := next(filter(message.__contains__, REASONING_FIELDS), None)) is not None:  # templates vary in its name
        message |= {"thinking": message.get("thinking", message[field]), "reasoning_content": message[field]}
    return message


def _is_parts(content: Any) -> bool:
    """A tool's result can be a list of parts, or a list that is data."""

    def is_part(item: Any) -> bool:
        match item:
            case {"type": str(kind)} if kind in _TEXT_KEYS:
                return isinstance(item.get(_TEXT_KEYS[kind]), str)
            case {"type": str(kind)}:
                return kind in (*_MEDIA, "file") and bool(item.keys() & {kind, "image_url", "source", "data"})
        return False

    return isinstance(content, list | tuple) and len(content) > 0 and all(map(is_part, content))


def _parts(content: Any) -> Sequence[Any]:
    return content if isinstance(content, list | tuple) else [content]


def _content(content: Any, where: str, thinks: bool) -> Message:
    """The fields that a text, a part or a list of parts comes to."""
    if not isinstance(content, str | list | tuple | Mapping):
        raise TypeError(f"the content of {where} must be text, not {type(content).__name__}")
    texts, thoughts, others = [], [], dict[str, Any]()
    for part in _parts(content):
        match part:
            case str(text):
                texts.append(text)
            case {"type": "thinking", "thinking": str(thought)} if thinks:
                thoughts.append(thought)
            case {"type": str(kind), **fields} if kind in _TEXT_KEYS:
                if not isinstance(written := fields.pop(_TEXT_KEYS[kind], None), str):
                    raise TypeError(f"a {kind} part of {where} needs a str as its {_TEXT_KEYS[kind]!r}")
                texts.append(written)
                others |= fields  # type: ignore[arg-type]
            case {"type": kind}:
                raise ValueError(f"{where} has a part of the type {kind!r:.40}, and lanewise takes only text")
            case _:
                raise TypeError(
                    f"the content of {where} must be text or parts with a 'type', not {type(part).__name__}"
                )
    found = {"reasoning_content": "\n".join(thoughts), PART_FIELDS: others}
    return {"content": "\n".join(texts)} | {key: value for key, value in found.items() if value}


def _call(given: Any, where: str) -> Message:
    match given:
        case {"function": {"name": str()} as function}:
            rest = {key: value for key, value in given.items() if value is not None}
        case {"name": str()}:
            function = {key: value for key, value in given.items() if key not in ("id", "type")}
            rest = {"id": given["id"]} if given.get("id") is not None else {}
        case _:
            raise ValueError(f"{where} needs a 'function' with a 'name'")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments.strip() or "{}")
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the arguments of {where} are not valid JSON: {error}") from None
    if not isinstance(arguments, Mapping | None):
        raise ValueError(f"the arguments of {where} must be a JSON object, not {type(arguments).__name__}")
    return rest | {"type": rest.get("type", "function"), "function": {**function, "arguments": arguments or {}}}
