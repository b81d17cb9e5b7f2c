"""One POST, from its body to its last byte. The work ends as soon as the client hangs up."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import aclosing, suppress
from time import monotonic
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from lanewise.integrations.server import limits
from lanewise.integrations.server.body import Body
from lanewise.integrations.server.errors import EXPECTED, ApiError
from lanewise.integrations.server.service import Exchange, Service
from lanewise.integrations.server.wire import Json, Stream, event, json_response

type Answerer = Callable[[Exchange, Any], Awaitable[Json | Stream]]

_HUNG_UP = 499  # as nginx counts it
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Endpoint:
    def __init__(self, service: Service, path: str, body: type[Body], answer: Answerer) -> None:
        self._service, self._path, self._body, self._answer = service, path, body, answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, start, status = Request(scope, receive), monotonic(), _HUNG_UP
        try:
            with self._service.exchange() as exchange:
                body = self._body.parse(await _read(request))
                status = await _first_of(self._respond(exchange, body, request, send), _hang_up(receive))
        except ClientDisconnect:
            pass
        except EXPECTED as error:
            refusal = ApiError.of(error)
            status = refusal.status
            await refusal.response()(scope, receive, send)
        except Exception:
            status = 500
            raise
        finally:
            self._service.metrics.count_request(self._path, status, monotonic() - start)

    async def _respond(self, exchange: Exchange, body: Body, request: Request, send: Send) -> int:
        answer = await self._answer(exchange, body)
        if isinstance(answer, Stream):
            return await _EventSender(send).send(answer)
        await json_response(answer)(request.scope, request.receive, send)
        return 200


async def _read(request: Request) -> bytearray:
    too_large = ApiError(413, f"the body has more than {limits.BODY_BYTES:,} bytes")
    if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise too_large
    content = bytearray()
    try:
        async with asyncio.timeout(limits.SECONDS_TO_SEND):
            async for chunk in request.stream():
                content += chunk
                if len(content) > limits.BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"the body did not come within {limits.SECONDS_TO_SEND:g} seconds") from None
    return content.removeprefix(b"\xef\xbb\xbf")  # as Windows may save a file


async def _hang_up(receive: Receive) -> int:
    while (await receive())["type"] != "http.disconnect":
        pass
    return _HUNG_UP


async def _first_of(*rivals: Coroutine[Any, Any, int]) -> int:
    """The others are cancelled."""
    tasks = [*map(asyncio.create_task, rivals)]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    return next(task for task in tasks if task in done).result()


class _EventSender:
    """A slow reader holds up only this, and its reply then pauses."""

    def __init__(self, send: Send) -> None:
        self._send, self._last_sent, self._is_sending = send, monotonic(), False

    async def send(self, stream: Stream) -> int:
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        with suppress(OSError):  # a timeout, or how some servers tell of a hang-up
            status = await _first_of(self._send_events(stream), self._keep_alive(stream.keep_alive))
            await self._write("", is_last=True)
            return status
        return _HUNG_UP

    async def _send_events(self, stream: Stream) -> int:
        try:
            async with aclosing(stream.events) as events:
                async for each in events:
                    await self._write(each)
        except EXPECTED as error:
            refusal = ApiError.of(error)
            await self._write(event(refusal.body, "error"))
            return refusal.status
        return 200

    async def _keep_alive(self, text: str) -> int:
        while True:
            await asyncio.sleep(limits.SECONDS_SILENT / 4)
            if not self._is_sending and monotonic() - self._last_sent >= limits.SECONDS_SILENT:
                await self._write(text)

    async def _write(self, text: str, is_last: bool = False) -> None:
        self._is_sending = True
        async with asyncio.timeout(limits.SECONDS_UNREAD):
            await self._send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})
        self._last_sent, self._is_sending = monotonic(), False
