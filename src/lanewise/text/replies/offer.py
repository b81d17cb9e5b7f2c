"""Checks a request's `tools` and `tool_choice`, and finds what its reply may call."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

MAX_TOOLS = 512
NAME = re.compile(r"[\w.:/-]*")  # what every syntax can write without quotes


@dataclass(frozen=True)
class Offer:
    schemas: Mapping[str, Mapping[str, Any]]  # the parameters of each tool that may be called
    is_required: bool
    is_parallel: bool
    is_strict: bool = False  # a tool asks that its calls fit its schema, forced or not


def checked_offer(tools: object, choice: object, is_parallel: object) -> Offer:
    if not isinstance(is_parallel, bool):
        raise TypeError(f"parallel_tool_calls must be true or false, not {type(is_parallel).__name__}")
    schemas = _schemas(tools)
    match choice:
        case "auto" | None:
            return Offer(schemas, False, is_parallel, _has_strict(tools))
        case "none":
            return Offer({}, False, is_parallel)
        case "required":
            if not schemas:
                raise ValueError("tool_choice is 'required', but there are no tools")
            return Offer(schemas, True, is_parallel)
        case str(name) | {"type": "function", "function": {"name": str(name)}}:
            if name not in schemas:
                raise ValueError(f"tool_choice names {name!r:.80}, which is not among the tools")
            return Offer({name: schemas[name]}, True, is_parallel)
    raise TypeError(f"tool_choice must be 'auto', 'none', 'required', a name or a function, not {choice!r:.80}")


def _schemas(tools: object) -> dict[str, Mapping[str, Any]]:
    if tools is None:
        return {}
    if not isinstance(tools, list | tuple) or not all(isinstance(tool, Mapping) for tool in tools):
        raise TypeError("tools must be a list of dicts")
    if len(tools) > MAX_TOOLS:
        raise ValueError(f"there are {len(tools):,} tools, and the limit is {MAX_TOOLS}")
    schemas = {}
    for position, tool in enumerate(tools):
        name, schema = _function(tool, f"tools[{position}]")
        if name in schemas:
            raise ValueError(f"two tools have the name {name!r:.80}")
        schemas[name] = schema
    return schemas


def _has_strict(tools: Any) -> bool:
    """Some clients put it beside the function, and not in it."""
    given = [each.get("strict") for tool in tools or () for each in (tool, tool.get("function", tool))]
    if wrong := [each for each in given if not isinstance(each, bool | None)]:
        raise TypeError(f"a tool's strict must be true or false, not {wrong[0]!r:.40}")
    return any(given)


def _function(tool: Mapping[str, Any], where: str) -> tuple[str, Mapping[str, Any]]:
    if (kind := tool.get("type", "function")) != "function":
        raise ValueError(f"{where} has the type {kind!r:.40}, and lanewise takes only 'function'")
    function = tool.get("function", tool)
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
        raise ValueError(f"{where} needs a 'function' with a 'name'")
    if not name or not NAME.fullmatch(name):
        raise ValueError(f"{where} has the name {name!r:.80}, but a name is letters, digits and _ . : / -")
    schema = function.get("parameters")
    if not isinstance(schema, Mapping | None):
        raise TypeError(f"the parameters of {where} must be a JSON schema, not {type(schema).__name__}")
    return name, schema or {"properties": {}}
