"""What the parser and the grammar both need to know of a tool's JSON schema."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_ALL_TYPES = frozenset({"string", "number", "boolean", "null", "array", "object"})
_DEEPEST = 8  # a schema may refer to itself
# Every keyword that limits a value. The others only describe it.
_LIMITS = frozenset({
    "type", "enum", "const", "$ref", "$dynamicRef", "anyOf", "oneOf", "allOf", "not", "if",
    "minLength", "maxLength", "pattern", "format",
    "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf",
    "items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems",
    "properties", "required", "additionalProperties", "patternProperties", "propertyNames", "unevaluatedProperties",
    "minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas",
})  # fmt: skip
_OBJECT_LIMITS = frozenset({"type", "properties", "required", "additionalProperties"})


@dataclass(frozen=True)
class BareText:
    """A string whose limits are simple enough to enforce where it is written without quotes."""

    choices: tuple[str, ...] = ()
    shortest: int = 0
    longest: int | None = None
    may_be_null: bool = False


class Schema:
    """A part of the schema `root`. One that is malformed limits nothing here: llguidance is the one to refuse it."""

    def __init__(self, root: Mapping[str, Any], part: Any) -> None:
        self._root = root
        for _ in range(_DEEPEST):
            if _limits(part) != {"$ref"} or (target := _pointed_at(root, part["$ref"])) is None:
                break
            part = target
        self.is_impossible = part is False
        self.fields: Mapping[str, Any] = part if isinstance(part, Mapping) else {}
        self.limits = _limits(part)

    def part(self, part: Any) -> Schema:
        return Schema(self._root, part)

    def branches(self) -> list[Schema]:
        """The alternatives, if it is nothing but a choice among some."""
        if self.limits == {"anyOf"}:
            return [*map(self.part, self._listed("anyOf"))]
        return [self.part({**self.fields, "type": kind}) for kind in self._listed("type")]

    def required(self) -> list[str]:
        return [key for key in self._listed("required") if isinstance(key, str)]

    def is_plain_object(self) -> bool:
        return self.limits <= _OBJECT_LIMITS and self.fields.get("type", "object") == "object"

    def unusual_limits(self) -> list[str]:
        """What keeps it from being a plain object."""
        return sorted(self.limits - _OBJECT_LIMITS) or ["type"]

    def properties(self) -> dict[str, Schema]:
        return {key: self.member(key) for key in (*self.declared(), *self.required())}

    def member(self, key: str) -> Schema:
        if key in (declared := self.declared()):
            return self.part(declared[key])
        return self.part(self.fields.get("additionalProperties"))

    def types(self, depth: int = 0) -> frozenset[str]:
        """The types that a value may have, or more. An integer counts as a number."""
        if isinstance(kind := self.fields.get("type"), str):
            return frozenset({"number" if kind == "integer" else kind})
        if values := self._values():
            return frozenset(map(_type_of, values))
        choices = self.branches() or [*map(self.part, self._listed("anyOf") or self._listed("oneOf"))]
        if not choices or depth > 2:
            return _ALL_TYPES
        return frozenset().union(*(choice.types(depth + 1) for choice in choices))

    def bare_text(self) -> BareText | None:
        branches = self.branches() or [self]
        others = [branch for branch in branches if branch.fields.get("type") != "null"]
        if len(others) != 1 or (text := others[0]).types() != {"string"}:
            return None
        nulls = [branch for branch in branches if branch is not text]
        may_be_null = any(branch._takes_null() for branch in nulls)
        if text.limits - {"type"} in ({"enum"}, {"const"}):
            choices = tuple(value for value in text._values() if isinstance(value, str))
            return BareText(choices, may_be_null=may_be_null) if choices else None
        shortest, longest = text.fields.get("minLength", 0), text.fields.get("maxLength")
        if not isinstance(shortest, int) or not isinstance(longest, int | None):
            return None
        is_simple = text.limits <= {"type", "minLength", "maxLength"}
        return BareText((), shortest, longest, may_be_null) if is_simple else None

    def standalone(self) -> dict[str, Any]:
        """With the root inside it, if it refers to that."""
        moved: dict[str, Any] = _with_references_moved(self.fields)
        return moved if moved == self.fields else moved | {"$defs": {"root": _with_references_moved(self._root)}}

    def _takes_null(self) -> bool:
        return not self._values() or None in self._values()

    def declared(self) -> Mapping[str, Any]:
        declared = self.fields.get("properties")
        return declared if isinstance(declared, Mapping) else {}

    def _values(self) -> list[Any]:
        return [self.fields["const"]] if "const" in self.fields else self._listed("enum")

    def _listed(self, keyword: str) -> list[Any]:
        listed = self.fields.get(keyword)
        return list(listed) if isinstance(listed, list | tuple) else []


def type_of_json(text: str) -> str:
    starts = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}
    return starts.get(text[0], "number")


def _type_of(value: Any) -> str:
    kinds = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
    return kinds.get(type(value), "number")


def _limits(part: Any) -> frozenset[str]:
    return _LIMITS.intersection(part) if isinstance(part, Mapping) else frozenset()


def _is_local(reference: Any) -> bool:
    return isinstance(reference, str) and reference.partition("/")[0] == "#"


def _pointed_at(root: Any, reference: Any) -> Any:
    if not _is_local(reference):
        return None
    for step in reference.split("/")[1:]:
        root = root.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(root, Mapping) else None
    return root


def _with_references_moved(part: Any) -> Any:
    if isinstance(part, list | tuple):
        return [*map(_with_references_moved, part)]
    if not isinstance(part, Mapping):
        return part
    moved = {key: _with_references_moved(value) for key, value in part.items()}
    if _is_local(part.get("$ref")):
        moved["$ref"] = "#/$defs/root" + part["$ref"][1:]
    return moved
