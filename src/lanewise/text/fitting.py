"""Finds the shape in which a template takes a conversation, by trying it.

A template may refuse a message, skip it, or print it as a Python repr. So it is first given a sketch of the
conversation, in which each text is a short label. The shape that is closest to the original, and in which every label
comes out, is the one that the real conversation then takes.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from lanewise.files.errors import ModelFileError
from lanewise.text.chat import ChatTemplate
from lanewise.text.messages import PART_FIELDS, REASONING_FIELDS, Message, as_text
from lanewise.text.reshaping import SPARING, STEPS, Step, instructions_as_user, late_instructions_as_user, reshape
from lanewise.text.sandbox import sharing_time

_FIRST_LABEL = 730_100_000  # labels are numbers, so that one can stand for a result that is a number
_KEY, _WORD = "sketched", "label"
_ROLES_IN_PARTS = (), ("user",), ("system", "developer", "user", "assistant", "tool")

SYSTEM, USER, REPLY = (
    {"role": role, "content": f"A sample from the {role}"} for role in ("system", "user", "assistant")
)
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "123456789", "type": "function", "function": {"name": "find", "arguments": {}}}],
}
RESULT = {"role": "tool", "content": "A sample", "tool_call_id": "123456789", "name": "find"}


@dataclass(frozen=True)
class Shape:
    steps: set[Step] = field(default_factory=set)
    arguments_as_text: bool = False
    null_content: bool = False  # beside calls
    roles_in_parts: tuple[str, ...] = ()
    thinking_in_parts: bool = False

    def of(self, messages: list[Message]) -> list[Message]:
        return [*map(self._written, reshape(messages, self.steps))]

    def _written(self, message: Message) -> Message:
        message = dict(message)
        part = {**message.pop(PART_FIELDS, {}), "type": "text", "text": message["content"]}
        if self.thinking_in_parts and (thought := message.get("reasoning_content")):
            message["content"] = [{"type": "thinking", "thinking": thought}, part]
        elif self.null_content and "tool_calls" in message and not message["content"]:
            message["content"] = None
        elif message["role"] in self.roles_in_parts:
            message["content"] = [part]
        if self.arguments_as_text and "tool_calls" in message:
            message["tool_calls"] = [_with_arguments(call, as_text(_arguments(call))) for call in message["tool_calls"]]
        return message


class Fitter:
    """`constants` are the variables that the template always gets."""

    def __init__(self, template: ChatTemplate, constants: Mapping[str, Any]) -> None:
        self._template, self._constants = template, constants
        with sharing_time():
            self._usual = self._usual_shape()
            # One for speech or for a single question leaves out earlier turns by design.
            self._shows_history = self._search([USER, REPLY, USER], constants) is not None

    def fit(self, messages: list[Message], variables: Mapping[str, Any]) -> dict[str, Any]:
        """All the variables to render, with the messages among them."""
        variables = {**self._constants, **variables}
        with sharing_time():
            if found := self._search(messages, variables):
                shape, variables = found
                return {**variables, "messages": shape.of(messages)}
            if self._shows_history and (lost := self._first_lost(messages, variables)):
                raise ValueError(f"the chat template has no place for {lost}")
        return {**variables, "messages": self._usual.of(messages)}  # the template will say why, if it refuses them

    def _usual_shape(self) -> Shape:
        """What holds for every conversation."""
        tools = {**self._constants, "tools": [completed_tool({"name": "find"})]}
        styles = [Shape(arguments_as_text=text, null_content=null) for text, null in product((False, True), repeat=2)]
        # Some print "None" for content that is null, and some write a whole turn for content that is empty.
        shape = min(
            (style for style in styles if self._takes([USER, CALL], style, tools)),
            key=lambda style: (style.arguments_as_text, len(self._try(style.of([USER, CALL]), tools) or "")),
            default=styles[0],
        )

        thought = REPLY | {"reasoning_content": "a thought"}
        plain, parted = (
            self._try(replace(shape, thinking_in_parts=parts).of([USER, thought]), tools) or ""
            for parts in (False, True)
        )
        is_dumped = "'a thought'" in parted or '"a thought"' in parted
        in_parts = "a thought" in parted and "a thought" not in plain and not is_dumped

        # One that refuses a system message here may print it elsewhere, under a role that the model has never seen.
        trials = {instructions_as_user: [SYSTEM, USER], late_instructions_as_user: [USER, REPLY, SYSTEM, USER]}
        needed: set[Step] = {step for step, messages in trials.items() if not self._takes(messages, shape, tools)}
        is_telling = self._takes([USER, REPLY, USER], shape, tools)
        return replace(shape, thinking_in_parts=in_parts, steps=needed if is_telling else set())

    def _search(self, messages: list[Message], given: Mapping[str, Any]) -> tuple[Shape, dict[str, Any]] | None:
        for roles, tools in product(_ROLES_IN_PARTS, _forms_of(given["tools"])):
            variables = {**given, "tools": tools}
            if shape := self._closest_shape(messages, replace(self._usual, roles_in_parts=roles), variables):
                return shape, variables
        return None

    def _closest_shape(self, messages: list[Message], usual: Shape, variables: Mapping[str, Any]) -> Shape | None:
        """If the usual one will not do, it starts from the plainest, and takes back each step that is not needed."""
        sketch, labels = _sketch(messages)
        verdicts: dict[str, bool] = {}

        def works(steps: set[Step]) -> bool:
            shaped = replace(usual, steps=steps).of(sketch)
            if (key := repr(shaped)) not in verdicts:  # most steps change nothing in a given conversation
                verdicts[key] = _is_whole(self._try(shaped, variables), labels, variables["tools"])
            return verdicts[key]

        if works(usual.steps):
            return usual
        steps = set(STEPS)
        for spared in SPARING:
            if works(fewer := steps - spared | usual.steps):
                steps = fewer
        return replace(usual, steps=steps) if works(steps) else None

    def _takes(self, messages: list[Message], shape: Shape, variables: Mapping[str, Any]) -> bool:
        sketch, labels = _sketch(messages)
        return _is_whole(self._try(shape.of(sketch), variables), labels, None)

    def _first_lost(self, messages: list[Message], variables: Mapping[str, Any]) -> str | None:
        """It blames what even the plainest shape loses, if the template takes that."""
        sketch, labels = _sketch(messages)
        for shape in replace(self._usual, steps=set(STEPS)), self._usual:
            if (text := self._try(shape.of(sketch), variables)) is not None:
                wanted = labels | _tool_names(variables["tools"])
                return next((owner for label, owner in wanted.items() if label not in text), "these messages")
        return None

    def _try(self, messages: list[Message], variables: Mapping[str, Any]) -> str | None:
        try:
            return self._template.render({**variables, "messages": messages})
        except ModelFileError:
            raise
        except ValueError:
            return None


def _sketch(messages: list[Message]) -> tuple[list[Message], dict[str, str]]:
    """The messages with labels for their texts; and what each label stands for."""
    sketch, labels = [], dict[str, str]()

    def label(owner: str) -> str:
        labels[new := str(_FIRST_LABEL + len(labels))] = owner
        return new

    for position, message in enumerate(messages):
        owner = f"messages[{position}], whose role is {message['role']!r:.40}"
        drawn = message | {key: "thought" for key in REASONING_FIELDS if message.get(key)}
        match message["content"]:
            case str(text):
                drawn["content"] = text and f"{_WORD}{label(owner)}"
            case dict():
                drawn["content"] = {_KEY: label(owner)}
            case list():
                drawn["content"] = [{_KEY: label(owner)}]
            case _:
                drawn["content"] = int(label(owner))
        if "tool_calls" in message:
            drawn["tool_calls"] = [_with_arguments(call, {_KEY: label(owner)}) for call in message["tool_calls"]]
        sketch.append(drawn)
    return sketch, labels


def _is_whole(text: str | None, labels: Mapping[str, str], tools: list[Message] | None) -> bool:
    if text is None or f"'{_KEY}':" in text or f"'text': '{_WORD}" in text:
        return False
    return all(label in text for label in (*labels, *_tool_names(tools)))


def _arguments(call: Message) -> Any:
    return call["function"]["arguments"]


def _with_arguments(call: Message, arguments: Any) -> Message:
    return call | {"function": call["function"] | {"arguments": arguments}}


def _tool_names(tools: list[Message] | None) -> dict[str, str]:
    names = (completed_tool(tool)["function"].get("name") for tool in tools or ())
    return {name: f"the tool {name!r:.40}" for name in names if isinstance(name, str) and name.isidentifier()}


def _forms_of(tools: list[Message] | None) -> Iterator[list[Message] | None]:
    yield tools
    if (completed := [*map(completed_tool, tools or ())]) != tools:
        yield completed


def completed_tool(tool: Message) -> Message:
    """With all that OpenAI's API lets a client leave out, and that templates count on."""
    function = tool["function"] if isinstance(tool.get("function"), dict) else tool
    function = {key: value for key, value in function.items() if key != "type" and value is not None}
    function.setdefault("description", "")
    if isinstance(parameters := function.get("parameters", {}), dict):
        function["parameters"] = {"type": "object", "properties": {}, "required": []} | parameters
    return {"type": "function", "function": function}
