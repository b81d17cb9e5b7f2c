import struct

import numpy as np
import pytest
import tiny

from lanewise.files.errors import ModelFileError
from lanewise.files.imatrix import read_imatrix

QUERY, ROUTER, UP, DOWN = (
    f"blk.0.{part}.weight" for part in ("attn_q", "ffn_gate_inp", "ffn_up_exps", "ffn_down_exps")
)


def write_gguf(path, tensors):
    return tiny.write_gguf(path, "imatrix", {}, {name: np.asarray(each, np.float32) for name, each in tensors.items()})


def in_gguf(path, sums, count):
    return write_gguf(path, {f"{QUERY}.in_sum2": [sums], f"{QUERY}.counts": [[count]]})


def write_legacy(path, entries, chunks=2):
    data = struct.pack("<i", len(entries))
    for name, sums in entries.items():
        data += struct.pack(f"<i{len(name)}sii{len(sums)}f", len(name), name.encode(), chunks, len(sums), *sums)
    path.write_bytes(data)
    return path


def in_legacy(path, sums, count):
    return write_legacy(path, {QUERY: sums}, count)


def as_lists(importances):
    assert all(each.dtype == np.float32 for each in importances.values())
    return {name: each.tolist() for name, each in importances.items()}


def test_each_expert_has_its_own_mean_and_an_unused_one_has_ones(tmp_path):
    tensors = {f"{UP}.in_sum2": [[2, 4], [0, 0], [5, 0]], f"{UP}.counts": [[2], [0], [10]], f"{UP}.in_sum": [[-1] * 6]}
    assert as_lists(read_imatrix(write_gguf(tmp_path / "file", tensors))) == {UP: [[1, 2], [1, 1], [0.5, 0]]}


def test_a_legacy_files_experts_are_told_apart_by_the_width_of_their_input(tmp_path):
    path = write_legacy(tmp_path / "file", {DOWN: [2, 4, 6], ROUTER: [8, 6], UP: [2, 4, 6, 8, 10, 12]})
    path.write_bytes(path.read_bytes() + struct.pack("<ii4s", 2, 4, b"text"))
    assert as_lists(read_imatrix(path)) == {DOWN: [[1], [2], [3]], ROUTER: [[4, 3]], UP: [[1, 2], [3, 4], [5, 6]]}
    latent = {ROUTER: [1] * 6, "blk.0.ffn_latent_up.weight": [1] * 3, UP: [1] * 12}
    assert read_imatrix(write_legacy(tmp_path / "latent", latent))[UP].shape == (4, 3)
    with pytest.raises(ModelFileError, match="how many experts"):
        read_imatrix(write_legacy(tmp_path / "alone", {UP: [1] * 6}))


def test_a_legacy_entry_without_a_count_is_a_mean_already(tmp_path):
    assert as_lists(read_imatrix(in_legacy(tmp_path / "file", [3, 5], 0))) == {QUERY: [[3, 5]]}


@pytest.mark.parametrize("write", [in_gguf, in_legacy])
@pytest.mark.parametrize(("value", "cause"), [(-1, "negative"), (np.nan, "not finite"), (np.inf, "not finite")])
def test_impossible_values_are_refused(tmp_path, write, value, cause):
    with pytest.raises(ModelFileError, match=f"{QUERY}.*{cause}"):
        read_imatrix(write(tmp_path / "file", [1, value], 2))


@pytest.mark.parametrize("write", [in_gguf, in_legacy])
def test_a_file_that_is_cut_short_is_refused(tmp_path, write):
    data = write(tmp_path / "whole", [1] * 16, 2).read_bytes()
    for length in range(1, len(data) - 32):  # GGUF's padding may be missing
        (path := tmp_path / str(length)).write_bytes(data[:length])
        with pytest.raises(ModelFileError, match="truncated"):
            read_imatrix(path)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({QUERY: [[1, 2]]}, "such as a model"),
        ({f"{QUERY}.in_sum2": [[1, 2]]}, "lacks the tensor .*counts"),
        ({f"{QUERY}.counts": [[1]]}, "lacks the tensor .*in_sum2"),
        ({f"{QUERY}.in_sum2": [[1, 2, 3]], f"{QUERY}.counts": [[1], [1]]}, "3 sums for 2 matrices"),
        ({f"{QUERY}.in_sum2": [[1, 2]], f"{QUERY}.counts": [[-1]]}, "negative"),
    ],
)
def test_other_gguf_files_are_refused(tmp_path, tensors, cause):
    with pytest.raises(ModelFileError, match=cause):
        read_imatrix(write_gguf(tmp_path / "file", tensors))


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"", "empty"), (b"Some text to calibrate on", "neither"), (bytes(64), "neither"), (b"version git-lfs", "LFS")],
)
def test_other_files_are_refused(tmp_path, data, cause):
    (path := tmp_path / "given.dat").write_bytes(data)
    with pytest.raises(ModelFileError, match=f"given.dat as an importance matrix: .*{cause}"):
        read_imatrix(path)
