"""A server on loopback, in a thread of the test's own process."""

import socket
import threading
import time
from contextlib import contextmanager

import httpx2 as httpx
import uvicorn

from lanewise.server import create_app


@contextmanager
def serving(models, **options):
    """Gives a client for it."""
    server = uvicorn.Server(uvicorn.Config(create_app(models, **options), log_level="warning", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            with httpx.Client(base_url=address, trust_env=False, timeout=60) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def eventually(condition):
    """For what the server does after it has answered, or been hung up on."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
