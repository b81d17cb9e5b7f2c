"""The vector language's arithmetic, the choice of target, and the kernel cache."""

import ctypes
import mmap
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest
from exact import round_to_float32

import lanewise as lw
from lanewise.compiler import F32, U16, Call, Kernel, Pointer, Value, cache, cpu, llvm, loop, scratch, windows
from lanewise.compiler.emitter import ENTRY_POINT, byte_array, tracing
from lanewise.compiler.targets import TARGETS, choose_target
from lanewise.gates.verify.instructions import instructions
from lanewise.gates.verify.objects import read_object
from lanewise.kernels.elementary import exp, round_to_even, silu, to_half
from lanewise.runtime import Plan, Step, address


def apply(target, operation, *arrays):
    """Compiles `operation`, from vectors to a vector of float32, and maps it over the arrays."""
    target, out = TARGETS[target], np.empty(len(arrays[0]), np.float32)

    @Kernel
    def mapping(target, *, begin: Value, end: Value, result: Pointer, rest: Pointer):
        types = [(F32 if array.itemsize == 4 else U16)[target.lanes] for array in arrays]
        for i in loop(begin, end):
            vectors = [((rest + 8 * n).load_pointer() + i * type.size).load(type) for n, type in enumerate(types)]
            (result + i * target.width).store(operation(*vectors))

    kernel = llvm.load_object(llvm.compile_object(mapping.trace(target), target.machine), target.machine)
    Plan([Step(Call("mapping", kernel, [*map(address, (out, *arrays))]), len(out) // target.lanes, 1)]).run(1)
    return out


def test_fma_rounds_once(target, rng):
    a, b = (np.ldexp(rng.uniform(1, 2, 2048), rng.integers(-70, 30, 2048)).astype(np.float32) for _ in range(2))
    c = np.concatenate([-(a * b)[:1024], (a * b)[1024:] * np.float32(2**24)])
    # Here the exact sum is a hair from halfway between two floats, and float64 loses the hair.
    a[:2], b[:2], c[:2] = 1 + 2**-23, [2**-24 - 2**-47, 2**-47 - 2**-24], 1 + 2**-23
    expected = [
        round_to_float32(Fraction(x) * Fraction(y) + Fraction(z)) for x, y, z in np.stack([a, b, c], 1).tolist()
    ]
    assert not np.array_equal((a.astype(float) * b + c).astype(np.float32), expected)
    assert np.array_equal(apply(target, TARGETS[target].fma, a, b, c), expected)


def test_every_float16_widens_exactly(target):
    bits = np.arange(1 << 16, dtype=np.uint16)
    assert np.array_equal(apply(target, TARGETS[target].widen_halves, bits), bits.view(np.float16), equal_nan=True)


def test_narrowing_to_float16_rounds_ties_to_even(target):
    halves = np.arange(0x7C01, dtype=np.uint16).view(np.float16).astype(np.float32)
    halves[-1] = 65536
    ties = (halves[:-1] + halves[1:]) / 2
    x = np.concatenate([halves[1:], -ties, np.nextafter(ties, 0), np.nextafter(ties, 1e9), halves[1:] * 1e30])
    with np.errstate(over="ignore"):
        assert np.array_equal(apply(target, to_half, x).view(np.int32), x.astype(np.float16).view(np.uint16))


def test_rounding_to_even_at_every_size(target, rng):
    x = np.ldexp(rng.integers(-(2**24), 2**24, 4096), rng.integers(-26, 40, 4096)).astype(np.float32)
    x[:6] = 0.5, -1.5, 2.5, 2**23 - 0.5, 2**22 + 0.5, 2**23 + 1
    assert np.array_equal(apply(target, round_to_even, x), np.rint(x))


def test_exp_and_silu_are_accurate_and_alike_on_every_target(target):
    x = np.linspace(-87, 88, 1 << 16, dtype=np.float32)
    found = apply(target, exp, x)
    assert np.abs(found / np.exp(x.astype(float)) - 1).max() < 2 * 2**-23
    assert np.array_equal(found, apply("portable", exp, x))
    edges = np.float32([-1e30, -200, 0, 200, 1e30, np.nan, np.inf, -np.inf] * 2)
    expected = np.float32([0, 0, 0, 200, 1e30, np.nan, np.inf, np.nan] * 2)
    assert np.array_equal(apply(target, silu, edges), expected, equal_nan=True)


def test_a_traced_value_cannot_steer_python():
    with tracing(), pytest.raises(TypeError, match="use `when` or `select`"):
        bool(Pointer("%p").load(F32) < 0)


def test_import_compiles_nothing(python):
    assert python("import sys, lanewise; print([name for name in ('llvmlite', 'gguf') if name in sys.modules])") == "[]"


@pytest.mark.parametrize(
    ("lost", "chosen"),
    [("", "avx512"), ("gfni", "avx512vnni"), ("avx512vnni", "avx512bw"), ("avx512f", "avxvnni"), ("avx", "portable")],
)
def test_the_target_follows_the_usable_features(monkeypatch, lost, chosen):
    monkeypatch.delenv("LANEWISE_TARGET", raising=False)
    monkeypatch.setattr(cpu, "usable_features", lambda: {*TARGETS["avx512"].features, "avxvnni"} - {lost})
    assert choose_target().name == chosen


def test_gather_is_off_unless_asked_for(monkeypatch):
    monkeypatch.setattr(cpu, "usable_features", lambda: set(TARGETS["avx2"].features))
    monkeypatch.setenv("LANEWISE_TARGET", "avx2")
    assert choose_target().name == "avx2"
    monkeypatch.setenv("LANEWISE_GATHER", "1")
    assert choose_target().name == "avx2-gather"


@pytest.mark.parametrize(
    ("name", "cause"), [("avx512", "cannot run the target avx512: it lacks avx,"), ("sse", "'sse'")]
)
def test_a_target_that_cannot_run_is_refused(monkeypatch, name, cause):
    monkeypatch.setattr(cpu, "usable_features", frozenset)
    monkeypatch.setenv("LANEWISE_TARGET", name)
    with pytest.raises(ValueError, match=cause):
        lw.Matrix(np.zeros((1, 144), np.uint8), "Q4_K")


def test_the_cache_serves_only_whole_objects_of_the_same_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("LANEWISE_CACHE", str(tmp_path))
    assert cache.cached("a", lambda: b"first") == cache.cached("a", lambda: b"second") == b"first"
    (path,) = tmp_path.iterdir()
    whole = path.read_bytes()
    assert cache.cached("b", lambda: b"other") == b"other"
    (other,) = set(tmp_path.iterdir()) - {path}
    for damaged in b"", whole[:-1], whole[:-1] + b"?", other.read_bytes():
        path.write_bytes(damaged)
        assert cache.cached("a", lambda: b"rebuilt") == b"rebuilt"


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LANEWISE_CACHE", str(tmp_path / "file" / "cache"))
    assert cache.cached("a", lambda: b"built") == b"built"


def test_a_second_process_compiles_nothing(tmp_path, python):
    work = "import numpy as np, lanewise as lw; print(lw.linear(np.ones(32), lw.Matrix(np.ones((1, 34), 'B'), 'Q8_0')))"
    first = python(work, LANEWISE_CACHE=str(tmp_path))
    crippled = "from lanewise.compiler import llvm; llvm.compile_object = None; "
    assert python(crippled + work, LANEWISE_CACHE=str(tmp_path)) == first


def test_many_processes_fill_one_cache_at_once(tmp_path, python):
    work = "import lanewise as lw, numpy as np; print(lw.linear(np.ones(32), lw.quantize(np.ones((1, 32)), 'Q4_0')))"
    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(lambda _: python(work, LANEWISE_CACHE=str(tmp_path)), range(6))) == {"[32.]"}
    assert {path.suffix for path in tmp_path.iterdir()} == {".kernel"}
    assert python(work, LANEWISE_CACHE=str(tmp_path)) == "[32.]"


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on how Linux places mappings")
def test_a_kernel_loads_where_free_pages_are_gigabytes_apart(python):
    """Its code reaches its constants by 32-bit offsets, and LLVM aborts if they land further off than that."""
    code = """
import mmap
from lanewise.compiler import llvm
from lanewise.compiler.targets import PORTABLE
from lanewise.kernels.epilogue import gated_product
object_file, machine = gated_product.object_file(PORTABLE, "silu"), PORTABLE.machine
plugs = [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(5000)]
walls = [(mmap.mmap(-1, (3 << 30) + mmap.PAGESIZE, mmap.MAP_PRIVATE, 0), mmap.mmap(-1, 2 << 20)) for _ in range(3)]
holes = [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(5000)]
plugs[2000].close(), holes[-9].close()
print(llvm.load_object(object_file, machine) > 0)
"""
    assert python(code) == "True"


# (stack, size, probe): calls the probe on that stack, as a function with a frame of that size would on Windows.
CALL_PROBE = {
    "x86_64": "4889f0 4889e6 4889fc ffd2 4889f4 c3",
    "aarch64": "e9030091 ea031eaa 1f000091 2ffc44d3 40003fd6 3f010091 40015fd6",
}


@pytest.mark.skipif(sys.platform != "linux" or mmap.PAGESIZE != 4096, reason="it asks Linux which pages were touched")
@pytest.mark.parametrize("size", [4096, 4112, 200_000])
def test_windows_stack_probe_touches_every_page_of_the_frame(size):
    machine, pages = TARGETS["portable"].machine, 64

    def load(code):
        ir = f"define void @{ENTRY_POINT}() naked prologue {byte_array(bytes.fromhex(code))} {{ unreachable }}"
        return llvm.load_object(llvm.compile_object(ir, machine), machine)

    call = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(load(CALL_PROBE[machine.architecture]))
    stack, touched = np.frombuffer(mmap.mmap(-1, pages * 4096), np.uint8), np.zeros(pages, np.uint8)
    stack[-1] = 1
    call(address(stack) + stack.size - 64, size, load(windows.STACK_PROBES[machine.architecture][1]))
    ctypes.CDLL(None).mincore(*map(ctypes.c_void_p, (address(stack), stack.size, address(touched))))
    lowest = (stack.size - 64 - size) // 4096
    assert touched[lowest:].all() and not touched[: lowest - 1].any()


@pytest.mark.parametrize(("architecture", "call"), [("x86_64", "call"), ("aarch64", "bl")])
def test_only_a_large_frame_is_probed_on_windows(architecture, call):
    @Kernel
    def framed(target, size, *, x: Pointer):
        x.store(scratch(size))

    for size in 1000, 5000:
        machine = llvm.Machine(f"{architecture}-pc-windows-msvc", ())
        data = llvm.compile_object(framed.trace(TARGETS["portable"], size), machine)
        is_x86, code, undefined = read_object(data)
        mnemonics = [text.split()[0] for text, _ in instructions(code, is_x86)]
        assert (call in mnemonics, undefined) == (size > 4096, [])
        assert b".pdata" in data
