"""The body of `/v1/messages`, as a `Job`."""

from typing import Annotated, Literal

from pydantic import Field

from lanewise.integrations.server.body import Body, Many, Stops, given
from lanewise.integrations.server.jobs import Job
from lanewise.integrations.server.protocols.history import format_schema
from lanewise.integrations.server.protocols.messages.tools import ToolChoice, Tools, shown_tools
from lanewise.integrations.server.protocols.messages.turns import (
    Cacheable,
    Content,
    Effort,
    SystemTurn,
    Text,
    Turn,
    as_messages,
    found_tools,
)
from lanewise.integrations.server.wire import Json

_BUDGETS = {"low": 4096, "medium": 16384}  # each effort is for a budget of fewer tokens than this


class Thinking(Body):
    harmless = frozenset({"block_binding"})  # no signature is bound to its conversation
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    display: Literal["summarized", "updates", "titles", "omitted"] = "summarized"

    @property
    def effort(self) -> str:
        if (budget := self.budget_tokens) is None:
            return "medium"
        return next((effort for effort, limit in _BUDGETS.items() if budget < limit), "high")


class OutputConfig(Effort):
    format: Json | None = None


class KeepAll(Body):
    type: Literal["all"]


class IdleEdit(Body):
    """Claude Code sends this, which removes nothing."""

    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | KeepAll


class ContextManagement(Body):
    edits: Many[IdleEdit] = []


class Messages(Cacheable):
    harmless = Cacheable.harmless | {
        *("metadata", "service_tier", "speed", "inference_geo", "diagnostics", "billing_policy", "fallbacks"),
        *("fallback_credit_token", "server_timeout_minutes"),
    }
    model: str | None = None
    system: Content[Text] = []
    messages: Annotated[Many[Turn], Field(min_length=1)]
    stream: bool = False
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop_sequences: Stops = []
    tools: Tools = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Json | None = None  # as older clients send `output_config.format`
    context_management: ContextManagement = ContextManagement()
    mcp_servers: Annotated[Many[Json], Field(max_length=0)] = []

    def job(self) -> Job:
        messages = as_messages([SystemTurn(role="system", content=self.system), *self.messages])
        if not messages:
            raise ValueError("messages has no content")
        options = self.tool_choice.options() | given(
            max_tokens=self.max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            stop=[*filter(None, self.stop_sequences)],
            tools=shown_tools(self.tools, found_tools(self.messages)) or None,
            schema=self._schema(),
        )
        if messages[-1]["role"] == "assistant":
            _check_prefill(messages[-1], options)
            options["continue_final_message"] = True
        return Job(model=self.model, prompts=[messages], options=options, reasoning_effort=self._effort())

    def _schema(self) -> Json | None:
        if self.output_config.format and self.output_format:
            raise ValueError("give only one of output_config.format and output_format")
        return format_schema(self.output_config.format or self.output_format, "output_config.format")

    def _effort(self) -> str | None:
        if self.thinking and self.thinking.type == "disabled":
            return "none"
        configs = [self.output_config, *(turn.output_config for turn in self.messages if turn.role == "system")]
        if latest := next((each.effort for each in reversed(configs) if each.effort), None):
            return latest
        return self.thinking.effort if self.thinking else None


def _check_prefill(last: Json, options: Json) -> None:
    if "tool_calls" in last:
        raise ValueError("messages ends with a tool_use block, which needs its tool_result")
    if "schema" in options:
        raise ValueError("output_config.format cannot go with a last message of the assistant's")
