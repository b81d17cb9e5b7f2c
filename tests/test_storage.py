"""How a model's weights are read and held: changed files, layouts, budgets, and letting go."""

import gc
import os
import pickle
import re
import shutil
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import tiny
from safetensors.numpy import save_file
from test_changed_files import CHANGES

import lanewise as lw
from lanewise.engine.loading import budget, filling, storage
from lanewise.files import mapping, safetensors
from lanewise.gates.weights import random_weights
from lanewise.ops import packing

TOKENS = list(range(40))
not_on_windows = pytest.mark.skipif(sys.platform == "win32", reason="it forbids these changes")
only_on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.fixture
def own_file(tiny_file, tmp_path):
    return lambda *arguments: shutil.copy2(tiny_file(*arguments), tmp_path / "own.gguf")


def layouts(model):
    held = model._contents.tensors.items()
    return {name: repr(each[0].layout).split()[1] for name, (_, each) in held if isinstance(each, list)}


def taken(model):
    """With the cache at its limit."""
    return model.nbytes + model._scheduler.network.nbytes + model._scheduler.admission.arena.limit


def least_memory(path, **options):
    with pytest.raises(MemoryError, match=r"memory is 1,024 bytes, and .* needs at least") as refusal:
        lw.load(path, memory="1K", **options)
    return int(str(refusal.value).split()[-1].replace(",", ""))


# Files that change


@not_on_windows
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("options", [{}, {"quantize": "Q8_0"}, {"layout": "mapped"}])
@pytest.mark.parametrize("moment", [0, 0.5, 1])
def test_a_file_that_changes_while_it_loads(own_file, monkeypatch, change, options, moment):
    path, reads, when = own_file("mixtral"), [], None

    def read(*arguments):
        if len(reads) == when:
            CHANGES[change](path)
        reads.append(None)
        return mapping.read(*arguments)

    monkeypatch.setattr(filling, "read", read)
    lw.load(path, **options)
    when = int(moment * (len(reads) - 1))
    reads.clear()
    with pytest.raises(lw.ModelFileError, match=f"has changed: it was {change}"):
        lw.load(path, **options)


@not_on_windows
@pytest.mark.parametrize("change", CHANGES)
def test_a_mapped_model_notices_between_calls(own_file, change):
    model = lw.load(path := own_file("mixtral", "Q8_0"), layout="mapped")
    reply = model.generate("Hello", max_tokens=400, ignore_eos=True)
    next(reply)
    CHANGES[change](path)
    for use in lambda: reply.text, lambda: model.logits(TOKENS), lambda: pickle.dumps(model):
        with pytest.raises(lw.ModelFileError, match=f"has changed: it was {change}"):
            use()


@not_on_windows
@pytest.mark.parametrize("change", CHANGES)
def test_a_mapped_matrix_notices_between_calls(changed, rng, change):
    raw = random_weights("Q4_K", 2 * 256, 256, rng).raw.reshape(2, 256, -1)
    file = lw.open_gguf(path := changed(tensors={"stack": (raw, "Q4_K")}))
    mapped, packed, view = file.matrix("stack", "mapped"), file.matrix("stack"), file.raw("stack")
    x, first = np.ones(256, np.float32), mapped[0]
    uses = [
        lambda: lw.linear(x, first),
        lambda: lw.swiglu(x, packed[0], first),
        lambda: lw.moe(x, packed, packed, mapped, [1], [1.0]),
        mapped.dequantize,
        mapped.to_bytes,
        lambda: lw.Matrix(view, "Q4_K"),
    ]
    for use in uses:
        use()
    CHANGES[change](path)
    for use in *uses, lambda: lw.linear(x, mapped[1], precision="fixed"):
        with pytest.raises(lw.ModelFileError, match=f"has changed: it was {change}"):
            use()
    assert np.array_equal(packed.to_bytes(), raw)


@not_on_windows
@pytest.mark.parametrize("matrices_before", [0, 12])
def test_pytorch_notices_a_file_cut_short_while_it_loads(own_file, monkeypatch, matrices_before):
    from lanewise.integrations.torch import loading

    path, made = own_file("mixtral"), []

    def matrix(*arguments):
        if len(made) == matrices_before:
            os.truncate(path, 0)
        made.append(lw.Matrix(*arguments))
        return made[-1]

    monkeypatch.setattr(loading, "Matrix", matrix)
    with pytest.raises(lw.ModelFileError, match="cut short"):
        loading.from_gguf(path)
    assert len(made) == matrices_before + 1


# Reading


@pytest.mark.parametrize("options", [{}, {"quantize": "Q8_0"}])
@pytest.mark.parametrize("staged", [1, 5000, 30_000])
def test_any_size_of_staging_gives_the_same_model(tiny_file, monkeypatch, options, staged):
    expected = lw.load(path := tiny_file("mixtral"), **options).logits(TOKENS)
    monkeypatch.setattr(filling, "_MOST_STAGED", staged)
    assert np.array_equal(lw.load(path, **options).logits(TOKENS), expected)


def test_tensors_are_read_in_order_and_ahead_and_a_stack_is_one_step(tiny_file, monkeypatch):
    file, events = lw.open_gguf(path := tiny_file("mixtral")), []
    monkeypatch.setattr(filling, "read_ahead", lambda view: events.append(mapping.mapped_file_of(view).span(view)[0]))
    monkeypatch.setattr(filling, "pack_batch", lambda *given: (events.append("step"), packing.pack_batch(*given)))
    lw.load(path)
    offsets = sorted(tensor.offset for tensor in file.tensors.values() if len(tensor.shape) > 1)
    assert events == [*(event for offset in offsets[1:] for event in (offset, "step")), "step"]


# Layouts and budgets


def test_experts_are_mapped_first_and_only_as_many_as_must_be(tiny_file):
    compact = lw.load(path := tiny_file("mixtral"), context=64)
    expected, stack = compact.logits(TOKENS), 4 * 4 * 64 * 96
    seen, least = [], least_memory(path, context=64)
    for memory in range(least, least + compact.nbytes + stack, stack // 2):
        model = lw.load(path, context=64, memory=memory)
        mapped = {name for name, layout in layouts(model).items() if layout == "mapped"}
        experts = {name for name in layouts(model) if "_exps" in name}
        assert mapped <= experts or mapped > experts
        assert taken(model) == memory
        if mapped and mapped <= experts:
            assert model._scheduler.admission.arena.limit < stack + compact._graph.layout.size_for(64, 64)
            assert re.fullmatch(r"[\d.]+% (compact|mapped) \+ [\d.]+% (compact|mapped)", model.layout)
        assert model.layout in repr(model)
        assert np.array_equal(model.logits(TOKENS), expected)
        seen.append((model.layout, len(mapped & experts)))
    assert (seen[0][0], seen[-1][0]) == ("mapped", "compact")
    assert {count for _, count in seen} == set(range(7))


def test_as_many_are_expanded_as_fit_and_the_embeddings_last(changed, rng):
    shapes = {key: values.shape for key, values in tiny.gguf_parts("wide")[2].items() if values.ndim == 2}
    path = changed(tensors={key: tuple(random_weights("IQ2_S", *s, rng)) for key, s in shapes.items()}, name="wide")
    options = {"context": 64, "target": "portable"}
    compact, expanded = (lw.load(path, layout=layout, **options) for layout in ("compact", "expanded"))
    base, growth = least_memory(path, layout="compact", **options), expanded.nbytes - compact.nbytes
    none, half, most, whole = (lw.load(path, memory=base + n, **options) for n in (0, growth // 2, growth - 1, growth))
    assert (none.layout, whole.layout) == ("compact", "expanded")
    assert 0.4 < (half.nbytes - compact.nbytes) / growth <= 0.5
    assert "% compact" in half.layout and "% expanded" in half.layout
    assert [name for name, layout in layouts(most).items() if layout == "compact"] == ["token_embd.weight"]
    assert np.array_equal(half.logits(TOKENS), compact.logits(TOKENS))


@pytest.mark.parametrize("name", ["llama", "mixtral"])
@pytest.mark.parametrize("options", [{}, {"quantize": "Q8_0"}, {"layout": "compact"}])
def test_the_least_memory_is_enough_and_less_is_refused_before_packing(tiny_file, monkeypatch, name, options):
    least = least_memory(path := tiny_file(name), **options)
    model, expected = lw.load(path, memory=least, **options), lw.load(path, **options).logits(TOKENS)
    again = pickle.loads(pickle.dumps(model))
    for each in model, again:
        assert np.array_equal(each.logits(TOKENS), expected) and taken(each) == least
        with pytest.raises(MemoryError, match="do not fit"):
            each.logits(TOKENS * 2)
    assert again.layout == ("compact" if options else "mapped")
    monkeypatch.setattr(storage, "fill", lambda *_: pytest.fail("it was packed"))
    with pytest.raises(MemoryError, match=f"needs at least {least:,}"):
        lw.load(path, memory=least - 1, **options)


def test_the_layout_of_what_cannot_be_mapped_is_told(tiny_file):
    assert lw.load(tiny_file("llama"), layout="mapped", quantize="Q8_0").layout == "compact"
    assert lw.load(tiny_file("mixtral"), layout="mapped").layout == "mapped"
    assert lw.load(tiny_file("llama"), layout="expanded").layout == "expanded"


@pytest.mark.parametrize("memory", [None, "1T"])
def test_a_model_takes_no_more_than_is_free(tiny_file, monkeypatch, memory):
    monkeypatch.setattr(budget, "free_memory", lambda: 8 << 20)
    assert 3 << 20 < taken(lw.load(tiny_file("llama"), memory=memory)) < 7 << 20


@only_on_linux
def test_a_full_cache_fits_under_a_limit_on_address_space(tiny_file, python):
    code = f"""
import resource, psutil, lanewise as lw
path = {str(tiny_file("wide", "Q8_0"))!r}
lw.load(path).generate("Hello", max_tokens=2).text
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (100 << 20),) * 2)
model = lw.load(path)
arena, size = model._scheduler.admission.arena, model._graph.layout.groups[0].page_size
held = [arena.allocate(size) for _ in range(arena.limit // size - 2)]
reply = model.generate("Hello", ignore_eos=True)
try:
    reply.text
except MemoryError as error:
    print(arena.limit > 20 << 20, error)
"""
    assert python(code).startswith("True 129 tokens do not fit")


@only_on_linux
def test_safetensors_take_their_address_space_once(tmp_path, python):
    save_file({"large": np.zeros(16 << 20, np.float32)}, tmp_path / "model.safetensors")
    code = f"""
import pathlib, resource, psutil, safetensors
from lanewise.files.safetensors import read_safetensors
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (96 << 20),) * 2)
print(*read_safetensors(pathlib.Path({str(tmp_path)!r})))
"""
    assert python(code) == "large"


def test_safetensors_that_change_after_their_header_is_read(tmp_path, monkeypatch):
    def read_then_change(path):
        entries = read_header(path)
        save_file({"other": np.zeros(99, np.float32)}, path)
        return entries

    read_header = safetensors._read_header
    monkeypatch.setattr(safetensors, "_read_header", read_then_change)
    with pytest.raises(lw.ModelFileError, match="has changed"):
        lw.load(tiny.save_folder("llama", tmp_path))


# Letting go


@only_on_linux
def test_only_a_model_that_reads_its_file_keeps_it(own_file):
    path = str(own_file("llama"))
    gc.disable()
    try:
        for layout in "compact", "mapped":
            model = lw.load(path, layout=layout)
            assert any(each.path == path for each in psutil.Process().memory_maps()) == (layout == "mapped")
        del model
        assert path not in [each.path for each in psutil.Process().open_files()]
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["gemma3", "mixtral", "qwen35"])
def test_a_model_is_freed_at_once_after_many_threads_have_used_it(tiny_file, name):
    def use(index):
        draft = "lookup" if index % 2 else None
        next(model.generate("Hello " * index + "world", draft=draft, max_tokens=30, ignore_eos=True))
        assert model.generate(TOKENS * 12 + [index] * 30, ignore_eos=True).finish_reason
        model.logits(TOKENS)
        model.generate_many(["Hello", "world"], max_tokens=3)
        return model.chat([{"role": "user", "content": f"Hello {index}"}], max_tokens=8).text

    model = lw.load(tiny_file(name, "Q8_0"))
    gc.disable()
    try:
        with ThreadPoolExecutor(32) as threads:
            assert len([*threads.map(use, range(32))]) == 32
            network, arena = model._scheduler.network, model._scheduler.admission.arena
            weights = model._contents.tensors["token_embd.weight"].content[0]
            pages = [lease.memory for lease in arena._leases]
            parts = model, model.tokenizer, network, network._workspace, weights, arena, *pages
            references = [weakref.ref(part) for part in parts]
            model = network = arena = weights = pages = parts = None
            assert [type(each()).__name__ for each in references if each() is not None] == []
    finally:
        gc.enable()
