import struct

import gguf
import numpy as np
import pytest

import lanewise as lw
from lanewise.gates import oracle
from lanewise.gates.weights import random_weights

MIXED = ["IQ3_S", "IQ2_S", "Q4_K", "Q6_K", "IQ4_NL", "F32"]
WEIGHTS = {name: random_weights(name, 5, 256, np.random.default_rng(0)) for name in MIXED}


def write(path, alignment=None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_uint32("heads", 8), writer.add_array("heads_by_layer", [8, 4]), writer.add_float32("epsilon", 0.25)
    (
        writer.add_bool("flag", True),
        writer.add_string("name", "naïve [red]\x1b[2J"),
        writer.add_array("nested", [[1], [2, 3]]),
    )
    writer.add_array("tokens", [b"a", "中".encode()[:2], b""])
    for name, weights in WEIGHTS.items():
        raw = weights.raw.view(np.float32) if name == "F32" else weights.raw
        writer.add_tensor(f"{name}.weight", raw.copy(), raw_dtype=gguf.GGMLQuantizationType[name])
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return path


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "mon modèle 模型.gguf")


def patch(path, after, offset, code, *values):
    """Overwrites what is `offset` bytes past the first occurrence of `after`."""
    data = bytearray(path.read_bytes())
    struct.pack_into(code, data, data.index(after) + len(after) + offset, *values)
    path.write_bytes(data)
    return path


TYPE, OFFSET = 20, 24  # after a two-dimensional tensor's name


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("alignment", [None, 256])
def test_a_mixed_file_gives_a_kernel_for_each_tensor(tmp_path, version, alignment, rng):
    file, x = (
        lw.open_gguf(patch(write(tmp_path / "m", alignment), b"GGUF", 0, "<I", version)),
        rng.random((2, 256), "f"),
    )
    assert file.version == version
    for name, weights in WEIGHTS.items():
        tensor, y = file.tensors[f"{name}.weight"], lw.linear(x, file.matrix(f"{name}.weight"))
        assert (tensor.format, tensor.shape, tensor.nbytes) == (name, (5, 256), weights.raw.nbytes)
        assert oracle.relative_error(y, oracle.linear(x, weights, "float" if name == "F32" else "int8")) < 1e-5


def test_metadata_is_plain_python(path):
    metadata = lw.open_gguf(path).metadata
    keys = "heads", "heads_by_layer", "epsilon", "flag", "nested", "name"
    assert [metadata[key] for key in keys] == [8, [8, 4], 0.25, True, [[1], [2, 3]], "naïve [red]\x1b[2J"]
    assert [token.encode(errors="surrogateescape") for token in metadata["tokens"]] == [b"a", b"\xe4\xb8", b""]


@pytest.mark.parametrize(
    ("name", "type_id", "cause"),
    [
        ("Q4_K", 137, "has type 137"),
        ("Q4_K", 42, "takes 736 bytes, but as Q2_0"),
        ("Q4_K", 13, "another layout"),
        ("F32", 42, "another layout"),  # the last tensor, whose gap ends with the file
    ],
)
def test_a_tensor_of_an_unknown_or_forked_type_is_refused_alone(path, name, type_id, cause):
    file = lw.open_gguf(patch(path, f"{name}.weight".encode(), TYPE, "<I", type_id))
    with pytest.raises(lw.ModelFileError, match=f"'{name}.weight'.*{cause}"):
        file.matrix(f"{name}.weight")
    assert file.metadata["heads"] == 8
    assert np.array_equal(file.matrix("Q6_K.weight").to_bytes(), WEIGHTS["Q6_K"].raw)


@pytest.mark.parametrize(
    ("after", "offset", "code", "value", "cause"),
    [
        (b"GGUF", 0, "<I", 4, "GGUF version 4"),
        (b"GGUF", 4, "<Q", 2**40, "tensors, and the limit"),
        (b"GGUF", 12, "<Q", 2**63, "metadata keys, and the limit"),
        (b"GGUF", 20, "<Q", 2**64 - 1, "header runs past the end"),
        (b"heads", 0, "<I", 77, "has the type 77"),
        (b"heads_by_layer", 8, "<Q", 2**50, "array elements"),
        (b"IQ3_S.weight", 0, "<I", 5, "dimensions"),
        (b"IQ3_S.weight", 4, "<Q", 2**63, "impossible shape"),
        (b"IQ3_S.weight", OFFSET, "<Q", 2**62, "truncated: the tensor 'IQ3_S.weight'"),
        (b"IQ3_S.weight", OFFSET, "<Q", 3, "not a multiple of 32"),
        (b"IQ2_S.weight", OFFSET, "<Q", 0, "same offset"),
        (b"IQ2", -1, "<c", b"3", "'IQ3_S.weight' twice"),
    ],
)
def test_a_damaged_header_is_refused_by_its_cause(path, after, offset, code, value, cause):
    with pytest.raises(lw.ModelFileError, match=cause):
        lw.open_gguf(patch(path, after, offset, code, value))


def test_a_file_cut_anywhere_is_refused(path):
    whole = path.read_bytes()
    for size in [*range(4, 700, 3), *range(700, len(whole), 211), len(whole) - 1]:
        path.write_bytes(whole[:size])
        with pytest.raises(lw.ModelFileError, match="truncated"):
            lw.open_gguf(path)


def test_random_damage_gives_a_matrix_or_a_clear_error(path, rng):
    whole, outcomes = path.read_bytes(), set()
    for _ in range(400):
        data = np.frombuffer(whole, np.uint8).copy()
        data[rng.integers(4, 650, 2)] = rng.integers(0, 256, 2)
        path.unlink(), path.write_bytes(data.tobytes())
        try:
            file = lw.open_gguf(path)
            outcomes.add(all(file.raw(name).nbytes == tensor.nbytes for name, tensor in file.tensors.items()))
        except lw.ModelFileError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer.*git lfs pull"),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE HTML><title>404</title>", "HTML page.*download it again"),
        (b"PK\x03\x04", "not a GGUF file"),
        (b"", "empty"),
    ],
)
def test_another_kind_of_file_is_named(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(lw.ModelFileError, match=cause):
        lw.open_gguf(path)


def test_a_big_endian_file_is_named(path):
    with pytest.raises(lw.ModelFileError, match=r"big-endian GGUF file \(version 3\)"):
        lw.open_gguf(patch(path, b"GGUF", 0, ">I", 3))


def test_what_was_taken_outlives_the_file(path):
    with lw.open_gguf(path) as file:
        array, w = file.array("F32.weight"), file.matrix("Q4_K.weight")
        with pytest.raises(ValueError, match="no tensor named 'x'"):
            file.matrix("x")
    assert np.array_equal(array.view(np.uint8), WEIGHTS["F32"].raw)
    assert np.array_equal(w.to_bytes(), WEIGHTS["Q4_K"].raw)
    with pytest.raises(ValueError, match="is closed"):
        file.matrix("Q4_K.weight")


def test_a_forks_smaller_tensor_in_last_place_leaves_the_rest_readable(path):
    path.write_bytes(patch(path, b"F32.weight", TYPE, "<I", 42).read_bytes()[:-5000])
    file = lw.open_gguf(path)
    assert file.matrix("Q6_K.weight").shape == (5, 256)
    with pytest.raises(lw.ModelFileError, match="another layout"):
        file.raw("F32.weight")
