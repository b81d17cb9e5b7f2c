"""Models behind HTTP. Each of the `protocols` translates its requests to a `Job`, and the replies back."""

from collections.abc import Iterable, Mapping

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from lanewise.engine.model import Drafter, Model
from lanewise.integrations.server.endpoint import Endpoint
from lanewise.integrations.server.errors import ApiError
from lanewise.integrations.server.guard import Guard
from lanewise.integrations.server.limits import REQUESTS
from lanewise.integrations.server.protocols import PROTOCOLS, status
from lanewise.integrations.server.service import Service, name_of


def create_app(
    models: Model | Mapping[str, Model],
    *,
    api_key: str | None = None,
    draft: Drafter = "auto",
    origins: Iterable[str] = (),
    max_requests: int = REQUESTS,
) -> Starlette:
    """An ASGI app.

    Args:
        models: one, or several by the names that clients are to use.
        api_key: what clients must send. Without one, only this machine is served.
        draft: as for `generate`, for the first model that generates.
        origins: those of web pages that may call it, such as "http://localhost:3000".
        max_requests: the most replies that are under way or waiting. Any more get a 429.
    """
    if api_key is not None and not api_key.strip():
        raise ValueError("the API key is empty")
    service = Service({name_of(models.source): models} if isinstance(models, Model) else models, draft, max_requests)
    routes = [Route(path, Endpoint(service, path, *each), methods=["POST"]) for path, each in PROTOCOLS.items()]
    origins = [origin.removesuffix("/") for origin in origins]
    middleware = [
        Middleware(CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"]),
        Middleware(Guard, api_key=api_key, origins=origins),
    ]
    handlers = dict.fromkeys((HTTPException, ApiError), _refuse)
    return Starlette(routes=routes + status.routes(service), middleware=middleware, exception_handlers=handlers)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path:.200}")
    return ApiError.of(error).response()
