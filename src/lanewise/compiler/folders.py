"""Where to cache things for a user who may have no home, as in a container that is run with any uid."""

import os
import stat
import sys
import tempfile
from pathlib import Path


def is_writable(folder: Path) -> bool:
    """Whether it is, or could be made. A path is still relative if its `~` stood for nothing."""
    nearest = next((each for each in (folder, *folder.parents) if os.path.exists(each)), folder)
    return folder.is_absolute() and os.access(nearest, os.W_OK | os.X_OK)


def is_trusted(status: os.stat_result) -> bool:
    """Whether it belongs to this user or to root."""
    return sys.platform == "win32" or status.st_uid in (0, os.geteuid())


def private_temporary_folder() -> Path | None:
    """The same for each of this user's processes. Anybody can take the name first, and then there is none."""
    if sys.platform == "win32":  # every user has a profile
        return None
    try:
        folder = Path(tempfile.gettempdir(), f"lanewise-{os.geteuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
    except OSError:
        return None
    is_ours_alone = stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077
    return folder if is_ours_alone else None
