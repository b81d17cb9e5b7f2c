"""Who is served, the limits, and clients that hang up or do not read."""

import asyncio
import json
import re
import signal
import socket
import subprocess
import sys
import threading

import httpx2 as httpx
import pytest
from serving import eventually, serving

from lanewise.integrations.server import limits
from lanewise.server import create_app

SHORT = {"prompt": "Hello", "max_tokens": 2}
LONG = {"prompt": "Hello", "max_tokens": 400, "ignore_eos": True}
PATH = "/v1/completions"


@pytest.fixture
def gate(model, monkeypatch):
    """Passes wait until it is set."""
    gate = threading.Event()
    monkeypatch.setattr(model._scheduler.network, "check_weights", lambda: gate.wait(60))
    yield gate
    gate.set()


def send(http, body, path=PATH):
    """A connection that has made a request, and reads nothing."""
    content, connection = json.dumps(body), socket.create_connection(("127.0.0.1", http.base_url.port))
    connection.sendall(
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode()
    )
    return connection


def test_without_a_key_only_this_machines_names_and_no_web_page_are_served(model):
    with serving(model, origins=["http://localhost:3000"]) as http:
        for headers, status in (
            ({"Host": "localhost:1"}, 200),
            ({"Host": "[::1]:8000"}, 200),
            ({"Host": "example.com"}, 403),
            ({"Host": "127.0.0.1.example.com"}, 403),
            ({"Origin": "http://example.com"}, 403),
            ({"Origin": "null"}, 403),
        ):
            assert http.post(PATH, json=SHORT, headers=headers).status_code == status, headers
        allowed = http.post(PATH, json=SHORT, headers={"Origin": "http://localhost:3000"})
        assert allowed.is_success and allowed.headers["access-control-allow-origin"] == "http://localhost:3000"


def test_mounted_anywhere_it_needs_a_key_for_other_machines(model):
    async def status(**options):
        transport = httpx.ASGITransport(create_app(model, **options), client=("192.0.2.1", 1))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            return (await http.get("/v1/models", headers={"x-api-key": "k"})).status_code

    assert (asyncio.run(status()), asyncio.run(status(api_key="k"))) == (403, 200)


def test_a_key_guards_all_but_health(model):
    with serving(model, api_key="secret") as http:
        assert http.get("/health").status_code == 200
        assert [http.get(path).status_code for path in ("/metrics", "/v1/models", "/other")] == [401] * 3
        assert http.post(PATH, json=SHORT, headers={"Authorization": "Bearer secre"}).status_code == 401
        for headers in {"Authorization": "Bearer secret", "Host": "example.com"}, {"x-api-key": "secret"}:
            assert http.post(PATH, json=SHORT, headers=headers).status_code == 200


def test_bodies_that_are_bad_or_too_large(model, monkeypatch):
    monkeypatch.setattr(limits, "BODY_BYTES", 5000)
    with serving(model) as http:
        for content in b"", b"{", b"[]", b'{"prompt": "\xff"}', b"[" * 2000, b'{"prompt": "a", "temperature": NaN}':
            assert http.post(PATH, content=content).status_code == 400
        assert http.post(PATH, content=b"\xef\xbb\xbf" + json.dumps(SHORT).encode()).status_code == 200
        assert http.post(PATH, json={"prompt": "a" * 5000}).status_code == 413
        assert http.post(PATH, content=iter([b" " * 3000] * 2)).status_code == 413
        assert http.post(PATH, json={"prompt": ["a"] * 9, "n": 16}).status_code == 400
        assert http.get(PATH).status_code == 405 and "error" in http.get("/other").json()


def test_a_full_queue_refuses_at_once_and_a_hang_up_frees_its_place(model, gate):
    with serving(model, max_requests=2) as http:
        with send(http, LONG), send(http, LONG | {"stream": True}):
            eventually(lambda: model.status.running + model.status.waiting == 2)
            refusal = http.post(PATH, json=SHORT)
            assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
        eventually(lambda: model.status.running + model.status.waiting == 0)
        gate.set()
        assert http.post(PATH, json=SHORT).status_code == 200
    assert model.status.passes < 10


def test_a_hang_up_stops_scoring(model, gate):
    with serving(model) as http:
        with send(http, {"prompt": [[1] * 400, [2] * 400], "echo": True, "logprobs": 1}):
            eventually(lambda: model.status.running + model.status.waiting == 2)
        eventually(lambda: model.status.running + model.status.waiting == 0)
        gate.set()


def test_a_stream_that_is_kept_waiting_gets_keep_alives(model, gate, monkeypatch):
    monkeypatch.setattr(limits, "SECONDS_SILENT", 0.01)
    with serving(model) as http, http.stream("POST", PATH, json=SHORT | {"stream": True}) as response:
        lines = response.iter_lines()
        assert next(lines) == ": keep-alive"
        gate.set()
        assert "data: [DONE]" in list(lines)


def test_a_client_that_takes_nothing_holds_up_nobody_and_is_dropped(model, monkeypatch):
    monkeypatch.setattr(limits, "SECONDS_UNREAD", 3600)
    app = create_app(model)

    async def call(body, send):
        inbox = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
        await app(
            {"type": "http", "method": "POST", "path": PATH, "headers": [(b"host", b"localhost")]}, inbox.get, send
        )

    async def main():
        is_stuck, sent = asyncio.Event(), asyncio.Queue()

        async def never(message):
            if message.get("body"):
                is_stuck.set()
                await asyncio.Future()

        slow = asyncio.create_task(call(LONG | {"stream": True}, never))
        await is_stuck.wait()
        await call(LONG, sent.put)
        assert (await sent.get())["status"] == 200 and model.status[:2] == (0, 1)
        slow.cancel()
        monkeypatch.setattr(limits, "SECONDS_UNREAD", 0.01)
        await call(LONG | {"stream": True}, never)
        assert model.status[:2] == (0, 0)

    asyncio.run(main())


def test_an_error_in_a_stream_is_an_event(model):
    with serving(model) as http:
        model._scheduler.network.check_weights = lambda: int("changed")
        assert "event: error" in http.post(PATH, json=SHORT | {"stream": True}).text


def test_the_command_will_not_listen_elsewhere_without_a_key(run, model, monkeypatch):
    monkeypatch.delenv("LANEWISE_API_KEY", raising=False)
    assert "--api-key" in run("serve", model.source, "--host", "0.0.0.0")[0]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in run("serve", model.source, "--port", taken.getsockname()[1])[0]


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
def test_the_command_greets_logs_no_prompt_and_finishes_what_it_has_begun(model):
    command = sys.executable, "-m", "lanewise", "serve", f"mine={model.source}", "--port", "0"
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            assert process.stdout.readline().startswith("Serving mine at http://127.0.0.1:")
            url, body = re.fullmatch(r"Try: curl (\S+) -d '(.*)'\n", process.stdout.readline()).groups()
            assert httpx.post(url, content=body, trust_env=False, timeout=60).json()["model"] == "mine"
            long = json.loads(body) | {"max_tokens": 400, "ignore_eos": True, "stream": True, "n": 16}
            with httpx.stream("POST", url, json=long, trust_env=False, timeout=60) as response:
                process.send_signal(signal.SIGTERM)
                assert "data: [DONE]" in list(response.iter_lines())
            assert (process.wait(60), process.stdout.read()) == (0, "")
        finally:
            process.kill()
