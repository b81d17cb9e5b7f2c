"""Linux's /proc and /sys. A file that is missing, as all are on another OS, sets no limit."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

ROOT = Path("/")


def text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def numbers(path: Path) -> list[int]:
    """Words such as "max" are left out, and so is -1, which means the same."""
    return [int(word) for word in text(path).split() if word.isdecimal()]


def table(path: Path) -> dict[str, int]:
    """The first number of each line, in bytes, by the words before it."""
    rows = re.findall(r"^([\w ]+?):?[ \t]+(\d+)( kB)?", text(path), re.MULTILINE)
    return {name: int(number) * (1024 if in_kilobytes else 1) for name, number, in_kilobytes in rows}


def cpu_list(path: Path) -> set[int]:
    """Such as "0-3,8"."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", text(path))
    return {cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1)}


def control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's group and of its ancestors, in version 1 or 2. A limit on any of them binds."""
    for controllers, group in re.findall(r"^\d+:(.*?):(.*)$", text(root / "proc/self/cgroup"), re.MULTILINE):
        if controllers and controller not in controllers.split(","):
            continue
        top, mount_point = _mount(root, controller if controllers else "")
        own = PurePosixPath(group)
        below_top = own.relative_to(top) if own.is_relative_to(top) and ".." not in own.parts else PurePosixPath()
        for ancestor in (below_top, *below_top.parents):
            yield root / mount_point.lstrip("/") / ancestor


def _mount(root: Path, controller: str) -> tuple[str, str]:
    """The topmost group in sight (a container sees only its own), and where. Version 2 has no controller's name."""
    pattern = r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$"
    for top, mount_point, kind, options in re.findall(pattern, text(root / "proc/self/mountinfo"), re.MULTILINE):
        if controller in options.split(",") if controller else kind == "cgroup2":
            return top, mount_point
    return "/", f"/sys/fs/cgroup/{controller}"
