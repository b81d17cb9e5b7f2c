"""Refusals, in one shape that both OpenAI's clients and Anthropic's read."""

from typing import Any

from pydantic import ValidationError
from starlette.responses import Response

from lanewise.engine.scheduling.generation import ContextError
from lanewise.integrations.server.wire import json_response

EXPECTED = ValueError, TypeError, MemoryError  # which is how the library refuses, and what `ApiError` is one of
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_MOST_SHOWN = 3  # of a body's mistakes


class ApiError(ValueError):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @staticmethod
    def of(error: Exception) -> ApiError:
        match error:
            case ApiError():
                return error
            case ValidationError():
                return _about_fields(error)
            case ContextError():  # agents shorten their history when they see this code, or these words
                return ApiError(400, f"prompt is too long: {error}", "context_length_exceeded")
        return ApiError(400, str(error))

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self), "code": self.code, "param": self.param}}

    def response(self) -> Response:
        return json_response(self.body, self.status, _HEADERS.get(self.status))


def _about_fields(error: ValidationError) -> ApiError:
    mistakes = error.errors(include_url=False, include_input=False)[:_MOST_SHOWN]
    places = [".".join(map(str, each["loc"])) or "the body" for each in mistakes]
    causes = ["this field is not supported" if each["type"] == "extra_forbidden" else each["msg"] for each in mistakes]
    message = "; ".join(f"{place:.200}: {cause}" for place, cause in zip(places, causes, strict=True))
    return ApiError(400, message, param=next((str(part)[:200] for part in mistakes[0]["loc"]), None))
