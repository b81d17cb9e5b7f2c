"""Runs the x86 targets that this CPU lacks, with each of their instructions replaced by its plain meaning."""

from dataclasses import replace

import pytest

import lanewise as lw
from lanewise.compiler import I8, I16, I32, I64, U8, Array, add_neighbours, concatenate, constant, loop, values
from lanewise.compiler.targets import TARGETS, avx512, vnni
from lanewise.formats import FORMATS
from lanewise.gates.verify import parity


def permuted(table, indices, position):
    table, indices = Array.of([table]), Array.of([indices])
    result = Array(indices.type, 1)
    for i in loop(indices.type.length):
        index = (indices.start + i).load(U8).to(I64)
        (result.start + i).store((table.start + position(i, index)).load(U8))
    return result[0]


def products(left, right):
    return add_neighbours(left.to(I32) * right.to(I32))


def saturated(words):
    return values.maximum(values.minimum(words, 32767), -32768).to(I16)


def affine(vector, matrix, base):
    """Bit i of a result is the parity of the byte and of row 7 - i of the matrix, plus bit i of `base`."""
    result = constant(vector.type, 0) ^ base.view(U8)
    for bit in range(8):
        odd = vector & matrix.shuffle(i - i % 8 + 7 - bit for i in range(64))
        for shift in 4, 2, 1:
            odd ^= odd >> shift
        result ^= (odd & 1) << bit
    return result


MEANINGS = {
    "vpdpbusd": lambda total, a, b: total + add_neighbours(products(a.view(U8), b.view(I8))),
    "vpdpwssd": lambda total, a, b: total + products(a, b),
    "pmaddubs": lambda a, b: saturated(products(a.view(U8), b.view(I8))),
    "pmaddw": products,
    "pshuf": lambda t, i: values.select(i.view(I8) >= 0, permuted(t, i, lambda at, index: at & 48 | index & 15), 0),
    "permvar": lambda t, i: permuted(t, i, lambda _, index: index & 63),
    "vpermi2var": lambda a, i, b: permuted(concatenate([a, b]), i, lambda _, index: index & 127),
    "vgf2p8affineqb": affine,
}


def modelled(name, result, *operands):
    (meaning,) = (MEANINGS[word] for word in name.split(".") if word in MEANINGS)
    return meaning(*operands).view(result.element)


def model_of(name, monkeypatch):
    real, host = TARGETS[name], TARGETS["avx2"]
    if host.missing_features or not real.missing_features:
        pytest.skip("it needs a CPU with AVX2 and without this target")
    schedule = replace(real.schedule, unrolled_tokens=1)
    model = type(f"Modelled_{name}", (type(real),), {"features": host.features, "schedule": schedule})()
    monkeypatch.setitem(TARGETS, name, model)
    monkeypatch.setattr(avx512, "intrinsic", modelled)
    monkeypatch.setattr(vnni, "intrinsic", modelled)
    return model


@pytest.mark.parametrize(
    ("name", "format"),
    [
        *(("avx512", format) for format in ("IQ3_S", "IQ3_XXS", "IQ2_S", "Q4_K", "Q6_K", "Q8_0")),
        *(("avx512bw", format) for format in ("IQ2_XS", "IQ4_NL", "IQ4_XS")),
        *(("avxvnni", format) for format in ("Q4_0", "Q5_0", "Q8_0", "MXFP4", "Q4_K", "Q6_K", "IQ2_S")),
    ],
)
def test_parity(name, format, monkeypatch):
    (report,) = parity.check(FORMATS[format], [model_of(name, monkeypatch), TARGETS["avx2"]], seed=1)
    assert report.failures == []


@pytest.mark.parametrize(("name", "format"), [("llama_tied", None), ("qwen3moe", "Q8_0")])
def test_a_whole_model_with_16_lanes(name, format, tiny_file, monkeypatch):
    model_of("avx512bw", monkeypatch)
    wide, narrow = (lw.load(tiny_file(name, format), target=target) for target in ("avx512bw", "avx2"))
    assert wide.logits(range(131)).tobytes() == narrow.logits(range(131)).tobytes()
    assert [*wide.generate([1], max_tokens=70)] == [*narrow.generate([1], max_tokens=70)]
