"""`Job`, the one request to generate that every protocol becomes, and the `Answer` to it."""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lanewise.engine.deltas import Delta, as_message
from lanewise.engine.model import Model
from lanewise.engine.preparing import KEYWORDS
from lanewise.engine.prompts import Prompt, is_chat
from lanewise.engine.reply import Reply, Usage
from lanewise.engine.sampling.logprobs import Logprob

_NOT_VARIABLES = {*KEYWORDS, "draft", "prompt", "messages", "chat_template", "clock", "special", "tools", "most"}
_SECONDS_BETWEEN_EVENTS = 0.04  # sending one takes a core from the pass, for about half a millisecond
_NO_REASONING = "none", "minimal"
_NEAREST_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # templates know only three


@dataclass(frozen=True, kw_only=True)
class Job:
    model: str | None
    prompts: Sequence[Prompt]
    options: Mapping[str, Any]  # as `generate` takes them
    n: int = 1  # replies to each prompt
    variables: Mapping[str, Any] = field(default_factory=dict)  # a client's own, for the chat template
    reasoning_effort: str | None = None

    def keywords(self, model: Model) -> dict[str, Any]:
        """For `generate`."""
        if not is_chat(self.prompts[0]):
            return dict(self.options)
        return {"reason_first": True, **self.options, **self.template_variables(model)}

    def template_variables(self, model: Model) -> dict[str, Any]:
        """A model whose template has no say in its reasoning has no effort to set."""
        if taken := sorted(self.variables.keys() & _NOT_VARIABLES):
            raise ValueError(f"{taken[0]} is not a variable of the chat template")
        if not (effort := self.reasoning_effort):
            return dict(self.variables)
        read = model.tokenizer.template_variables(bool(self.options.get("tools")))
        switches = {
            "reasoning_effort": _NEAREST_EFFORT.get(effort, effort),
            "enable_thinking": effort not in _NO_REASONING,
        }
        return {name: value for name, value in switches.items() if name in read} | dict(self.variables)


class Result(NamedTuple):
    message: dict[str, Any]
    finish_reason: str
    logprobs: list[Logprob]


class Answer:
    """A job's replies, by prompt and then by choice."""

    def __init__(self, name: str, model: Model, replies: list[Reply], n: int, on_start: Callable[[], None]) -> None:
        self.name, self.model, self.replies = name, model, replies
        self._n, self._on_start = n, on_start

    @property
    def usage(self) -> Usage:
        """So far. A prompt counts once, however many choices it has."""
        usages = [reply.usage_so_far for reply in self.replies]
        firsts = usages[:: self._n]
        prompt, cached = sum(each.prompt_tokens for each in firsts), sum(each.cached_tokens for each in firsts)
        return Usage(prompt, cached, sum(each.completion_tokens for each in usages))

    async def deltas(self) -> AsyncGenerator[tuple[int, Delta | None]]:
        """Each with its reply's index, and None where that ends. They share passes, so they are read in turn."""
        streams = {index: reply.deltas(_SECONDS_BETWEEN_EVENTS) for index, reply in enumerate(self.replies)}
        has_started = False
        while streams:
            for index, stream in list(streams.items()):
                if (delta := await anext(stream, None)) is None:
                    del streams[index]
                if not has_started:
                    has_started = True
                    self._on_start()
                yield index, delta

    async def results(self) -> list[Result]:
        await anext(self.replies[0].deltas())
        self._on_start()
        return [_result(await reply) for reply in self.replies]


def _result(reply: Reply) -> Result:
    deltas = list(reply.deltas())
    return Result(as_message(deltas), reply.finish_reason, [each for delta in deltas for each in delta.logprobs])
