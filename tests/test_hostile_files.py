"""Files and templates that are damaged, or made to be costly. benchmarks/fuzz.py looks for more."""

import json
import struct
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest
import safetensors.numpy
import tiny

import lanewise as lw
from lanewise.files import gguf_header
from lanewise.files import json as json_files
from lanewise.text import chat, sandbox, tokenizer_from_gguf
from lanewise.text.from_gguf import MAX_ADDED_TEXT
from lanewise.text.quoting import Quoter

BIG = "{% set b = 'a' * 400000 %}{% set n = namespace(a=[1], b=b) %}"


@pytest.fixture
def folder(tmp_path):
    return tiny.save_folder("llama", tmp_path)


def edit(path, change):
    content = json.loads(path.read_text(encoding="utf-8"))
    change(content)
    path.write_text(json.dumps(content))


@contextmanager
def taking_at_most(size):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()


def doubling(times):
    return {
        "type": "Sequence",
        "normalizers": [{"type": "Replace", "pattern": {"String": "a"}, "content": "aa"}] * times,
    }


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", lambda c: c.update(rope_parameters="yarn"), "wrong type"),
        ("tokenizer_config.json", lambda c: c.update(eos_token="\ud800"), "cannot read the tokenizer"),
        ("tokenizer.json", lambda c: c["model"].update(continuing_subword_prefix="a" * 300), "subword_prefix"),
        ("tokenizer.json", lambda c: c["model"].update(continuing_subword_prefix="a", merges=[["a", "Ġ"]]), "_prefix"),
        ("tokenizer.json", lambda c: c["model"]["merges"].append(["assistant", "assistant"]), "cannot read"),
        ("tokenizer.json", lambda c: c.update(normalizer=doubling(12)), "times as long"),
    ],
)
def test_a_damaged_setting_in_a_folder(folder, file, change, message):
    edit(folder / file, change)
    with pytest.raises(lw.ModelFileError, match=message):
        lw.load(folder)


def test_a_tokenizer_that_fails_only_on_some_text(folder):
    edit(folder / "tokenizer.json", lambda c: (c["model"].update(unk_token="absent"), c["model"]["vocab"].pop("Z")))
    edit(folder / "config.json", lambda c: c.pop("eos_token_id"))
    (folder / "generation_config.json").unlink()
    with pytest.raises(lw.ModelFileError, match="fails on this text"):
        lw.load(folder).tokenize("Z")


@pytest.mark.parametrize("name", ["a" * 300, "\0", "\ud800", ""])
def test_a_shard_with_an_impossible_name(folder, name):
    (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": name}}))
    with pytest.raises(lw.ModelFileError, match="is missing"):
        lw.load(folder)


def test_settings_have_a_limit_and_must_be_files(folder, monkeypatch):
    (folder / "chat_template.jinja").mkdir()
    with pytest.raises(lw.ModelFileError, match=r"chat_template\.jinja is missing"):
        lw.load(folder)
    monkeypatch.setattr(json_files, "MAX_BYTES", 100)
    with pytest.raises(lw.ModelFileError, match="the limit is 100"):
        lw.load(folder)


def test_a_tensor_under_two_names_is_not_guessed_at(folder):
    tensors = safetensors.numpy.load((path := folder / "model.safetensors").read_bytes())
    safetensors.numpy.save_file(tensors | {"norm.weight": -tensors["model.norm.weight"]}, path)
    with pytest.raises(lw.ModelFileError, match="twice"):
        lw.load(folder)
    architecture, metadata, tensors = tiny.gguf_parts("mixtral")
    tensors["blk.0.ffn_gate_up_exps.weight"] = np.zeros((4, 192, 64), np.float32)
    with pytest.raises(lw.ModelFileError, match="twice"):
        lw.load(tiny.write_gguf(folder / "m.gguf", architecture, metadata, tensors))


def test_a_tensor_with_more_axes_than_numpy_has(folder):
    header = json.dumps({"a": {"dtype": "F32", "shape": [1] * 99, "data_offsets": [0, 4]}}).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(4))
    with pytest.raises(lw.ModelFileError, match="99 dimensions"):
        lw.load(folder)


def test_a_stack_of_a_million_bytes_is_not_a_million_arrays(tmp_path):
    architecture, metadata, tensors = tiny.gguf_parts("mixtral")
    tensors["blk.9.ffn_gate_up_exps.weight"] = np.zeros((500_000, 2, 1), np.int8)
    path = tiny.write_gguf(tmp_path / "m.gguf", architecture, metadata, tensors)
    with taking_at_most(10e6), pytest.raises(lw.ModelFileError, match="no use for"):
        lw.load(path, threads=1)


def test_countless_empty_arrays_are_refused_before_they_are_read():
    header = b"GGUF" + struct.pack("<IQQQsIIQ", 3, 0, 1, 1, b"a", 9, 9, gguf_header.MAX_ARRAYS)
    with pytest.raises(lw.ModelFileError, match="arrays in its metadata"):
        gguf_header.parse_header(header)


