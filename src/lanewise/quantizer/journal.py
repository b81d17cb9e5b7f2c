"""What a job has finished, kept beside its output so that it can go on after a kill."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

from lanewise.files.locking import lock


class Journal:
    """A line of JSON for each result. The first names the job."""

    def __init__(self, file: IO[bytes], job: str) -> None:
        """`file` is open to append to and to read."""
        self._file, self._results = file, dict[str, Any]()
        try:
            lock(file)
        except OSError:
            raise ValueError(f"another job is writing {file.name}") from None
        file.seek(0)
        *whole_lines, rest = file.read().split(b"\n")
        with suppress(ValueError, TypeError):  # a file that is no journal is refused below
            for line in whole_lines:
                self._results |= json.loads(line)
        is_own = self._results.get("job") == job if whole_lines else _line({"job": job}).startswith(rest)
        if not is_own:
            raise ValueError(
                f"{file.name} is from an unfinished job with another model or other options: "
                "run that again to finish it, or delete this file to start afresh"
            )
        file.truncate(sum(len(line) + 1 for line in whole_lines))
        self.once("job", lambda: job)

    def __contains__(self, name: str) -> bool:
        return name in self._results

    @property
    def is_empty(self) -> bool:
        return self._results.keys() == {"job"}

    def once[T](self, name: str, work: Callable[[], T]) -> T:
        """What the work gave, now or in an earlier run. It must be what JSON can hold."""
        if name not in self._results:
            self.record({name: work()})
        result: T = self._results[name]
        return result

    def record(self, results: dict[str, Any]) -> None:
        self._file.write(_line(results))
        self._file.flush()
        os.fsync(self._file.fileno())
        self._results |= results


def _line(results: dict[str, Any]) -> bytes:
    return json.dumps(results).encode() + b"\n"
