"""Keeps two jobs from writing one file."""

import sys
from typing import IO


def lock(file: IO[bytes]) -> None:
    """Or raises `OSError`. The system lets go when the process ends, however it does, so no lock is ever stale."""
    if sys.platform == "win32":
        import msvcrt

        file.seek(0)
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
