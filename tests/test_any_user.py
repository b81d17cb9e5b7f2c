"""A container that is run with any uid: no entry in passwd, no home, and perhaps nowhere to write."""

import os
import sys
import tempfile

import pytest

from lanewise.compiler import cache
from lanewise.files.hub_client import prepare_hub_client

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's users and cache folders")


@pytest.fixture(params=["no home", "an unwritable home"])
def spare(request, tmp_path, monkeypatch):
    """The folder that such a user should get."""
    monkeypatch.setattr(os, "environ", {} if request.param == "no home" else {"HOME": os.devnull})
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path / f"lanewise-{os.geteuid()}"


def is_cached():
    return cache.cached("a", lambda: b"first") == cache.cached("a", lambda: b"second")


def test_caches_go_to_a_private_temporary_folder(spare, tmp_path):
    prepare_hub_client()
    assert is_cached() and os.environ["HF_HOME"] == str(spare / "huggingface")
    assert [*tmp_path.iterdir()] == [spare] and spare.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("fault", ["open to all", "a link", "a file", "another's", "read-only"])
def test_a_temporary_folder_that_is_not_ours_alone_is_not_used(spare, fault, tmp_path, monkeypatch):
    if fault == "open to all":
        spare.mkdir()
        spare.chmod(0o777)
    elif fault == "a link":
        spare.symlink_to(tempfile.mkdtemp())
    elif fault == "a file":
        spare.touch(0o600)
    elif fault == "another's":
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    else:
        monkeypatch.setattr(tempfile, "tempdir", os.devnull)
    prepare_hub_client()
    assert not is_cached() and "HF_HOME" not in os.environ
    assert not [*tmp_path.rglob("*.kernel")]


def test_another_users_kernels_are_run_only_from_a_cache_that_was_named(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)})
    assert is_cached()
    (stored,) = tmp_path.rglob("*.kernel")
    if os.geteuid() == 0:
        os.chown(stored, 12345, 12345)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    os.environ["LANEWISE_CACHE"] = str(stored.parent)
    assert cache.cached("a", lambda: b"ours") == b"first"
    del os.environ["LANEWISE_CACHE"]
    assert cache.cached("a", lambda: b"ours") == b"ours"


@pytest.mark.parametrize("setting", ["HF_HOME", "XDG_CACHE_HOME"])
def test_a_hub_home_that_was_named_is_kept(spare, setting, tmp_path):
    os.environ[setting] = str(tmp_path / "named")
    before = dict(os.environ)
    prepare_hub_client()
    assert os.environ == before


def test_a_filled_cache_on_a_read_only_file_system_still_serves(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)})
    monkeypatch.setattr(tempfile, "tempdir", os.devnull)
    cache.cached("a", lambda: b"from the image")
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert cache.cached("a", lambda: b"compiled") == b"from the image"


@pytest.mark.parametrize("function", ["find_source", "update_source"])
def test_a_hub_name_is_looked_for_in_the_temporary_folder(python, function, tmp_path):
    code = f"""
import os
for name in "HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME": os.environ.pop(name, None)
from lanewise.files import sources
try: sources.{function}("owner/absent")
except OSError:
    from huggingface_hub import constants
    print(constants.HF_HUB_CACHE)
"""
    assert python(code, HOME=os.devnull, TMPDIR=str(tmp_path), HF_HUB_OFFLINE="1").startswith(str(tmp_path))