def test_a_long_control_token_takes_memory_in_proportion():
    with taking_at_most(1e6):
        Quoter(["<" * 10_000])


def with_control(spelling):
    fields = {"model": "llama", "tokens": [spelling, "<s>", "</s>", "▁", "a"], "token_type": [3, 3, 3, 1, 1]}
    metadata = {f"tokenizer.ggml.{key}": each for key, each in fields.items()}
    return tokenizer_from_gguf(metadata | {"tokenizer.chat_template": "{{ unk_token }}"})


def test_a_control_token_that_is_not_utf8():
    tokenizer = with_control("\udcff")
    assert tokenizer.encode("a") == [1, 3, 4]
    with pytest.raises(lw.ModelFileError, match="surrogates"):
        tokenizer.encode_chat([{"role": "user", "content": "a"}])


def test_control_tokens_have_a_limit():
    with pytest.raises(lw.ModelFileError, match="longer together than the limit"):
        with_control("<" * MAX_ADDED_TEXT)


@pytest.mark.parametrize("value", [np.inf, np.nan, 3e38])
def test_weights_past_float32_give_no_warnings_and_no_plausible_text(tmp_path, value):
    architecture, metadata, tensors = tiny.gguf_parts("granite")
    metadata["granite.embedding_scale"], tensors["token_embd.scale"] = 1e29, np.float32([value])
    model = lw.load(tiny.write_gguf(tmp_path / "a.gguf", architecture, metadata, tensors))
    assert not np.isfinite(model.log_probabilities([1, 2, 3])).any()

    architecture, metadata, tensors = tiny.gguf_parts("llama")
    tensors["output.weight"][:] = value
    model = lw.load(path := tiny.write_gguf(tmp_path / "b.gguf", architecture, metadata, tensors))
    assert not np.isfinite(model.log_probabilities([1, 2, 3])).any()
    with pytest.raises(ValueError, match="not finite"):
        next(model.generate("Hello", repetition_penalty=1000))
    with pytest.raises(lw.ModelFileError, match="cannot reach"):
        lw.load(path, quantize="Q8_0")


@pytest.mark.parametrize(
    "template",
    [
        pytest.param("{{ " + "~".join("b" * 400) + " }}", id="concatenation"),
        pytest.param("".join(f"{{% set v{i} = b[1:] %}}" for i in range(400)), id="copies"),
        pytest.param("{% macro f() %}{{ varargs }}{% endmacro %}{{ f(" + "b," * 400 + ") }}", id="arguments"),
        "{{ [{1: b}.values()] * 400 }}",
        "{{ [(b | safe).upper] * 400 }}",
        "{{ b[:400] | replace(new=b, old='a') }}",
        "{{ ('\\r' * 400) | indent(b, blank=true) }}",
        "{{ ([n] * 400) | join(attribute='b') }}",
        "{{ ([n] * 400) | map(attribute='b') | join }}",
        "{% for _ in range(20) %}{% set n.a = [n.a] %}{% endfor %}{{ n.a | tojson(indent=400000) }}",
        "{{ '%(%)200000000s' % {'%': 1} }}",
        "{{ '{0[}]:200000000}'.format({'}': 1}) }}",
        "{{ 5 | round(method='ceil', precision=99999) }}",
        "{{ [[1]] | sum(start=[]) }}",
        "{{ {}.fromkeys(range(0, 9999 * (2**61 - 1), 2**61 - 1)) }}",
        "{{ range(23058430092136939510000, 0, -2305843009213693951) | unique | list }}",
        "{{ b.strip(b) }}",
        "{{ b.rfind(b[:9999]) }}",
    ],
)
def test_a_template_is_stopped_before_the_memory_is_taken(template):
    with taking_at_most(100e6), pytest.raises(lw.ModelFileError, match="limit"):
        chat.ChatTemplate(BIG + template).render({})


@pytest.mark.parametrize(
    "template",
    [
        "{{ items | select('in', others) | first }}",
        "{{ items | map(attribute='real.' * 9999 ~ 'real') | first }}",
        "{% if 1 in others %}{% endif %}",
    ],
)
def test_the_clock_is_read_inside_filters_and_after_comparisons(template, monkeypatch):
    """Here each reading takes a second, so the result does not depend on the machine."""
    monkeypatch.setattr(sandbox.time, "thread_time", iter(range(10**6)).__next__)
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 50)
    with pytest.raises(lw.ModelFileError, match="seconds"):
        chat.ChatTemplate(template * (60 if "if" in template else 1)).render({"items": [1] * 99, "others": [0]})


def test_a_template_that_would_take_long_to_compile_is_refused():
    with pytest.raises(lw.ModelFileError, match="variables are past the limit"):
        chat.ChatTemplate("".join(f"{{% if v{i} %}}{{% endif %}}" for i in range(1500)))
