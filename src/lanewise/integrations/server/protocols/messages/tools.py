"""Anthropic's `tools` and `tool_choice`."""

import json
from collections.abc import Container
from typing import Annotated, Literal, get_args

from pydantic import ConfigDict, Field

from lanewise.integrations.server.body import Body, Many
from lanewise.integrations.server.protocols.history import as_choice, as_tool, joined, usually, without_hosted
from lanewise.integrations.server.protocols.messages.turns import Cacheable
from lanewise.integrations.server.wire import Json

_Search = Literal[
    "tool_search_tool_regex",
    "tool_search_tool_bm25",
    "tool_search_tool_regex_20251119",
    "tool_search_tool_bm25_20251119",
]


class Tool(Cacheable):
    harmless = Cacheable.harmless | {"eager_input_streaming", "allowed_callers"}
    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: Json | None = None
    input_examples: Many[Json] = []
    strict: bool = False
    defer_loading: bool = False

    def shown(self) -> Json:
        examples = [f"Example: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples]
        return as_tool(self.name, joined([self.description, *examples]), self.input_schema, self.strict)


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def options(self) -> Json:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("tool_choice must have a name if its type is tool, and only then")
        mode = "required" if self.type == "any" else self.type
        choice = mode if self.name is None else as_choice(self.name)
        return {"tool_choice": choice, "parallel_tool_calls": not self.disable_parallel_tool_use}


class HostedSearch(Body):
    """For deferred tools."""

    model_config = ConfigDict(extra="ignore")
    type: _Search


type Tools = Annotated[
    Many[Annotated[Tool | HostedSearch, Field(discriminator="type"), usually("custom")]],
    without_hosted("custom", *get_args(_Search)),
]


def shown_tools(tools: Tools, found: Container[str]) -> list[Json]:
    """A deferred tool waits for a search to find it, unless that search is a hosted one, which never would."""
    shows_all = any(isinstance(tool, HostedSearch) for tool in tools)
    own = [tool for tool in tools if isinstance(tool, Tool)]
    return [tool.shown() for tool in own if shows_all or not tool.defer_loading or tool.name in found]
