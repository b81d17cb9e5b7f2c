"""A model's name on the Hugging Face hub: owner/repo, which @REVISION and :QUANT or :FILE.gguf may follow."""

import re
from typing import NamedTuple

_NAME = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<before>[^:@]+))?(:(?P<quant>[^:@]+))?(@(?P<after>[^:@]+))?", re.ASCII
)
_FILE_EXTENSIONS = ".gguf", ".safetensors", ".json", ".bin"
DEFAULT_REVISION = "main"


class HubName(NamedTuple):
    repo: str
    revision: str  # a branch, a tag or a commit
    quant: str | None  # or a file's name


def parse_hub_name(text: str, revision: str | None) -> HubName | None:
    if not (name := _NAME.fullmatch(text)) or name["repo"].lower().endswith(_FILE_EXTENSIONS):
        return None
    revisions = sorted({each for each in (name["before"], name["after"], revision) if each is not None})
    if len(revisions) > 1:
        raise ValueError(f"{text} is given two revisions: {' and '.join(revisions)}")
    [revision] = revisions or [DEFAULT_REVISION]
    if not re.fullmatch(r"\w[^\s:\\]*", revision) or ".." in revision:
        raise ValueError(f"a revision is a branch, a tag or a commit, and {revision!r} cannot be one")
    return HubName(name["repo"], revision, name["quant"])
