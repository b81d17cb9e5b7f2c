"""`lanewise pull`."""

from lanewise.cli.terminal import printable
from lanewise.engine.loading.load import check_architecture
from lanewise.files.sources import update_source


def pull(model: str, /, *, revision: str | None = None) -> None:
    """Download a model from the hub, or update the cached one.

    Args:
        model: A hub name such as owner/repo:Q4_K_M.
        revision: A branch, a tag or a commit.
    """
    print(printable(str(update_source(model, revision, check_architecture).path)))
