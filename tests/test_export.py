"""The exported objects, through a real linker."""

import ctypes
import functools
import shutil
import subprocess
from itertools import pairwise
from pathlib import Path

import gguf
import numpy as np
import pytest
from elftools.elf.elffile import ELFFile
from test_contract import extreme_rows

import lanewise as lw
from lanewise.compiler.targets import TARGETS, choose_target
from lanewise.formats import FORMATS
from lanewise.gates import oracle
from lanewise.gates.verify.disassembly import faults
from lanewise.gates.verify.memory import guarded
from lanewise.gates.weights import random_weights
from lanewise.integrations.export import export
from lanewise.kernels.panels.layout import find_layout

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="it needs a C compiler")
BEST = choose_target().name


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Gives `call(function, *arguments)`, where an array stands for its address."""

    @functools.cache
    def link(format, target=BEST, layout="compact"):
        _, code = export(find_layout(FORMATS[format], layout), TARGETS[target], tmp_path_factory.mktemp("export"))
        subprocess.run(["cc", "-shared", "-nostdlib", code, "-o", code.with_suffix(".so")], check=True)
        library = ctypes.CDLL(code.with_suffix(".so"))

        def call(name, *arguments):
            function = getattr(library, f"{code.stem}_{name}")
            function.restype = ctypes.c_int64
            return function(*(ctypes.c_int64(a.ctypes.data if isinstance(a, np.ndarray) else a) for a in arguments))

        return call

    return link


def room(size):
    return guarded(np.zeros(size, np.uint8))


def bands(total):
    return pairwise([0, total // 3, total // 3, total - 1, total])


def in_bands(call, name, tokens, rows, cols, *operands):
    """Each band must fill its own part of the output, and no other."""
    out = guarded(np.full((tokens, rows), np.nan, np.float32))
    for begin, end in bands(rows) if rows > 1 else [(0, 1)]:
        assert call(name, out, *operands, rows, cols, tokens, begin, end) == 0
        assert np.isnan(out[:, end:]).all()
    return out


def q8_k(values, scales):
    blocks = np.zeros(scales.shape, [("d", "<f4"), ("qs", "i1", 256), ("bsums", "<i2", 16)])
    blocks["d"], blocks["qs"] = scales, values.reshape(*scales.shape, 256)
    blocks["bsums"] = values.reshape(*scales.shape, 16, 16).sum(-1)
    return guarded(blocks.view(np.uint8))


@pytest.mark.parametrize(
    ("format", "layout"), [("IQ3_S", "expanded"), ("Q6_K", "compact"), ("Q8_0", "compact"), ("BF16", "compact")]
)
@pytest.mark.parametrize(("rows", "tokens"), [(1, 1), (37, 3), (48, 70)])
def test_packed_functions_give_pythons_bits(exported, format, layout, rows, tokens, rng):
    call, cols = exported(format, layout=layout), 100 if format == "BF16" else 512
    weights, x = [random_weights(format, rows, cols, rng) for _ in range(2)], rng.standard_normal((tokens, cols), "f")
    packed, activations = (
        [room(call("packed_size", rows, cols)) for _ in weights],
        room(call("activations_size", cols, tokens)),
    )
    for begin, end in bands(rows):
        for place, (raw, _) in zip(packed, weights, strict=True):
            assert call("pack", place, guarded(raw), rows, cols, begin, end) == 0
    for begin, end in bands(tokens):
        assert call("quantize", activations, guarded(x), cols, tokens, begin, end) == 0
    gate, up = (lw.Matrix(*each) for each in weights)
    assert np.array_equal(in_bands(call, "rows", tokens, rows, cols, packed[0], activations), lw.linear(x, gate))
    assert np.array_equal(in_bands(call, "gate_up", tokens, rows, cols, *packed, activations), lw.swiglu(x, gate, up))


@pytest.mark.parametrize("format", ["IQ3_S", "Q6_K", "Q8_0", "Q4_1", "BF16"])
@pytest.mark.parametrize(("rows", "tokens"), [(1, 1), (37, 3), (48, 70)])
def test_ggml_functions_give_pythons_bits(exported, format, rows, tokens, rng):
    """Whole numbers under a peak of 127, times a power of two, are rounded alike by ggml and by us."""
    call, cols = exported(format, layout="expanded" if format == "IQ3_S" else "compact"), 512
    values, scales = rng.integers(-127, 128, (tokens, cols)), 2.0 ** rng.integers(-9, -5, (tokens, 2))
    values[:, ::32] = 127
    x = given = np.float32(values * scales.repeat(256, 1))
    if FORMATS[format].block == 256:
        given = q8_k(values, scales)
    elif format != "BF16":
        given = gguf.quantize(x, gguf.GGMLQuantizationType.Q8_0).reshape(-1, 34)
        given = np.insert(given, [2, 2], 0, axis=1) if format == "Q4_1" else given  # Q8_1, whose sum is not read
    raws, scratch = (
        [guarded(random_weights(format, rows, cols, rng).raw) for _ in range(2)],
        room(call("scratch_size", cols, tokens)),
    )
    gate, up = (lw.Matrix(raw, format) for raw in raws)
    given = guarded(given)
    assert np.array_equal(in_bands(call, "rows_ggml", tokens, rows, cols, raws[0], given, scratch), lw.linear(x, gate))
    found = in_bands(call, "gate_up_ggml", tokens, rows, cols, *raws, given, scratch)
    assert np.array_equal(found, lw.swiglu(x, gate, up))


@pytest.mark.parametrize("format", ["Q6_K", "IQ4_XS", "Q5_K", "IQ2_S"])
def test_q8_k_may_hold_minus_128(exported, format, target, rng):
    call, weights = exported(format, target), extreme_rows(format, rng)
    values = np.array([np.full(1024, -128), np.full(1024, 127), rng.choice([-128, 127, 0], 1024)])
    expected = oracle.linear(np.float32(values / -4), weights, "float")
    for tokens in 1, 3:
        x, scratch = q8_k(values[:tokens], np.full((tokens, 4), -0.25)), room(call("scratch_size", 1024, tokens))
        found = in_bands(call, "rows_ggml", tokens, 4, 1024, guarded(weights.raw), x, scratch)
        np.testing.assert_allclose(found, expected[:tokens], rtol=1e-5)


def test_a_bad_size_or_range_is_refused(exported):
    call = exported("Q6_K")
    assert [call("packed_size", *shape) for shape in [(8, 100), (8, 0), (-1, 256), (1 << 40, 256)]] == [-1] * 4
    for shape in (8, 256, 1, 0, 9), (8, 256, 1, -1, 8), (8, 256, 1, 5, 4), (8, 255, 1, 0, 8), (8, 256, -1, 0, 8):
        assert call("rows", 0, 0, 0, *shape) == call("gate_up_ggml", 0, 0, 0, 0, 0, *shape) == -1
    assert call("rows", 0, 0, 0, 8, 256, 0, 0, 8) == 0


@pytest.mark.parametrize("name", ["avx512", "avx2", "neon"])
def test_an_object_for_any_target_stands_alone(run, name, tmp_path):
    status, printed = run("export", "--format", "Q4_0", "--target", name, "-o", tmp_path / "new")
    header, code = map(Path, printed.splitlines())
    assert (status, header.name) == (0, f"lanewise_q4_0_{name}.h")
    subprocess.run(["cc", "-fsyntax-only", "-Wall", "-Werror", "-x", "c", header], check=True)
    assert faults(code.read_bytes(), TARGETS[name].features) == []
    if code.read_bytes().startswith(b"\x7fELF"):
        with code.open("rb") as file:
            sections = [section.name for section in ELFFile(file).iter_sections()]
        assert not [name for name in sections if name.startswith((".init", ".ctors", ".data", ".bss"))]


def test_the_c_example_gives_pythons_bits(run, sample, tmp_path):
    assert run("export", "--format", "IQ3_S", "--target", "portable", "-o", tmp_path)[0] == 0
    source, program = Path(__file__).parents[1] / "examples/engine.c", tmp_path / "engine"
    subprocess.run(["cc", "-pthread", "-I", tmp_path, source, *tmp_path.glob("*.o"), "-o", program], check=True)
    gate, up, x = sample.matrix("IQ3_S.gate"), sample.matrix("IQ3_S.up"), sample.array("input.gate")
    given = gate.to_bytes().tobytes() + up.to_bytes().tobytes() + x.tobytes()
    done = subprocess.run([program, *map(str, (*gate.shape, len(x)))], input=given, capture_output=True, check=True)
    assert done.stdout == lw.swiglu(x, gate, up).tobytes()
