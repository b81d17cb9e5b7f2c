"""A file that is written to while it is in use."""

import gc
import os
import shutil
import sys

import numpy as np
import psutil
import pytest

import lanewise as lw
from lanewise.files import gguf
from lanewise.files.mapping import mapped_file_of, read, read_ahead
from lanewise.gates.weights import SAMPLE
from lanewise.runtime import source_check

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it forbids most of these changes")
NAME = "IQ3_S.gate"


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(-100, os.SEEK_END)
        file.write(bytes(100))


CHANGES = {"overwritten": overwrite, "cut short": lambda path: os.truncate(path, 10)}


@pytest.fixture
def path(tmp_path):
    return shutil.copy2(SAMPLE, tmp_path / "model.gguf")


@pytest.mark.parametrize("change", CHANGES)
def test_every_way_to_read_a_changed_file_says_so(path, change):
    file = lw.open_gguf(path)
    view = file.raw(NAME)[3:]
    CHANGES[change](path)
    for use in (
        file.header,
        lambda: file.raw(NAME),
        lambda: file.array("input.gate"),
        lambda: file.matrix(NAME),
        lambda: read(view),
        mapped_file_of(view).check,
        source_check(view),
    ):
        with pytest.raises(lw.ModelFileError, match=f"model.gguf has changed: it was {change}"):
            use()


@pytest.mark.parametrize("step", ["parse_header", "Matrix"])
def test_a_file_cut_short_in_the_middle_of_a_step_is_not_touched(path, sample, monkeypatch, step):
    real, expected = getattr(gguf, step), sample.raw(NAME)

    def cut_first(*arguments, **options):
        os.truncate(path, 0)
        return real(*arguments, **options)

    monkeypatch.setattr(gguf, step, cut_first)
    file = lw.open_gguf(path)
    if step == "Matrix":
        assert np.array_equal(file.matrix(NAME).to_bytes(), expected)
    with pytest.raises(lw.ModelFileError, match="cut short"):
        file.matrix(NAME)


@pytest.mark.parametrize(
    "change",
    [
        lambda path: path.unlink(),
        lambda path: path.rename(path.with_name("moved")),
        lambda path: os.replace(shutil.copy(__file__, path.with_name("new")), path),
        lambda path: path.chmod(0o400),
        lambda path: os.link(path, path.with_name("link")),
    ],
)
def test_changing_only_its_name_or_mode_is_harmless(path, sample, change):
    file = lw.open_gguf(path)
    change(path)
    assert np.array_equal(file.matrix(NAME).to_bytes(), sample.raw(NAME))


@pytest.mark.parametrize("part", [np.s_[:], np.s_[5:9], np.s_[::-2, 7:50], np.s_[:0]])
@pytest.mark.parametrize("room", [10, 1 << 20])
def test_reading_a_view_gives_its_bytes(sample, part, room):
    view, buffer = sample.raw(NAME)[part], np.empty(room, np.uint8)
    read_ahead(view)
    copy = read(view, buffer)
    assert np.array_equal(copy, view) and not np.shares_memory(copy, view)
    assert np.shares_memory(copy, buffer) == (0 < view.size < room)


def test_an_ordinary_array_is_left_alone():
    array = np.ones((2, 3), np.uint8)
    source_check(array)()
    assert read(array) is array and mapped_file_of(array) is None


def test_the_file_is_closed_with_its_last_view(path):
    gc.collect()
    before = psutil.Process().num_fds()
    view = lw.open_gguf(path).raw(NAME)
    assert psutil.Process().num_fds() > before
    del view
    assert psutil.Process().num_fds() == before
