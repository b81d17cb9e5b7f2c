"""Ways to make a conversation plainer, for a template that cannot take it as it is. None loses any of its text."""

from collections.abc import Callable, Iterable, Iterator
from hashlib import sha256
from itertools import groupby, pairwise, takewhile

from lanewise.text.messages import REASONING_FIELDS, Message, as_text
from lanewise.text.replies.syntaxes import GENERIC, Syntax, Thinking
from lanewise.text.replies.writing import write_calls

Step = Callable[[list[Message]], Iterable[Message]]

_INSTRUCTING = "system", "developer"
_RESULTS = "tool", "ipython", "function"


def with_instruction(messages: list[Message], text: str) -> list[Message]:
    """The text goes at the end of the opening system message, which is added if there is none."""
    first, *rest = messages
    added = {"role": "system", "content": text}
    return [_joined([first, added]), *rest] if first["role"] in _INSTRUCTING else [added, *messages]


def results_as_json(messages: list[Message]) -> Iterator[Message]:
    return (message | {"content": as_text(message["content"])} for message in messages)


def link_results(messages: list[Message]) -> Iterator[Message]:
    """Gives every call an id, and every result the id and the name of its call."""
    waiting: list[Message] = []
    for position, message in enumerate(messages):
        if "tool_calls" in message:
            waiting = [{"id": f"call_{position}_{index}"} | call for index, call in enumerate(message["tool_calls"])]
            message = message | {"tool_calls": list(waiting)}
        elif message["role"] in _RESULTS and (call := _call_answered(message, waiting)):
            waiting.remove(call)
            message = {"tool_call_id": call["id"], "name": call["function"]["name"]} | message
        yield message


def _call_answered(result: Message, calls: list[Message]) -> Message | None:
    by_id = [call for call in calls if call.get("id") == result.get("tool_call_id")]
    by_name = [call for call in calls if call["function"]["name"] == result.get("name")]
    return next(iter(by_id or by_name or calls), None)


def short_ids(messages: list[Message]) -> Iterator[Message]:
    """Mistral's templates insist on nine letters or digits."""

    def shortened(fields: Message, key: str) -> Message:
        if len(old := str(fields.get(key, ""))) in (0, 9):
            return fields
        return fields | {key: sha256(old.encode()).hexdigest()[:9]}

    for message in messages:
        if "tool_calls" in message:
            message = message | {"tool_calls": [shortened(call, "id") for call in message["tool_calls"]]}
        yield shortened(message, "tool_call_id")


def one_call_at_a_time(messages: list[Message]) -> Iterator[Message]:
    """Each call after the first gets a turn of its own, just before its result."""

    def turn(call: Message) -> Message:
        return {"role": "assistant", "content": "", "tool_calls": [call]}

    first: list[Message] = []
    later: list[Message] = []
    for message in messages:
        if message["role"] not in _RESULTS:
            yield from map(turn, later)
            calls = message.get("tool_calls", [])
            first, later = calls[:1], calls[1:]
            message = message | {"tool_calls": list(first)} if first else message
        elif (call := _call_answered(message, first + later)) in first:
            first = []
        elif call:
            later.remove(call)
            yield turn(call)
        yield message
    yield from map(turn, later)


def text_before_calls(messages: list[Message]) -> Iterator[Message]:
    for message in messages:
        if "tool_calls" in message and message["content"]:
            yield {"role": message["role"], "content": message["content"]}
            message = message | {"content": ""}
        yield message


def calls_as_text(messages: list[Message], syntax: Syntax = GENERIC) -> Iterator[Message]:
    for message in messages:
        if "tool_calls" in message:
            message = dict(message)
            calls = write_calls(syntax, [call["function"] for call in message.pop("tool_calls")])
            message["content"] = syntax.margin.join(filter(None, [message["content"], calls]))
        yield message


def reasoning_as_text(messages: list[Message], thinking: Thinking) -> Iterator[Message]:
    """As the model wrote it, for a template that looks for it there."""
    before = thinking.opening + thinking.after_opening
    after = thinking.before_closing + thinking.closing + thinking.after_closing
    for message in messages:
        if message["role"] == "assistant" and (thought := message.get("reasoning_content")):
            message = message | {"content": before + as_text(thought) + after + message["content"]}
        yield message


