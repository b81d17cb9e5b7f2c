"""A reply's text, taken apart into reasoning, content and tool calls."""

from array import array
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

from lanewise.engine.sampling.logprobs import Logprob
from lanewise.text.replies import Call, Content, Part, Reasoning, ReplyForm


class Delta(NamedTuple):
    """What some more tokens add to a reply's message."""

    reasoning: str
    content: str
    tool_calls: list[dict[str, Any]]  # each is whole, and in OpenAI's shape
    logprobs: Sequence[Logprob]


class DeltaMaker:
    """With no `form`, all the text is content."""

    def __init__(self, form: ReplyForm | None, prompt: Sequence[int]) -> None:
        self._parser = form.parser() if form else None
        self._digest = blake2b(array("q", prompt), digest_size=12)

    def make(self, text: str, is_last: bool, logprobs: Sequence[Logprob] = ()) -> Delta:
        parts: list[Part] = [Content(text)]
        if self._parser:
            parts = self._parser.push(text) + (self._parser.finish() if is_last else [])
        calls = [self._with_id(part) for part in parts if isinstance(part, Call)]
        return Delta(_joined(parts, Reasoning), _joined(parts, Content), calls, logprobs)

    def _with_id(self, call: Call) -> dict[str, Any]:
        """It follows from all that came before, so it is new in its conversation, and the same on every run."""
        self._digest.update(f"{call.name} {call.arguments}".encode(errors="replace"))
        function = {"name": call.name, "arguments": call.arguments}
        return {"id": f"call_{self._digest.hexdigest()}", "type": "function", "function": function}


def _joined(parts: Iterable[Part], kind: type[Content | Reasoning]) -> str:
    return "".join(part.text for part in parts if isinstance(part, kind))


def as_message(deltas: Sequence[Delta]) -> dict[str, Any]:
    """In OpenAI's shape."""
    content, reasoning = "".join(each.content for each in deltas), "".join(each.reasoning for each in deltas)
    calls = [call for each in deltas for call in each.tool_calls]
    extras = {"reasoning_content": reasoning, "tool_calls": calls}
    message = {"role": "assistant", "content": None if calls and not content else content}
    return message | {name: value for name, value in extras.items() if value}
