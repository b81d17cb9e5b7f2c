"""A repository's folder in the hub's cache. Nothing here uses the network.

Beside what the hub's client keeps, it has each commit's list of files, and a ref for each name that has been loaded.
So a name keeps its commit, whatever is fetched later, and `hf cache prune` leaves that commit alone.
"""

import json
import os
import secrets
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from lanewise.files.choosing import (
    ADAPTER,
    ADAPTER_WEIGHTS,
    CONFIG,
    MODULES,
    TOKENIZER,
    WEIGHTS,
    WEIGHTS_INDEX,
    choose,
    is_gguf,
    module_files,
    vocabulary_files,
    with_weights,
)
from lanewise.files.folders import entries, files_in, locate, published_name
from lanewise.files.hub_names import DEFAULT_REVISION, HubName
from lanewise.files.json import read_json

_OURS = "lanewise"


class CachedRepo:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @classmethod
    def of(cls, repo: str) -> CachedRepo:
        from huggingface_hub import constants

        return cls(Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}").expanduser())

    def find(self, name: HubName) -> Path | None:
        """The model, if all of it is here."""
        pinned = self.commit_of(name)
        for snapshot in [self._folder / "snapshots" / pinned] if pinned else self.snapshots(name.revision):
            with suppress(ValueError, KeyError):  # the name fits no model of that commit, or a file is missing
                path = self._whole_model(name, snapshot)
                if not pinned:
                    self.pin(name, snapshot.name)
                return path
        return None

    def snapshots(self, revision: str = DEFAULT_REVISION) -> list[Path]:
        """Those that the revision has led to, the latest first."""
        refs, found = self._refs(), entries(self._folder / "snapshots")
        found.sort(key=lambda each: (each.name == refs.get(revision), each.stat().st_mtime), reverse=True)
        ours = _ref(HubName("", revision, None))  # which starts the ref of each quant
        commits = {revision, *(commit for ref, commit in refs.items() if ref == revision or ref.startswith(ours))}
        if revision == DEFAULT_REVISION:  # which has left behind those that no ref names
            commits |= {each.name for each in found} - set(refs.values())
        return [each for each in found if each.name in commits]

    def commit_of(self, name: HubName) -> str | None:
        return self._refs().get(_ref(name))

    def pin(self, name: HubName, commit: str) -> None:
        _write(self._folder / "refs" / _ref(name), commit)

    def keep_listing(self, commit: str, names: list[str]) -> None:
        _write(self._listing(commit), json.dumps(names))

    def _listing(self, commit: str) -> Path:
        return self._folder / _OURS / f"{commit}.json"

    def _refs(self) -> dict[str, str]:
        refs = self._folder / "refs"
        paths = (path for path in refs.rglob("[!.]*") if path.is_file())
        return {path.relative_to(refs).as_posix(): path.read_text("ascii", "replace").strip() for path in paths}

    def _whole_model(self, name: HubName, snapshot: Path) -> Path:
        files = files_in(snapshot, depth=4)
        published = self._published(name.repo, snapshot.name, files)
        chosen = choose(name.repo, published or files, name.quant, all_known=bool(published))
        chosen = with_weights(chosen, files.__getitem__)
        needed = chosen if published or is_gguf(chosen[0]) else [*chosen, *_likely_companions(files)]
        if missing := [each for each in needed if published_name(each) not in files]:
            raise KeyError(missing)
        return locate(snapshot, chosen, files)

    def _published(self, repo: str, commit: str, present: Collection[str]) -> list[str]:
        """The commit's files, or none if that is not known."""
        with suppress(OSError, ValueError):
            return list(json.loads(self._listing(commit).read_bytes()))

        from huggingface_hub import get_cached_repo_tree
        from huggingface_hub.errors import CachedRepoTreeNotFoundError

        try:
            tree = [file.path for file in get_cached_repo_tree(repo, revision=commit)]
        except CachedRepoTreeNotFoundError:
            return []
        # Another program filled this snapshot, and the lesser files that it did without can be done without.
        vital = WEIGHTS, WEIGHTS_INDEX, ADAPTER, ADAPTER_WEIGHTS, *vocabulary_files(tree), *module_files(tree)
        return [name for name in tree if name in present or name in vital or is_gguf(name)]


def _ref(name: HubName) -> str:
    return f"{_OURS}/" + quote(f"{name.revision}:{(name.quant or '').upper()}", safe="")


def _write(path: Path, text: str) -> None:
    """All at once, since another process may be reading. A cache that is read-only still serves."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{secrets.token_hex(8)}")
        draft.write_text(text, "ascii")
        os.replace(draft, path)


def _likely_companions(files: Mapping[str, Path]) -> list[str]:
    """Another program may have fetched the weights alone. A model with no head may have modules to pool with."""
    classes = read_json(files[CONFIG]).get("architectures")
    is_headless = isinstance(classes, list) and any(str(name).endswith("Model") for name in classes)
    return ([] if vocabulary_files(files) else [TOKENIZER]) + ([MODULES] if is_headless else [])
