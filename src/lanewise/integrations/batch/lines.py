"""The input: a JSON object on each line."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

MOST_NESTING = 64  # far from Python's own limit, which moves with the depth of the caller's stack
_LINE_COST = 1024  # about what a line takes in memory beside its text


class Line(NamedTuple):
    position: int  # among the lines that are not blank, from 0
    number: int  # as an editor shows it
    text: str


class Lines:
    """Those that are not blank, read afresh for each loop over them."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file

    def __iter__(self) -> Iterator[Line]:
        self._file.seek(0)
        # Files that were joined have a byte-order mark at the start of each part.
        texts = enumerate((text.lstrip("\ufeff").strip() for text in self._file), 1)
        return (Line(position, *line) for position, line in enumerate(each for each in texts if each[1]))


@contextmanager
def open_lines(path: Path) -> Iterator[Lines]:
    """From a private copy, so that the path may be a pipe, and an edit cannot change a job under way."""
    with TemporaryFile("w+", encoding="utf-8", errors="surrogateescape") as copy:
        with path.open(encoding="utf-8", errors="surrogateescape") as file:
            shutil.copyfileobj(file, copy)
        _refuse_other_formats(path, lines := Lines(copy))
        yield lines


def parse(text: str) -> dict[str, Any]:
    try:
        text.encode()
        fields = json.loads(text, parse_constant=_constant)
    except UnicodeEncodeError:
        raise ValueError("it is not UTF-8 text: save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not one whole JSON object ({error.msg}: column {error.colno})") from None
    except RecursionError:
        fields = None
    else:
        if not isinstance(fields, dict):
            raise ValueError('it is not a JSON object, such as {"prompt": "Hello"}')
    if fields is None or not _is_within(MOST_NESTING, fields):
        raise ValueError(f"it is nested more than {MOST_NESTING} deep")
    return dict(fields)


def windows(lines: Iterable[Line], size: int) -> Iterator[list[Line]]:
    """Runs of lines that each take about `size` bytes."""
    window, used = list[Line](), 0
    for line in lines:
        window.append(line)
        if (used := used + len(line.text) + _LINE_COST) >= size:
            yield window
            window, used = [], 0
    if window:
        yield window


def _constant(name: str) -> float | None:
    """NaN is how pandas marks a gap."""
    return None if name == "NaN" else float(name)


def _is_within(depth: int, value: object) -> bool:
    if not isinstance(value, dict | list):
        return True
    return depth > 0 and all(
        _is_within(depth - 1, each) for each in (value.values() if isinstance(value, dict) else value)
    )


def _refuse_other_formats(path: Path, lines: Lines) -> None:
    """A file of another kind gets one error, not one for each line."""
    first = None
    for line in lines:
        try:
            parse(line.text)
        except ValueError as error:
            first = first or f"line {line.number}: {error}"
        else:
            return
    if first:
        raise ValueError(f"{path} is not JSONL, which has a JSON object on each line; {first}")
