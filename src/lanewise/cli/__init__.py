"""The `lanewise` command, a file for each subcommand."""

import sys
from collections.abc import Sequence
from importlib import import_module

from cyclopts import App

from lanewise.cli.terminal import printable

_COMMANDS = "run", "chat", "batch", "perplexity", "demo", "inspect", "bench", "compare", "verify", "export"


def main(arguments: Sequence[str] | None = None) -> None:
    words = sys.argv[1:] if arguments is None else arguments
    app = App(name="lanewise", help="Fast CPU kernels for quantised language models.")
    for name in set(words[:1]).intersection(_COMMANDS) or _COMMANDS:  # a command starts sooner without the others
        app.command(getattr(import_module(f"lanewise.cli.{name}"), name))
    try:
        app(words)
    except (ValueError, OSError, MemoryError, ModuleNotFoundError) as error:
        sys.exit(f"lanewise: {printable(str(error))}")
