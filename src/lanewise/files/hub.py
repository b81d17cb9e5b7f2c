"""Fetching a model from the Hugging Face hub."""

import errno
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from lanewise.files.choosing import CONFIG, choose, is_gguf, with_weights
from lanewise.files.configs import model_type
from lanewise.files.folders import files_in, locate
from lanewise.files.hub_cache import CachedRepo
from lanewise.files.hub_names import HubName
from lanewise.files.json import read_json

_PATIENCE_SECONDS = 10
_START_BYTES = 16 << 10
_ARCHITECTURE = re.compile(rb"\x14\0{7}general\.architecture\x08\0{3}(.)\0{7}", re.DOTALL)  # up to its value


def fetch(name: HubName, check: Callable[[str], object] | None, commit: str | None = None) -> Path:
    """Downloads what the cache lacks of `commit`, or else of the revision as it is now. The name then means that."""
    revision = commit or name.revision
    with _explained(name._replace(revision=revision)):
        info = hub.model_info(name.repo, revision=revision, timeout=_PATIENCE_SECONDS)
    commit, names = str(info.sha), [file.rfilename for file in info.siblings or ()]
    chosen, get = choose(name.repo, names, name.quant), partial(download, name, commit)
    if check:
        if is_gguf(chosen[0]):
            kind = _architecture(name, commit, chosen[0])
        else:
            kind = model_type(read_json(get(CONFIG)), name.repo)
        if isinstance(kind, str):
            check(kind)

    cache = CachedRepo.of(name.repo)
    cache.keep_listing(commit, names)
    chosen = with_weights(chosen, get)
    paths = [*map(get, chosen)]
    cache.pin(name, commit)
    snapshot = paths[0].parents[chosen[0].count("/")]
    return locate(snapshot, chosen, files_in(snapshot, depth=4))


def download(name: HubName, commit: str | None, file: str) -> Path:
    with _explained(name, file):
        return Path(hub.hf_hub_download(name.repo, file, revision=commit))


def _architecture(name: HubName, commit: str, file: str) -> str | None:
    """From the start of a GGUF file, where converters put it."""
    url = hub.hf_hub_url(name.repo, file, revision=commit)
    headers = build_hf_headers() | {"Range": f"bytes=0-{_START_BYTES - 1}"}
    with (
        _explained(name, file),
        hub.get_session().stream("GET", url, headers=headers, timeout=_PATIENCE_SECONDS) as response,
    ):
        hf_raise_for_status(response)
        start = next(response.iter_bytes(_START_BYTES), b"")
    found = _ARCHITECTURE.search(start[:-256] or start)  # so that the value is not cut short
    return found and start[found.end() :][: ord(found[1])].decode(errors="replace")


@contextmanager
def _explained(name: HubName, file: str | None = None) -> Iterator[None]:
    """One line, in place of the client's paragraphs and its chain of retries."""
    try:
        yield
    except errors.GatedRepoError:
        raise PermissionError(f"{name.repo} is gated: accept its terms on the hub, and run `hf auth login`") from None
    except errors.RevisionNotFoundError:
        raise FileNotFoundError(f"{name.repo} has no revision {name.revision}") from None
    except errors.RepositoryNotFoundError, errors.HFValidationError:
        cause = "no such file or folder, nor a repository that the hub lets you see"
        raise FileNotFoundError(errno.ENOENT, cause, name.repo) from None
    except Exception as error:  # each HTTP library has its own errors
        if file:
            raise OSError(f"the download of {file} from {name.repo} failed: {_cause(error)}") from None
        raise OSError(f"{_absence(name)}, and the hub cannot give it: {_cause(error)}") from None


def _absence(name: HubName) -> str:
    snapshots = CachedRepo.of(name.repo).snapshots(name.revision)
    if cached := sorted({file for each in snapshots for file in files_in(each) if is_gguf(file)}):
        return f"the cache has only {', '.join(cached)} of {name.repo}"
    return f"{name.repo} is not a file or folder"


def _cause(error: BaseException) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.HfHubHTTPError):
        return f"{error.response.status_code} {error.server_message or error.response.reason_phrase}".splitlines()[0]
    return str(error).strip().partition("\n")[0] or type(error).__name__
