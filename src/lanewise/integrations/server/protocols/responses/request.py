"""The body of `/v1/responses`, as a `Job`."""

from functools import cached_property
from typing import Any, Literal

from pydantic import field_validator

from lanewise.integrations.server.body import Body, Many, given
from lanewise.integrations.server.jobs import Job
from lanewise.integrations.server.protocols.history import format_schema, joined
from lanewise.integrations.server.protocols.openai import ABOUT_DELIVERY
from lanewise.integrations.server.protocols.responses.items import Items, added_tools, as_messages
from lanewise.integrations.server.protocols.responses.tools import Offered, Tools, offered_tools, tool_options
from lanewise.integrations.server.wire import Json

# Open models have no setting for this, so they are asked in words.
_VERBOSITY = {"low": "Keep your answers short.", "medium": "", "high": "Answer in full detail."}


class ReasoningConfig(Body):
    harmless = frozenset({"summary", "generate_summary"})  # the reasoning is given whole
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    context: Literal["auto", "all_turns"] = "auto"
    mode: Literal["standard"] = "standard"


class TextConfig(Body):
    format: Json = {"type": "text"}
    verbosity: Literal["low", "medium", "high"] = "medium"


class Responses(Body):
    harmless = ABOUT_DELIVERY - {"metadata"} | {
        *("client_metadata", "prompt_cache_options", "stream_options", "storage_routing", "access_programs"),
        "max_tool_calls",  # which counts only hosted tools
    }
    model: str | None = None
    instructions: str | None = None
    input: Items = []
    stream: bool = False
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_logprobs: int = 0
    include: Many[str] = []
    tools: Tools = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningConfig = ReasoningConfig()
    text: TextConfig = TextConfig()
    metadata: Json = {}
    truncation: Literal["disabled"] = "disabled"
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: Any = None

    @field_validator("previous_response_id", "conversation", "prompt", "background")
    @classmethod
    def _stateless(cls, value: Any) -> None:
        if value:
            raise ValueError("this server stores nothing, so each request must have its whole conversation and wait")

    @cached_property
    def offered(self) -> dict[str, Offered]:
        return offered_tools(self.tools, added_tools(self.input))

    @property
    def has_logprobs(self) -> bool:
        return self.top_logprobs > 0 or "message.output_text.logprobs" in self.include

    def job(self) -> Job:
        options = tool_options(self.offered, self.tool_choice) | given(
            parallel_tool_calls=self.parallel_tool_calls,
            max_tokens=self.max_output_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_logprobs=self.top_logprobs,
            schema=format_schema(self.text.format, "text.format"),
        )
        return Job(
            model=self.model, prompts=[self._messages()], options=options, reasoning_effort=self.reasoning.effort
        )

    def _messages(self) -> list[Json]:
        messages = as_messages(self.input)
        if instructions := joined([self.instructions or "", _VERBOSITY[self.text.verbosity]]):
            messages.insert(0, {"role": "system", "content": instructions})
        if not messages:
            raise ValueError("input is empty")
        return messages