def results_as_user(messages: list[Message]) -> Iterator[Message]:
    for message in messages:
        if message["role"] in _RESULTS:
            message = {"role": "user", "content": f"<tool_response>\n{as_text(message['content'])}\n</tool_response>"}
        yield message


def join_instructions(messages: list[Message]) -> Iterator[Message]:
    return _join_runs(messages, lambda message: message["role"] in _INSTRUCTING)


def late_instructions_as_user(messages: list[Message]) -> list[Message]:
    opening = list(takewhile(lambda message: message["role"] in _INSTRUCTING, messages))
    return [*opening, *instructions_as_user(messages[len(opening) :])]


def instructions_as_user(messages: list[Message]) -> Iterator[Message]:
    """They go in front of the user's next words, if those follow."""
    run: list[Message] = []
    for message, following in pairwise([*messages, {"role": None}]):
        run.append(message)
        if message["role"] in _INSTRUCTING and following["role"] in (*_INSTRUCTING, "user"):
            continue
        yield _joined(run) | {"role": "user"} if run[0]["role"] in _INSTRUCTING else message
        run = []


def join_turns(messages: list[Message]) -> Iterator[Message]:
    def speaker(message: Message) -> str | None:
        return message["role"] if message["role"] in ("user", "assistant") and "tool_calls" not in message else None

    return _join_runs(messages, speaker)


def _join_runs(messages: list[Message], kind: Callable[[Message], object]) -> Iterator[Message]:
    for joinable, group in groupby(messages, kind):
        run = list(group)
        yield from [_joined(run)] if joinable else run


def _joined(run: list[Message]) -> Message:
    joined = {key: value for message in reversed(run) for key, value in message.items()}
    for key in joined.keys() & {"content", *REASONING_FIELDS}:
        joined[key] = "\n\n".join(as_text(message[key]) for message in run if message.get(key))
    return joined


def fill_turns(messages: list[Message]) -> Iterator[Message]:
    """Adds blank turns, for a template that wants the user to begin, and the two sides to alternate."""
    blank_reply = {"role": "assistant", "content": " "}  # some refuse one that is empty
    for before, message in pairwise([{"role": "system"}, *messages]):
        if message["role"] == "assistant":
            has_replied = before["role"] == "assistant" and "tool_calls" not in before
            if before["role"] in _INSTRUCTING or (has_replied and "tool_calls" in message):
                yield {"role": "user", "content": ""}
            if not message["content"] and "tool_calls" not in message:
                message = message | blank_reply
        elif message["role"] == "user" and (before["role"] in _RESULTS or "tool_calls" in before):
            yield blank_reply
        yield message


def blank_reasoning(messages: list[Message]) -> Iterator[Message]:
    return ({"reasoning_content": ""} | each if each["role"] == "assistant" else each for each in messages)


# In the order in which they apply. All together leave only a user and an assistant, who take turns.
STEPS: tuple[Step, ...] = (
    results_as_json, link_results, short_ids, one_call_at_a_time, text_before_calls, calls_as_text, results_as_user,
    join_instructions, late_instructions_as_user, instructions_as_user, join_turns, fill_turns, blank_reasoning,
)  # fmt: skip

# In the order in which to try doing without them: those that change a conversation most come first.
SPARING: tuple[set[Step], ...] = (
    {calls_as_text, results_as_user}, {calls_as_text}, {results_as_user}, {instructions_as_user},
    {late_instructions_as_user}, {text_before_calls},
    {one_call_at_a_time}, {fill_turns}, {join_turns}, {join_instructions}, {short_ids}, {link_results},
    {results_as_json}, {blank_reasoning},
)  # fmt: skip


def reshape(messages: list[Message], steps: set[Step]) -> list[Message]:
    for step in filter(steps.__contains__, STEPS):
        messages = list(step(messages))
    return messages
