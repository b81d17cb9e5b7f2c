"""The output file, which is also the only account of how far its job has come."""

import os
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from operator import eq
from pathlib import Path
from typing import IO

from lanewise.files.locking import lock
from lanewise.integrations.batch.records import failure_in, opening
from lanewise.integrations.batch.tags import differences

_START_BYTES = 256
_WAY_OUT = "It is left as it was: name another output, or delete it to start again"


class Output:
    def __init__(self, path: Path, file: IO[bytes], tags: Iterable[str]) -> None:
        """Its `tag` is the one of `tags` that the file's start is most like, or else the first."""
        self._path, self._file = path, file
        file.seek(0)
        start = file.read(_START_BYTES).removeprefix(BOM_UTF8).lstrip()
        self.tag = max(tags, key=lambda tag: sum(map(eq, opening(tag, 0), start, strict=False)))

    def resume(self) -> Iterator[bytes]:
        """The records so far. Once all prove to be this job's, it drops a last one that a kill cut short.

        An editor may have added a byte-order mark, blank lines or its own line endings.
        """
        self._file.seek(0)
        position = end = 0
        is_cut_short = False
        while line := self._file.readline():
            if not (record := line.removeprefix(BOM_UTF8).strip()):
                continue
            expected = opening(self.tag, position)
            if is_cut_short or not expected.startswith(record[: len(expected)]):
                raise self._refusal(position, record)
            is_cut_short = not line.endswith(b"\n") or not _is_whole(record)
            if not is_cut_short:
                position, end = position + 1, self._file.tell()
                yield record
        if end < self._file.tell():
            self._file.truncate(end)

    def add(self, record: bytes) -> None:
        self._file.write(record)
        self._file.flush()

    def _refusal(self, position: int, start: bytes) -> ValueError:
        if position:
            cause = f"was changed or damaged at its line {position + 1}"
        elif not (found := re.match(rb'\{"job": "(\w+-\w+-\w+)", "index": ', start)):
            cause = "is not an output of `lanewise batch`"
        elif others := differences(self.tag, found[1].decode()):
            cause = f"belongs to a job with {others}"
        else:
            cause = "was changed or damaged at its line 1"
        return ValueError(f"{self._path} {cause}. {_WAY_OUT}")


def _is_whole(record: bytes) -> bool:
    try:
        failure_in(record)
    except ValueError, KeyError:
        return False
    return True


def check_output(path: Path, prompts: Path) -> None:
    if path.exists() and path.samefile(prompts):
        raise ValueError(f"the output {path} is the input: name another file")
    if path.exists() and not path.is_file():
        raise ValueError(f"the output {path} must be an ordinary file, so that the job can resume")


@contextmanager
def open_output(path: Path, tags: Iterable[str]) -> Iterator[Output]:
    with path.open("a+b") as file:
        try:
            lock(file)
        except BlockingIOError, PermissionError:
            raise OSError(f"another run is writing {path}") from None
        yield Output(path, file, tags)
        os.fsync(file.fileno())
