"""A folder for the hub's client, where the user has no home to keep it in."""

import os
from pathlib import Path

from lanewise.compiler.folders import is_writable, private_temporary_folder


def provide_hub_home() -> None:
    """Call it before the client is imported, which is when that reads HF_HOME, for its cache, token and logs."""
    usual = Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME", "~/.cache")), "huggingface")
    is_usable = is_writable(usual) or os.access(usual, os.R_OK | os.X_OK)  # an image may come with its models
    if "HF_HOME" not in os.environ and not is_usable and (spare := private_temporary_folder()):
        os.environ["HF_HOME"] = str(spare / "huggingface")
