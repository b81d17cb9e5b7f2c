"""The output file, which is also the only account of how far its job has come."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from lanewise.integrations.batch.records import failure_in, opening
from lanewise.integrations.batch.tags import differences

_WAY_OUT = "It is left as it was: name another output, or delete it to start again"


class Output:
    def __init__(self, path: Path, file: IO[bytes], tag: str) -> None:
        self._path, self._file, self._tag = path, file, tag

    def resume(self) -> Iterator[bytes]:
        """The records so far. Once all prove to be this job's, it drops a last one that a kill cut short."""
        self._file.seek(0)
        position = end = 0
        while start := self._file.read(len(expected := opening(self._tag, position))):
            if not expected.startswith(start):
                raise self._refusal(position, start)
            if not (record := start + self._file.readline()).endswith(b"\n"):
                self._file.truncate(end)
                return
            try:
                failure_in(record)
            except (ValueError, KeyError):
                raise self._refusal(position, start) from None
            yield record
            position, end = position + 1, end + len(record)

    def add(self, record: bytes) -> None:
        self._file.write(record)
        self._file.flush()

    def _refusal(self, position: int, start: bytes) -> ValueError:
        if position:
            cause = f"was changed or damaged at its line {position + 1}"
        elif not (found := re.match(rb'\{"job": "(\w+-\w+-\w+)", "index": ', start)):
            cause = "is not an output of `lanewise batch`"
        elif others := differences(self._tag, found[1].decode()):
            cause = f"belongs to a job with {others}"
        else:
            cause = "was changed or damaged at its line 1"
        return ValueError(f"{self._path} {cause}. {_WAY_OUT}")


def check_output(path: Path, prompts: Path) -> None:
    if path.exists() and path.samefile(prompts):
        raise ValueError(f"the output {path} is the input: name another file")
    if path.exists() and not path.is_file():
        raise ValueError(f"the output {path} must be an ordinary file, so that the job can resume")


@contextmanager
def open_output(path: Path, tag: str) -> Iterator[Output]:
    with path.open("a+b") as file:
        try:
            _lock(file)
        except (BlockingIOError, PermissionError):
            raise OSError(f"another run is writing {path}") from None
        yield Output(path, file, tag)
        os.fsync(file.fileno())


def _lock(file: IO[bytes]) -> None:
    """The system lets go when the process ends, however it does, so no lock is ever stale."""
    if sys.platform == "win32":
        import msvcrt

        file.seek(0)
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
