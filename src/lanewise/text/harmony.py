"""gpt-oss's replies, each of which is several messages: its reasoning, then an answer or a call."""

import re

from lanewise.text.messages import Message
from lanewise.text.replies.syntaxes import CHANNEL, END, MESSAGE, START

_OPENING = re.compile(r"( to=[\w.-]+)?<\|channel\|>")
_FUNCTION = re.compile(r"to=functions\.([\w.-]+)")


def with_channels_apart(message: Message) -> Message:
    """A reply that has come back as the model wrote it, in the fields that its template takes. Others are unchanged."""
    if message["role"] != "assistant" or not _OPENING.match(message["content"]):
        return message
    thoughts, texts, calls = [], [], []
    for part in message["content"].removesuffix(END).split(END + START):
        header, _, body = part.partition(MESSAGE)
        if function := _FUNCTION.search(header):
            calls.append({"name": function[1], "arguments": body})
        elif f"{CHANNEL}analysis" in header:
            thoughts.append(body)
        elif body:
            texts.append(body)
    found = {"reasoning_content": "\n".join(thoughts), "tool_calls": calls}
    return {key: value for key, value in found.items() if value} | message | {"content": "\n".join(texts)}
