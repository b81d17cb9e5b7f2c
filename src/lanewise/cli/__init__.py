"""The `lanewise` command, a file for each subcommand."""

import sys
from collections.abc import Sequence

from cyclopts import App

from lanewise.cli.batch import batch
from lanewise.cli.bench import bench
from lanewise.cli.chat import chat
from lanewise.cli.compare import compare
from lanewise.cli.demo import demo
from lanewise.cli.export import export
from lanewise.cli.inspect import inspect
from lanewise.cli.perplexity import perplexity
from lanewise.cli.run import run
from lanewise.cli.terminal import printable
from lanewise.cli.verify import verify

app = App(name="lanewise", help="Fast CPU kernels for quantised language models.")
for command in (run, chat, batch, perplexity, demo, inspect, bench, compare, verify, export):
    app.command(command)


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(arguments)
    except (ValueError, OSError, MemoryError, ModuleNotFoundError) as error:
        sys.exit(f"lanewise: {printable(str(error))}")
