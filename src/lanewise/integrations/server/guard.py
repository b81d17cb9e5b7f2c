"""Who may call the server."""

import ipaddress
from collections.abc import Collection
from secrets import compare_digest

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from lanewise.integrations.server.errors import ApiError

_OPEN_PATH = "/health"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guard:
    """With a key, any host may call. With none, only this machine may, by a name that no one else can point here."""

    def __init__(self, app: ASGIApp, api_key: str | None, origins: Collection[str]) -> None:
        self._app, self._key, self._origins = app, api_key, origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(HTTPConnection(scope)) if scope["type"] == "http" else None
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, request: HTTPConnection) -> ApiError | None:
        origin = request.headers.get("origin")
        if origin is not None and origin not in self._origins and "*" not in self._origins:
            return ApiError(403, f"the Origin {origin:.200} may not call this server: see --allow-origin")
        if self._key is None:
            return _unless_local(request)
        is_open = request.scope["path"].removeprefix(request.scope.get("root_path", "")) == _OPEN_PATH
        return (
            None
            if is_open or self._has_key(request, self._key)
            else ApiError(401, "the API key is wrong or missing", "invalid_api_key")
        )

    @staticmethod
    def _has_key(request: HTTPConnection, key: str) -> bool:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        offered = token.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
        return any(compare_digest(each.encode("latin-1"), key.encode()) for each in offered)


def _unless_local(request: HTTPConnection) -> ApiError | None:
    host = request.headers.get("host", "")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if not is_loopback(name):
        return ApiError(403, f"the Host {host:.200} is not this machine's loopback, so the server needs an API key")
    if request.client and not is_loopback(request.client.host):
        return ApiError(403, "the request is from another machine, so the server needs an API key")
    return None
