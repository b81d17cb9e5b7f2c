"""The product's own checks pass, and each fails when it should."""

import ctypes
from functools import partial

import numpy as np
import pytest

from lanewise.compiler import F32, Kernel, Pointer, llvm, scratch
from lanewise.compiler.emitter import current
from lanewise.compiler.targets import PORTABLE, TARGETS, choose_target, usable_targets
from lanewise.compiler.values import intrinsic
from lanewise.formats import FORMATS
from lanewise.gates import verify
from lanewise.gates.speed import equivalence
from lanewise.gates.speed.routes import OurRoute
from lanewise.gates.verify import disassembly, memory, mutations, parity
from lanewise.gates.verify.instructions import instructions
from lanewise.gates.weights import random_weights
from lanewise.ops.linear import linear

BEST = [choose_target()]


@pytest.mark.parametrize("name", FORMATS)
def test_parity_memory_and_disassembly(name):
    format = FORMATS[name]
    for report in *parity.check(format, BEST, 1), memory.check(format, BEST, 1), disassembly.check(format, BEST):
        assert report.cases > 0
        assert report.failures == []


@pytest.mark.parametrize("name", TARGETS)
def test_every_target_compiles_within_its_features_on_any_machine(name):
    assert disassembly.check(FORMATS["IQ3_XXS"], [TARGETS[name]]).failures == []


def test_every_mutant_is_caught_and_a_harmless_one_would_be_reported():
    reports = [report for name in mutations.MUTATIONS for report in mutations.check(name, BEST, 1)]
    assert [report.detail.startswith("caught") and not report.failures for report in reports] == [True] * 4
    assert "survived" in mutations.hunt("Q4_K", "unchanged", lambda format: {}, BEST, 1).failures[0]


def test_parity_notices_one_bit(monkeypatch):
    def off_by_a_bit(x, *arguments):
        y = linear(x, *arguments)
        y.view(np.int32)[0, 0] ^= len(x) == 5
        return y

    monkeypatch.setattr(parity, "linear", off_by_a_bit)
    (report,) = parity.check(FORMATS["Q4_0"], BEST, 1)
    assert report.failures
    assert all("bits differ" in failure for failure in report.failures)


def test_a_canary_notices_one_float_too_many(monkeypatch):
    def overrun(x, w, rows, out, *options):
        ctypes.memset(out.ctypes.data + out.nbytes, 0, 4)
        return linear(x, w, rows, out, *options)

    monkeypatch.setattr(memory, "linear", overrun)
    assert "wrote outside" in memory.check(FORMATS["Q4_0"], BEST, 1).failures[0]


@pytest.mark.parametrize("at_end", [True, False])
def test_a_read_one_byte_outside_is_reported_as_a_crash(at_end):
    def stray(at_end):
        array = memory.guarded(np.zeros(100, np.uint8), at_end)
        return [ctypes.string_at(array.ctypes.data + (100 if at_end else -1), 1)]

    (report,) = verify._in_own_process("stray", partial(stray, at_end))
    assert "crashed" in report.failures[0]


def test_richer_kernels_fail_as_poorer_ones():
    report = disassembly.refute()
    assert (report.cases, report.failures) == (5, [])


@pytest.mark.parametrize(
    ("code", "needs"),
    [
        ("660ffec1", set()),  # paddd
        ("660f3800c1", {"avx"}),  # pshufb
        ("c5fdfec1", {"avx2"}),  # vpaddd ymm
        ("62f17d28fec1", {"avx512f"}),  # the same in EVEX, with no zmm to give it away
        ("c4e2f9f7c1", {"avx2", "bmi2"}),  # shlx
        ("660f78c00102", {"sse4a"}),  # extrq
        ("c4e27d50c1", {"avxvnni"}),  # vpdpbusd in VEX
        ("62f27d488dc1", {"avx512f", "avx512vbmi"}),  # vpermb
    ],
)
def test_an_instruction_is_traced_to_its_feature(code, needs):
    assert [found for _, found in instructions(bytes.fromhex(code + "c3"), is_x86=True)] == [needs, set()]


@pytest.mark.parametrize("architecture", ["x86_64", "aarch64"])
@pytest.mark.parametrize("system", ["unknown-linux-gnu", "pc-windows-msvc", "apple-macosx"])
def test_calls_to_the_c_library_are_found_and_a_large_frame_needs_none(architecture, system):
    @Kernel
    def careless(target, *, x: Pointer):
        (x + 8).store(scratch(100_000))
        x.store(intrinsic("exp.f32", F32, x.load(F32)))
        current().declarations.add("declare void @a_name_too_long_for_coff()")
        Pointer("@a_name_too_long_for_coff").call()

    code = llvm.compile_object(careless.trace(PORTABLE), llvm.Machine(f"{architecture}-{system}", ()))
    prefix = "it calls _" if "apple" in system else "it calls "
    assert sorted(disassembly.faults(code, [])) == [f"{prefix}a_name_too_long_for_coff", f"{prefix}expf"]


@pytest.mark.parametrize("name", FORMATS)
def test_int8_and_float_agree_in_the_exact_regime(name, rng):
    routes = [OurRoute("compact", BEST[0].name, precision) for precision in (None, "float")]
    assert "exact regime" in equivalence.prove(routes, random_weights(name, 8, 256, rng), np.ones((2, 256), "f"))


class Wrong(OurRoute):
    def first_result(self):
        return super().first_result() + np.float32(0.5)


class Blind(OurRoute):
    """Keeps the first weights that it is given."""

    def load(self, matrices):
        return hasattr(self, "matrices") or super().load(matrices)


@pytest.mark.parametrize("precision", ["int8", "fixed"])
@pytest.mark.parametrize(("route", "cause"), [(Wrong, "not compared"), (Blind, "went unnoticed")])
def test_no_ratio_without_equivalence(route, cause, precision, rng):
    sides = [OurRoute("compact", BEST[0].name, "int8"), route("compact", usable_targets()[-1].name, precision)]
    with pytest.raises(equivalence.NotEquivalentError, match=cause):
        equivalence.prove(sides, random_weights("Q4_K", 8, 256, rng), rng.standard_normal((1, 256), np.float32))
