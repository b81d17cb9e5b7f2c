"""A GGUF model, which may be split over several files."""

import re
from pathlib import Path

from lanewise.files.errors import ModelFileError
from lanewise.files.gguf import GGUFFile
from lanewise.files.stored import Stored, without_repeats

SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf", re.DOTALL)


def read_shards(path: Path) -> tuple[GGUFFile, dict[str, Stored]]:
    """From any one of the files: the first, which has the metadata, and all the tensors."""
    files = _open_all(GGUFFile(path))
    return files[0], without_repeats(
        (name, Stored.of(name, tensor.format, tensor.shape, file.raw(name)))
        for file in files
        for name, tensor in file.tensors.items()
    )


def _open_all(given: GGUFFile) -> list[GGUFFile]:
    count, name = given.metadata.get("split.count", 1), SHARD_NAME.fullmatch(given.path.name)
    if count in (0, 1):
        return [given]
    if not name or int(name["count"]) != count:
        raise ModelFileError(
            f"{given.path} is one of {count!r:.20} shards, so its name must end as in NAME-00001-of-00003.gguf"
        )
    files = []
    for index in range(int(name["count"])):
        path = given.path.with_name(f"{name['stem']}-{index + 1:05}-of-{name['count']}.gguf")
        if not path.is_file():
            raise ModelFileError(f"the shard {path} is missing")
        files.append(given if path == given.path else GGUFFile(path))
        if (files[-1].metadata.get("split.no"), files[-1].metadata.get("split.count")) != (index, count):
            raise ModelFileError(f"{path} is named as shard {index + 1} of {count}, but its metadata says otherwise")
    return files
