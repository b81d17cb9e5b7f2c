"""JSON, whole or as server-sent events."""

import json
import secrets
from collections.abc import AsyncGenerator, Mapping
from typing import Any, NamedTuple

from starlette.responses import Response

type Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # as OpenAI has it, since JSON has no infinity


class Stream(NamedTuple):
    events: AsyncGenerator[str]
    keep_alive: str = ": keep-alive\n\n"


def event(data: Json, name: str | None = None) -> str:
    return (f"event: {name}\n" if name else "") + f"data: {_as_json(data)}\n\n"


def json_response(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_as_json(body), status, headers, "application/json")


def _as_json(data: Json) -> str:
    """In ASCII: some clients take U+2028 and the like for the end of a line."""
    return json.dumps(data, separators=(",", ":"), allow_nan=False)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB
