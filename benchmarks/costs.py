"""Times what surrounds a product: calls, threads, experts, compiling, files, sampling and the exported objects.

python benchmarks/costs.py
"""

import ctypes
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from common import once, raw_weights, rng, seconds

import lanewise as lw
from lanewise.compiler import llvm
from lanewise.compiler.targets import choose_target, usable_targets
from lanewise.engine.sampling import Sampler
from lanewise.engine.sampling.options import GREEDY, Options
from lanewise.formats import FORMATS
from lanewise.integrations.export import export
from lanewise.kernels.multiply import multiply
from lanewise.kernels.panels.layout import find_layout
from lanewise.kernels.sampling import Draw, Drawn
from lanewise.ops.sampling import record_sampling
from lanewise.runtime import Input, Recording, address, aligned_bytes, as_words

FOUR = "IQ3_S", "IQ3_XXS", "IQ2_S", "Q4_K"


def product(format, rows, cols, tokens, threads=1, **options):
    w = lw.Matrix(raw_weights(format, rows, cols), format, **options)
    return partial(lw.linear, rng.standard_normal((tokens, cols), np.float32), w, threads=threads)


def calls():
    print(f"linear on 8 x 256: {seconds(product('Q4_K', 8, 256, 1))[0] * 1e6:.1f} us")
    shapes = [(format, 4096, 512) for format in ("Q4_K", "IQ3_S", "Q8_0", "BF16")]
    for format, rows, tokens in [*shapes, *(("Q4_K", rows, 1) for rows in (64, 256, 4096))]:
        one, two = seconds(*(product(format, rows, 4096, tokens, threads) for threads in (1, 2)))
        print(f"two threads over one, {format} {rows} x 4096 at {tokens} tokens: {one / two:.2f}x")
    for target in usable_targets()[1:]:
        format = "IQ3_S" if target.gathers else "Q4_K"
        best, other = seconds(product(format, 1024, 4096, 1), product(format, 1024, 4096, 1, target=target.name))
        print(f"{target.name} on {format} at 1 token: {other / best:.2f}x the time")


def experts():
    shapes = (768, 2560), (768, 2560), (2560, 768)
    stacks = [lw.Matrix(raw_weights("Q4_K", 128 * rows, cols).reshape(128, rows, -1), "Q4_K") for rows, cols in shapes]
    for tokens, rounds in (1, 200), (512, 5):
        x, weights = rng.standard_normal((tokens, 2560), np.float32), rng.random((tokens, 8), np.float32)
        choices = (rng.random((tokens, 128)).argsort()[:, :8] for _ in range(rounds))  # new ones, so not in cache
        time = statistics.median(once(partial(lw.moe, x, *stacks, ids, weights)) for ids in choices)
        print(f"moe, 8 of 128 Q4_K experts of 768 x 2560, at {tokens} tokens: {time * 1e3:.2f} ms")


def kernels():
    target = choose_target()
    for layout in "compact", "expanded":
        raws = {format: raw_weights(format, 4096, 4096) for format in FOUR}
        rates = [raw.nbytes / seconds(partial(lw.Matrix, raw, f, layout, threads=1))[0] for f, raw in raws.items()]
        print(f"packing, {layout}:", *(f"{rate / 1e9:.1f}" for rate in rates), "GB/s")
    for layout, counts in ("compact", (1, 2, 4, 8, None)), ("mapped", (1, None)):
        options = [(find_layout(FORMATS[format], layout), "int8", count) for format in FOUR for count in counts]
        times = [once(lambda: llvm.compile_object(multiply.trace(target, *each), target.machine)) for each in options]
        print(f"compiling, {layout}: median {statistics.median(times) * 1e3:.0f} ms, slowest {max(times) * 1e3:.0f}")
    (time,) = seconds(lambda: llvm.load_object(multiply.object_file(target, *options[0]), target.machine))
    print(f"loading a kernel from the cache: {time * 1e3:.1f} ms")


def starting(folder):
    writer, tokens = gguf.GGUFWriter(folder / "vocabulary.gguf", "llama"), [f"token{i}" for i in range(152_000)]
    writer.add_token_list(tokens)
    writer.add_token_merges(tokens)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    print(f"open_gguf, 152,000 tokens: {seconds(partial(lw.open_gguf, folder / 'vocabulary.gguf'))[0]:.2f} s")
    statement = "from lanewise import linear"
    bare, whole = seconds(*(partial(subprocess.run, [sys.executable, "-c", code]) for code in ("", statement)))
    print(f"{statement}: {whole - bare:.2f} s")


def sampling():
    logits = rng.standard_normal(1 << 18, np.float32)
    drawn = aligned_bytes(Drawn.size)
    for options in {}, {"top_k": 40}, {"min_p": 0.05}, {"top_p": 0.95}:
        sampler = Sampler(Options(temperature=1, seed=0, **options).with_defaults(GREEDY), len(logits), 0)
        draw = as_words(Draw.words(settings=sampler.settings, history=0, length=0, token=1 << 52, mask=0))
        record_sampling(recording := Recording(), choose_target(), len(logits), 1, *map(Input, range(3)))
        run = partial(recording.plan(3).run, 1, address(logits), address(draw), address(drawn))
        print(f"a draw from 262,144 logits, {options}: {seconds(run)[0] * 1e3:.1f} ms")


def exported(folder, format, rows=1024, cols=4096):
    """Linked by the system's C compiler."""
    header, code = export(find_layout(FORMATS[format], "compact"), choose_target(), folder)
    subprocess.run(["cc", "-shared", code, "-o", code.with_suffix(".so")], check=True)
    library, raw = ctypes.CDLL(code.with_suffix(".so")), raw_weights(format, rows, cols)

    def bound(name, *arguments):
        words = (ctypes.c_int64(each if isinstance(each, int) else each.ctypes.data) for each in arguments)
        return partial(library[f"{header.stem}_{name}"], *words)

    bound("pack", packed := aligned_bytes(bound("packed_size", rows, cols)()), raw, rows, cols, 0, rows)()
    for tokens in 1, 8, 512:
        x, out = rng.standard_normal((tokens, cols), np.float32), np.empty((tokens, rows), np.float32)
        records = aligned_bytes(bound("activations_size", cols, tokens)())
        quantize = bound("quantize", records, x, cols, tokens, 0, tokens)
        product = bound("rows", out, packed, records, rows, cols, tokens, 0, rows)
        in_python = partial(lw.linear, x, lw.Matrix(raw, format), threads=1)
        native, python = seconds(lambda: (quantize(), product()), in_python)
        assert np.array_equal(out, in_python())
        print(f"exported {format} at {tokens} tokens: {native / python:.2f}x the time of linear")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        calls()
        experts()
        kernels()
        starting(Path(name))
        sampling()
        for format in "Q4_K", "IQ3_S":
            exported(Path(name), format)
