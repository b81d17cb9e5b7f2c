"""The events that add up to a response."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from itertools import count

from lanewise.integrations.server.errors import EXPECTED, ApiError
from lanewise.integrations.server.protocols.blocks import Step
from lanewise.integrations.server.protocols.responses.output import Output
from lanewise.integrations.server.wire import Json, event

type Event = tuple[str, Json]

KEEP_ALIVE = event({"type": "keepalive"}, "keepalive")  # Codex takes a comment for silence

_TEXT_EVENTS = {"reasoning": "reasoning_text", "text": "output_text"}
_CALL_EVENTS = {
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}


async def events(output: Output) -> AsyncGenerator[str]:
    numbers = count()
    async for name, fields in _all(output):
        kind = f"response.{name}"
        yield event({"type": kind, "sequence_number": next(numbers)} | fields, kind)


async def _all(output: Output) -> AsyncIterator[Event]:
    begun = output.begun()
    yield "created", {"response": begun}
    yield "in_progress", {"response": begun}
    try:
        async for step in output.blocks.steps():
            for each in _of_step(output, step):
                yield each
    except EXPECTED as error:  # without this event, Codex sends the same request again
        cause = {"code": ApiError.of(error).code or "invalid_prompt", "message": str(error)}
        yield "failed", {"response": begun | {"status": "failed", "error": cause}}
        raise
    finished = await output.finished()
    yield finished["status"], {"response": finished}


def _of_step(output: Output, step: Step) -> Iterator[Event]:
    block = step.block
    place = {"output_index": block.index}
    if step.stage == "start":
        yield "output_item.added", place | {"item": output.item(block, "in_progress")}
    for name, fields in _of_call(output, step) if block.kind == "call" else _of_text(output, step):
        yield name, place | {"item_id": output.item_id(block)} | fields
    if step.stage == "end":
        yield "output_item.done", place | {"item": output.item(block, output.status(block))}


def _of_text(output: Output, step: Step) -> Iterator[Event]:
    block, name, place = step.block, _TEXT_EVENTS[step.block.kind], {"content_index": 0}
    match step.stage:
        case "start":
            yield "content_part.added", place | {"part": output.part(block)}
        case "more":
            logprobs = output.logprobs(step.logprobs)
            if step.text or logprobs:
                yield f"{name}.delta", place | {"delta": step.text, "logprobs": logprobs}
        case "end":
            yield f"{name}.done", place | {"text": block.text, "logprobs": output.logprobs(block.logprobs)}
            yield "content_part.done", place | {"part": output.part(block)}


def _of_call(output: Output, step: Step) -> Iterator[Event]:
    """A call comes whole."""
    if step.stage == "more" and (item := output.item(step.block, "completed"))["type"] in _CALL_EVENTS:
        name, key = _CALL_EVENTS[item["type"]]
        yield f"{name}.delta", {"delta": item[key]}
        yield f"{name}.done", {"name": item["name"], key: item[key]}
