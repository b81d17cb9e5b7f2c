"""`lanewise serve`."""

import json
import os
import re
import signal
import socket
from collections.abc import Sequence
from typing import Annotated

import uvicorn
from cyclopts import Parameter, validators

from lanewise.cli.options import Count, Loading, Repeatable
from lanewise.cli.terminal import printable
from lanewise.engine.model import Drafter, Model
from lanewise.integrations.server import create_app
from lanewise.integrations.server.guard import is_loopback
from lanewise.integrations.server.limits import REQUESTS
from lanewise.integrations.server.service import name_of

_NAMED = re.compile(r"([\w.-]+)=(.+)")
_EXAMPLES = {
    "rerank": ("/v1/rerank", {"query": "Who sleeps?", "documents": ["A cat sleeps."]}),
    "embed": ("/v1/embeddings", {"input": "Hello"}),
    "chat": ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 50}),
    "generate": ("/v1/completions", {"prompt": "Hello"}),
}


def serve(
    model: str,
    /,
    *others: str,
    host: str = "127.0.0.1",
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65_535))] = 8000,
    api_key: Annotated[str | None, Parameter(env_var="LANEWISE_API_KEY")] = None,
    allow_origin: Annotated[tuple[str, ...], Repeatable] = (),
    max_requests: Count = REQUESTS,
    draft: str = "auto",
    loading: Loading = Loading(),
) -> None:
    """Serve models to the clients of OpenAI's and Anthropic's APIs.

    Args:
        model: A .gguf file, a Hugging Face folder, or a hub name such as owner/repo:Q4_K_M. NAME=MODEL renames it.
        others: Further models, such as one for embeddings. Of the loading options, only --threads is for these too.
        host: The address to listen on. Any but loopback needs a key.
        port: 0 takes any that is free.
        api_key: What clients must send.
        allow_origin: That of a web page which may call the server, such as http://localhost:3000. Repeatable.
        max_requests: The most replies that are under way or waiting.
        draft: What guesses tokens ahead: auto, lookup, a smaller model, or none. It never changes the text.
    """
    if not (api_key or is_loopback(host)):
        raise ValueError(f"anyone who can reach {host or 'this machine'} could use the server: give it an --api-key")
    sources = _by_name([model, *others])
    with _bound(host, port) as listener:  # before the loading, which may be long
        models, guesser = _load(sources, loading, draft)
        app = create_app(models, api_key=api_key, draft=guesser, origins=allow_origin, max_requests=max_requests)
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False, ws="none"))
        signal.signal(signal.SIGTERM, server.handle_exit)  # uvicorn raises it again once it has finished
        print(_greeting(models, listener, bool(api_key)), flush=True)
        server.run([listener])


def _by_name(given: Sequence[str]) -> dict[str, str]:
    sources: dict[str, str] = {}
    for each in given:
        named = None if os.path.exists(each) else _NAMED.fullmatch(each)
        name, source = named.groups() if named else (name_of(each), each)
        if name in sources:
            raise ValueError(f"two models are named {name}: rename one, as NAME=MODEL")
        sources[name] = source
    return sources


def _load(sources: dict[str, str], loading: Loading, draft: str) -> tuple[dict[str, Model], Drafter]:
    (name, source), *others = sources.items()
    first, guesser = loading.load_with_draft(source, draft)
    return {name: first} | {name: Loading(threads=loading.threads).load(source) for name, source in others}, guesser


def _bound(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise OSError(f"cannot listen on port {port} of {host}: {error.strerror}") from None


def _greeting(models: dict[str, Model], listener: socket.socket, has_key: bool) -> str:
    host, port, *_ = listener.getsockname()
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    first = next(iter(models.values()))
    tasks = first.tasks | ({"chat"} if first.tokenizer.has_chat_template else set())
    path, body = next(example for task, example in _EXAMPLES.items() if task in tasks)
    key = ' -H "Authorization: Bearer $LANEWISE_API_KEY"' if has_key else ""
    return (
        f"Serving {printable(', '.join(models))} at {address}\nTry: curl {address}{path}{key} -d '{json.dumps(body)}'"
    )
