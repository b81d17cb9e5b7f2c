"""Defaults for the hub's client, where its own do not work."""

import os
import sys
from pathlib import Path

from lanewise.compiler.folders import is_writable, private_temporary_folder


def prepare_hub_client() -> None:
    """Call it before the client is imported, which is when that reads the environment."""
    if sys.platform == "win32":  # where links need a privilege, and the client warns at length; or, in Wine, vanish
        os.environ.setdefault("HF_HUB_DISABLE_SYMLINKS", "1")
    usual = Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME", "~/.cache")), "huggingface")
    is_usable = is_writable(usual) or os.access(usual, os.R_OK | os.X_OK)  # an image may come with its models
    if "HF_HOME" not in os.environ and not is_usable and (spare := private_temporary_folder()):
        os.environ["HF_HOME"] = str(spare / "huggingface")
