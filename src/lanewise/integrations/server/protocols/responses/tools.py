"""The tools of `/v1/responses`. A chat template knows only functions, so the model is shown each kind as one."""

from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from lanewise.integrations.server.body import Body, Many
from lanewise.integrations.server.protocols.history import as_choice, as_tool, joined, without_hosted
from lanewise.integrations.server.wire import Json

INPUT = "input"  # the one parameter of the function that stands for a custom tool
SEARCH = "tool_search"


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


class Named(Body):
    harmless = frozenset({"allowed_callers", "output_schema"})  # both are for hosted programs that call tools
    name: str
    description: str = ""
    defer_loading: bool = False


class Function(Named):
    type: Literal["function"]
    parameters: Json | None = None
    strict: bool = False

    def shown(self, name: str, preface: str) -> Json:
        return as_tool(name, joined([preface, self.description]), self.parameters, self.strict)


class Format(Body):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class Custom(Named):
    type: Literal["custom"]
    format: Format = Format()

    def shown(self, name: str, preface: str) -> Json:
        syntax, definition = self.format.syntax, self.format.definition
        about = "The whole input, as plain text." + (
            f" It must match this {syntax}:\n{definition}" if definition else ""
        )
        properties = {INPUT: {"type": "string", "description": about}}
        parameters = {"type": "object", "properties": properties, "required": [INPUT], "additionalProperties": False}
        return as_tool(name, joined([preface, self.description]), parameters)


class Search(Body):
    """For deferred tools."""

    type: Literal["tool_search"]
    execution: Literal["server", "client"] = "server"
    description: str = ""
    parameters: Json | None = None


class Namespace(Body):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: Many[Annotated[Function | Custom, Field(discriminator="type")]]


type Tools = Annotated[
    Many[Annotated[Function | Custom | Namespace | Search, Field(discriminator="type")]],
    without_hosted("function", "custom", "namespace", SEARCH),
]


class Offered(NamedTuple):
    """What the client calls a tool, and the function that the model is shown."""

    kind: str
    namespace: str | None
    name: str
    function: Json


def offered_tools(tools: Tools, added: Tools) -> dict[str, Offered]:
    """By full name. A deferred tool waits to be among the `added` if the client has a search that could find it."""
    defers = any(isinstance(tool, Search) and tool.execution == "client" for tool in tools)
    first = [*_offered(tools, defers)]
    if len(dict(first)) < len(first):
        raise ValueError("two of the tools have the same name")
    return dict([*first, *_offered(added, False)])


def _offered(tools: Tools, defers: bool) -> Iterator[tuple[str, Offered]]:
    for tool in tools:
        match tool:
            case Search(execution="client"):
                yield SEARCH, Offered(SEARCH, None, SEARCH, as_tool(SEARCH, tool.description, tool.parameters))
            case Namespace():
                yield from _members(tool.tools, defers, tool.name, tool.description)
            case Function() | Custom():
                yield from _members([tool], defers)


def _members(
    tools: list[Function | Custom], defers: bool, namespace: str | None = None, preface: str = ""
) -> Iterator[tuple[str, Offered]]:
    """Only the first has the `preface`."""
    for tool in tools:
        if not (defers and tool.defer_loading):
            name = full_name(namespace, tool.name)
            yield name, Offered(tool.type, namespace, tool.name, tool.shown(name, preface))
            preface = ""


def tool_options(offered: dict[str, Offered], choice: str | Json) -> Json:
    names = list(offered)
    match choice:
        case "auto" | "required" | "none":
            pass
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(allowed)}:
            chosen = {_chosen(each, offered) for each in allowed}
            names, choice = [name for name in names if name in chosen], mode
        case _ if name := _chosen(choice, offered):
            choice = as_choice(name)
        case _:
            raise ValueError(f"tool_choice must be auto, required, none, or a tool of the client's, not {choice!r:.80}")
    return {"tool_choice": choice} | ({"tools": [offered[name].function for name in names]} if names else {})


def _chosen(choice: object, offered: dict[str, Offered]) -> str | None:
    """None for a hosted tool."""
    match choice:
        case {"type": "function" | "custom", "name": str(name), **others}:
            if (name := full_name(others.get("namespace"), name)) not in offered:  # type: ignore[arg-type]
                raise ValueError(f"tool_choice names {name!r:.80}, which is not among the tools")
            return name
    return None
