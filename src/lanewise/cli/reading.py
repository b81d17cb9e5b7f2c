"""Text from files and from standard input."""

import io
import select
import sys
import time

from lanewise.cli.terminal import note

_QUIET_SECONDS = 2.0  # after which it says what it is waiting for
_UNATTENDED_SECONDS = 20.0


def decode(data: bytes, source: str) -> str:
    """UTF-8, without any byte-order mark, and with every line ending as a newline."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise ValueError(f"{source} is not UTF-8 text: {error}") from None


def read_input() -> str:
    if sys.stdin is None:
        return ""
    if sys.stdin.isatty():
        note(f"type the prompt, then {'Ctrl-Z and Enter' if sys.platform == 'win32' else 'Ctrl-D'} on a new line")
    return decode(sys.stdin.buffer.read(), "standard input").removesuffix("\n")


def read_input_if_piped() -> str:
    """A slow producer looks just like a pipe that a parent left open, and only a person can be asked to choose."""
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    if not _starts_within(_QUIET_SECONDS):
        note("waiting for standard input, which --no-stdin leaves unread")
        if not sys.stderr.isatty() and not _starts_within(_UNATTENDED_SECONDS - _QUIET_SECONDS):
            note(
                f"going on without standard input, which was silent for {_UNATTENDED_SECONDS:g} s; --stdin waits longer"
            )
            return ""
    return read_input()


def _starts_within(seconds: float) -> bool:
    """Whether standard input has something to read by then, or has ended."""
    try:
        if sys.platform == "win32":  # where `select` takes only sockets
            import _winapi
            import msvcrt

            handle, deadline = msvcrt.get_osfhandle(sys.stdin.fileno()), time.monotonic() + seconds
            while not (waiting := _winapi.PeekNamedPipe(handle, 0)[0]) and time.monotonic() < deadline:
                time.sleep(0.02)
            return bool(waiting)
        return bool(select.select([sys.stdin], [], [], seconds)[0])
    except OSError:  # it is not an open pipe, so reading does not wait
        return True
