"""The `lanewise` command, a file for each subcommand. Slow imports wait for `main`, which meets a Ctrl-C quietly."""

import errno
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

_GROUPS = {
    "Running models": ("run", "chat", "serve", "batch", "embed", "perplexity", "quantize", "pull", "inspect"),
    "The kernels": ("demo", "bench", "compare", "verify", "export"),
}
_HELP = """Run language models on your CPU, fast.

    lanewise run HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0 "Why is the sky blue?"
    lanewise chat model.gguf
    lanewise serve model.gguf

A model is a .gguf file, a Hugging Face folder, or a name on the hub. `lanewise COMMAND --help` lists its options.
"""
_INTERRUPTED, _PIPE_CLOSED = 130, 141  # as shells report SIGINT and SIGPIPE


def main(arguments: Sequence[str] | None = None) -> None:
    _set_encodings()
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # or the hub's client reports each of its retries
    try:
        try:
            _run(sys.argv[1:] if arguments is None else arguments)
        finally:
            print(end="", flush=True)  # so that a closed pipe is met here, and not as Python exits
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except (ValueError, TypeError, OSError, MemoryError, ModuleNotFoundError) as error:
        if _is_closed_pipe(error):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(_PIPE_CLOSED)
        from lanewise.cli.terminal import printable

        sys.exit(f"lanewise: {printable(str(error) or type(error).__name__)}")


def _run(words: Sequence[str]) -> None:
    from cyclopts import App, Group

    app = App(name="lanewise", help=_HELP)
    is_named = any(name in names for name in words[:1] for names in _GROUPS.values())
    for rank, (title, names) in enumerate(_GROUPS.items()):
        group = Group(title, sort_key=rank)
        for place, name in enumerate(names):
            if not is_named or name == words[0]:  # a command starts sooner without the others
                app.command(getattr(import_module(f"lanewise.cli.{name}"), name), group=group, sort_key=place)
    app["--help"].group = app["--version"].group = Group("Options", sort_key=len(_GROUPS))
    app(words)


def _set_encodings() -> None:
    """A pipe or a file gets UTF-8, as lanewise reads it. What a chosen encoding lacks is written as an escape."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        is_chosen = sys.stdout.isatty() or "PYTHONIOENCODING" in os.environ
        sys.stdout.reconfigure(encoding=None if is_chosen else "utf-8", errors="backslashreplace")


def _is_closed_pipe(error: Exception) -> bool:
    if sys.platform == "win32" and isinstance(error, OSError) and error.errno == errno.EINVAL:
        return error.filename is None
    return isinstance(error, BrokenPipeError)
