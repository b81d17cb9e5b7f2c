"""What the server and batch jobs both read of OpenAI's requests."""

from typing import Any


def schema_of(response_format: object) -> dict[str, Any] | None:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
        case {"type": "json_object" | "json_schema", "schema": dict(schema)}:
            return schema
        case {"type": "json_object"}:
            return {"type": "object"}
    raise ValueError('"response_format" must have the "type" text, json_object, or json_schema with its "schema"')
