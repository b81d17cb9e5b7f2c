"""Servers to time, each in a process of its own on loopback: ours, and llama.cpp's."""

import http.client
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

from lanewise.gates.peers.llama_bench import HUGE_PAGES

_HOST = "127.0.0.1"
_SECONDS_TO_LOAD = 600
# Flash attention is not always the faster. Nor is a slot for each conversation, since each computes a shared prefix.
LLAMA_SETTINGS = "-fa on --kv-unified", "-fa off --no-kv-unified", "-fa on -np 1", "-fa off -np 1"
_CONTEXT_FOR_A_SLOT = 1280


class Turn(NamedTuple):
    text: str
    first_token_seconds: float
    usage: dict[str, Any]


class Server(NamedTuple):
    process: int
    port: int
    key: str

    def chat(self, **body: Any) -> Turn:
        """Streamed."""
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.key}"}
        start, first = time.perf_counter(), 0.0
        pieces, usage = list[str](), dict[str, Any]()
        with closing(http.client.HTTPConnection(_HOST, self.port)) as connection:
            connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
            if (response := connection.getresponse()).status != 200:
                raise ValueError(f"the server answered {response.status}: {response.read()[:300]!r}")
            for chunk in (json.loads(line[6:]) for line in response if line.startswith(b"data: {")):
                if "error" in chunk:
                    raise ValueError(f"the server failed: {chunk['error']!s:.300}")
                pieces += filter(None, (choice["delta"].get("content") for choice in chunk["choices"]))
                first = first or (time.perf_counter() - start if pieces else 0.0)
                usage = chunk.get("usage") or usage
        return Turn("".join(pieces), first, usage)

    def is_ready(self) -> bool:
        with suppress(OSError), closing(http.client.HTTPConnection(_HOST, self.port)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        return False


def our_command(model: str, threads: int) -> list[str]:
    return [sys.executable, "-m", "lanewise", "serve", model, "--threads", str(threads)]


def llama_command(folder: Path, model: str, threads: int, slots: int, setting: str) -> list[str]:
    if not (program := shutil.which("llama-server", path=folder)):
        raise ValueError(f"{folder} has no llama-server program")
    parallel = "" if "-np" in setting else f"-np {slots}"
    options = f"-t {threads} {parallel} -c {slots * _CONTEXT_FOR_A_SLOT} -lm none {setting}"
    return [program, "-m", model, *options.split()]


@contextmanager
def running(command: Sequence[str]) -> Iterator[Server]:
    with socket.create_server((_HOST, 0)) as spare:
        port, key = spare.getsockname()[1], secrets.token_hex()
    environment = os.environ | HUGE_PAGES | dict.fromkeys(("LANEWISE_API_KEY", "LLAMA_API_KEY"), key)
    with TemporaryFile() as log:
        process = subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log, env=environment)
        server = Server(process.pid, port, key)
        try:
            deadline = time.monotonic() + _SECONDS_TO_LOAD
            while not server.is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise ValueError(f"{command[0]} did not start: {log.read().decode(errors='replace')[-300:]}")
                time.sleep(0.1)
            yield server
        finally:
            process.kill()
            process.wait()
