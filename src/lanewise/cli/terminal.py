"""Output. Text from a file is never read as markup, and cannot send the terminal control sequences."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def console() -> Console:
    plain = Console(markup=False, emoji=False, highlight=False)
    if not plain.is_terminal:
        plain.width = 200  # a pipe has no edge to wrap at
    return plain


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def note(text: str) -> None:
    """For the person, apart from the command's output."""
    print(f"lanewise: {printable(text)}", file=sys.stderr)


def print_stream(pieces: Iterable[str], printed: list[str] | None = None) -> None:
    """A model's text as it comes, then a newline. `printed` collects it, even if an error ends it."""
    try:
        for piece in pieces:
            if printed is not None:
                printed.append(piece)
            print(_CONTROL.sub(lambda match: printable(match[0]), piece), end="", flush=True)
    finally:
        print()


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], *, text_columns: int) -> None:
    """The first `text_columns` are aligned left, and the rest right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        table.add_column(printable(header), justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    console().print(table)


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2))


def progress_bar(estimates: bool = True) -> Progress:
    """Drawn on standard error, and only when told to: a drawing thread would disturb what is being timed."""
    errors = Console(stderr=True)
    columns = Progress.get_default_columns()[: None if estimates else -1]  # the last is the time left
    return Progress(*columns, console=errors, auto_refresh=False, transient=True, disable=not errors.is_terminal)
