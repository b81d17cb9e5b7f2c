import ctypes
import json
import pickle
import platform

import numpy as np
import pytest
import tiny

import lanewise as lw
from lanewise.text import tokenizer

HELLO = [{"role": "user", "content": "Hello world"}]


def text(model, prompt, **options):
    return "".join(model.generate(prompt, **options))


def greedy(model, tokens, count):
    """From `logits` alone."""
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(int(model.logits(tokens)[-1].argmax()))
    return tokens[-count:]


@pytest.fixture
def endless(model):
    model.tokenizer.stops = frozenset()
    return model


def test_greedy_text_follows_the_logits(endless):
    expected = endless.detokenize(greedy(endless, endless.tokenize("Hello"), 80), special=True)
    assert text(endless, "Hello", max_tokens=80) == expected
    assert text(endless, "Hello", max_tokens=0) == ""
    stop = expected[30:33]
    assert text(endless, "Hello", max_tokens=80, stop=["no such text", stop]) == expected[: expected.index(stop)]


@pytest.mark.parametrize("end", [tiny.BOS, tiny.EOS], ids=["end of text", "end of turn"])
def test_either_end_stops_and_is_not_shown(end, tiny_file, tmp_path):
    plain = lw.load(tiny_file("llama"))
    following = greedy(plain, plain.tokenize("Hello"), 6)
    architecture, metadata, tensors = tiny.gguf_parts("llama")
    tensors["output.weight"][[end, following[5]]] = tensors["output.weight"][[following[5], end]]
    model = lw.load(tiny.write_gguf(tmp_path / "ends.gguf", architecture, metadata, tensors))
    assert text(model, "Hello") == model.detokenize(following[: following.index(following[5])], special=True)


def test_a_conversation_feeds_only_what_is_new(model, passes):
    answer = "".join(model.chat(HELLO, max_tokens=5))
    later = [*HELLO, {"role": "assistant", "content": answer}, {"role": "user", "content": "and the"}]
    passes.clear()
    second = "".join(model.chat(later, max_tokens=5))
    assert passes[0][0].fed <= len(model.tokenize_chat(later)) - len(model.tokenize_chat(HELLO))
    assert second == "".join(lw.load(model.source).chat(later, max_tokens=5))


def test_generators_can_be_interleaved_and_abandoned(endless):
    expected = [[*endless.generate(prompt, max_tokens=30)] for prompt in ("Hello", "Hello world")]
    next(endless.generate("Hello the"))
    both = [*zip(*(endless.generate(prompt, max_tokens=30) for prompt in ("Hello", "Hello world")), strict=False)]
    assert both == [*zip(*expected, strict=False)]


@pytest.mark.parametrize("options", [{}, {"temperature": 0.9, "top_p": 0.9, "repetition_penalty": 1.3, "seed": 5}])
def test_many_prompts_give_what_each_gives_alone(model, options, passes, rng):
    prompts = ["Hello", HELLO, *(rng.integers(0, 298, length) for length in (1, 200, 70, 3, 64, 9))]
    expected = [text(model, prompt, max_tokens=25, **options) for prompt in prompts]
    passes.clear()
    assert lw.load(model.source).generate_many(prompts, batch=3, max_tokens=25, **options) == expected
    assert max(map(len, passes)) == 3
    assert any(min(chunks).fed == 1 < max(chunks).fed for chunks in passes), "a prompt joins while others generate"
    assert model.generate_many([]) == []


@pytest.mark.parametrize("options", [{}, {"temperature": 0.3, "seed": 1, "repetition_penalty": 1.05}])
def test_speculation_changes_only_the_number_of_passes(endless, options, tiny_file, passes):
    prompt = [5, 6, 7, 8] * 3
    expected, used = text(endless, prompt, max_tokens=300, **options), {}
    drafts = {"lookup": "lookup", "good": lw.load(tiny_file("llama")), "bad": lw.load(tiny_file("qwen3"), context=40)}
    for name, draft in drafts.items():
        before = endless._scheduler.passes
        passes.clear()
        assert text(endless, prompt, max_tokens=300, draft=draft, **options) == expected
        used[name] = endless._scheduler.passes - before
        assert any(chunks[0].guessed for chunks in passes), "it guessed"
        assert endless.generate_many([prompt] * 3, max_tokens=300, draft=draft, **options) == [expected] * 3
    assert used["good"] < 150 < used["bad"]


def test_passing_the_context_is_an_error_after_the_text(tiny_file):
    model = lw.load(tiny_file("llama"), context=20)
    model.tokenizer.stops, pieces = frozenset(), []
    for call in model.logits, model.generate, model.log_probabilities:
        with pytest.raises(lw.ContextError, match="21 tokens do not fit in the context of 20"):
            call([1] * 21)
    whole = text(model, [1] * 15, max_tokens=6)
    for draft in None, "lookup":
        with pytest.raises(lw.ContextError, match="filled the context of 20"):
            pieces.extend(model.generate([1] * 15, draft=draft))
    assert "".join(pieces) == whole * 2
    with pytest.raises(lw.ContextError, match="prompt 1") as caught:
        model.generate_many([[2], [1] * 15], max_tokens=10)
    assert caught.value.texts == [text(model, [2], max_tokens=10), whole]


def test_a_seed_repeats_and_no_seed_does_not(endless):
    texts = [text(endless, "Hello", max_tokens=40, temperature=2, seed=seed) for seed in (1, 1, 2, None, None)]
    assert texts[0] == texts[1] and len(set(texts)) == 4


@pytest.mark.parametrize(
    ("prompt", "options", "error", "message"),
    [
        ("", {}, ValueError, "prompt is empty"),
        ([301], {}, ValueError, "token 301 is outside the vocabulary"),
        ([-1], {}, ValueError, "token -1 is outside"),
        ([1.5], {}, TypeError, "must be integers"),
        (b"Hello", {}, TypeError, "not bytes"),
        ([[1, 2]], {}, ValueError, "one list"),
        ("a", {"temperature": -1}, ValueError, "temperature must be at least 0"),
        ("a", {"temperature": float("nan")}, ValueError, "temperature"),
        ("a", {"top_p": 1.5}, ValueError, "top_p must be from 0 to 1"),
        ("a", {"max_tokens": 2.5}, TypeError, "max_tokens must be an integer"),
        ("a", {"logit_bias": {301: 1}}, ValueError, "token 301 is outside"),
        ("a", {"logit_bias": {"one": 1}}, TypeError, "token id in logit_bias"),
        ("a", {"logit_bias": {1: float("nan")}}, ValueError, "value in logit_bias"),
        ("a", {"logit_bias": [1]}, TypeError, "logit_bias must be a dict"),
        ("a", {"presence_penalty": "1"}, TypeError, "presence_penalty must be a number"),
        ("a", {"ignore_eos": "no"}, TypeError, "ignore_eos must be"),
        ("a", {"ignore_eos": True, "schema": {}}, ValueError, "cannot go with a schema"),
        ("a", {"stop": [""]}, ValueError, "cannot be empty"),
        ("a", {"stop": [301]}, ValueError, "token 301 is outside"),
        ("a", {"stop": [1.5]}, TypeError, "a str or a token id"),
        ("a", {"schema": "{}"}, TypeError, "schema must be"),
        ("a", {"schema": {"type": "fruit"}}, ValueError, "schema .*fruit"),
        ("a", {"schema": {"type": "array", "uniqueItems": True}}, ValueError, "schema .*uniqueItems"),
        ("a", {"schema": {"const": {1}}}, ValueError, "schema is not JSON"),
        ("a", {"tools": []}, TypeError, "unknown option 'tools'.*go with messages"),
        (HELLO, {"special": True}, ValueError, "special is for a text"),
        ("a", {"temprature": 1}, TypeError, "temprature"),
        ("a", {"draft": "guess"}, ValueError, "draft must be"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(model, prompt, options, error, message):
    with pytest.raises(error, match=message):
        model.generate(prompt, **options)


def test_each_request_has_its_own_options_and_fails_alone(model):
    requests = [("", {}), ("Hello", {"max_tokens": 30}), ("a", {"top_p": 2}), (HELLO, {"max_tokens": 2}), ([999], {})]
    outcomes = list(model.generate_each(iter(requests), batch=2))
    assert [type(outcome.error) for outcome in outcomes] == [ValueError, type(None)] * 2 + [ValueError]
    assert [outcomes[i].text for i in (1, 3)] == [text(model, requests[i][0], **requests[i][1]) for i in (1, 3)]


VAST = "a b " * 10**6


@pytest.mark.parametrize("role", [None, "system", "user", "assistant"])
def test_a_vast_prompt_is_refused_from_its_start(model, role, monkeypatch):
    lengths, split = [], tokenizer._split
    monkeypatch.setattr(tokenizer, "_split", lambda backend, text: lengths.append(len(text)) or split(backend, text))
    with pytest.raises(lw.ContextError, match="or more tokens do not fit in the context of 512"):
        model.generate([{"role": role, "content": VAST}, *HELLO] if role else VAST)
    assert max(lengths) < 50_000


def test_a_broken_draft_changes_nothing(endless, tmp_path):
    architecture, metadata, tensors = tiny.gguf_parts("llama")
    tensors["output_norm.weight"][0] = np.nan
    draft = lw.load(tiny.write_gguf(tmp_path / "broken.gguf", architecture, metadata, tensors))
    assert text(endless, "Hello", max_tokens=9, draft=draft) == text(endless, "Hello", max_tokens=9)


def with_metadata(folder, metadata, **arguments):
    architecture, usual, tensors = tiny.gguf_parts("llama")
    path = tiny.write_gguf(folder / "changed.gguf", architecture, usual | metadata, tensors, lambda _: "Q8_0")
    return lw.load(path, **arguments)


@pytest.mark.parametrize("stop", ["<|im_start|>", tiny.TOKENS.index("<|im_start|>"), np.int32([7, 299])])
def test_a_control_token_is_shown_and_can_be_a_stop(model, stop):
    before, marker, _ = text(model, "Hello", max_tokens=80).partition("<|im_start|>")
    assert marker and text(model, "Hello", max_tokens=80, stop=stop) == before


def test_a_text_that_has_been_through_the_template(model):
    framed, expected = model.detokenize(model.tokenize_chat(HELLO), special=True), text(model, HELLO, max_tokens=9)
    assert text(model, framed, special=True, max_tokens=9) == expected != text(model, framed, max_tokens=9)
    assert model.generate_many([framed], special=True, max_tokens=9) == [expected]
    assert [*model.generate_each([(framed, {"special": True, "max_tokens": 9})])] == [(expected, None)]


def test_scoring_a_conversation_opens_no_reply(model):
    both = [*HELLO, {"role": "assistant", "content": "Hello"}]
    tokens = model.tokenize_chat(both, add_generation_prompt=False)
    assert model.log_probabilities(both).tolist() == model.log_probabilities(tokens).tolist()
    assert len(model.logits(both)) == len(model.hidden_states(both)) == len(tokens)
    assert len(model.logits(HELLO)) == len(model.tokenize_chat(HELLO)), "the last row is for the reply"


def test_an_eos_that_the_file_asks_for_ends_a_text_but_not_a_prompt(model, tmp_path):
    ending = with_metadata(tmp_path, {"tokenizer.ggml.add_eos_token": True})
    assert ending.tokenize("Hello") == [*model.tokenize("Hello"), tiny.EOS]
    assert len(ending.log_probabilities("Hello")) == 1
    assert ending.tokenize_chat(HELLO) == model.tokenize_chat(HELLO)
    assert text(ending, "Hello", max_tokens=9) == text(model, "Hello", max_tokens=9)


def test_a_model_samples_as_its_file_says(model, tmp_path):
    stored = {"temp": 0.6, "top_k": 20, "penalty_repeat": 1.5}
    own = with_metadata(tmp_path, {f"general.sampling.{key}": value for key, value in stored.items()})
    defaults, short = (
        {"temperature": 0.6, "top_k": 20, "top_p": 1, "min_p": 0, "repetition_penalty": 1.5},
        {"max_tokens": 30, "seed": 1},
    )
    assert own.defaults == pickle.loads(pickle.dumps(own)).defaults == defaults
    assert text(own, "Hello", **short) == text(model, "Hello", **short, **defaults) != text(model, "Hello", **short)
    assert text(own, "Hello", top_k=3, **short) == text(model, "Hello", **short, **defaults | {"top_k": 3})
    assert text(own, "Hello", temperature=0, **short) == text(model, "Hello", **short)


def test_an_unusable_default_can_be_overridden(tmp_path):
    model = with_metadata(tmp_path, {"general.sampling.top_p": 95.0})
    with pytest.raises(lw.ModelFileError, match=r"own default is unusable.*top_p"):
        model.generate("Hello")
    assert text(model, "Hello", top_p=0.95, max_tokens=3, seed=0)


SCHEMA = {
    "type": "object",
    "properties": {"town": {"enum": ["Oslo", "Tromsø"]}, "note": {"type": "string", "maxLength": 20}},
    "required": ["town", "note"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("options", [{}, {"temperature": 3, "seed": 1}, {"temperature": 1, "top_k": 50, "seed": 2}])
def test_a_reply_follows_its_schema_whatever_is_guessed(model, options, tiny_file):
    reply = text(model, HELLO, schema=SCHEMA, **options)
    found = json.loads(reply)
    assert [*found] == ["town", "note"] and found["town"] in ("Oslo", "Tromsø") and len(found["note"]) <= 20
    for draft in "lookup", lw.load(tiny_file("llama")):
        assert model.generate_many([HELLO] * 2, schema=SCHEMA, draft=draft, **options) == [reply] * 2


def test_a_reply_may_end_wherever_its_schema_could(model):
    schema = {"type": "integer", "minimum": 10, "maximum": 99999}
    numbers = [int(text(model, "Hello", schema=schema, temperature=9, seed=seed)) for seed in range(20)]
    assert 10 <= min(numbers) < 10000 <= max(numbers) <= 99999


def test_a_repr_has_the_formats_that_the_matrices_really_have(tiny_file, tmp_path):
    assert "llama, F32, " in repr(lw.load(tiny_file("llama")))
    assert "llama, Q8_0, " in repr(lw.load(tiny_file("llama"), quantize="Q4_K")), "its rows are too short"
    assert "88.4% Q4_K + 11.6% Q8_0" in repr(lw.load(tiny_file("wide"), quantize="Q4_K"))


@pytest.mark.skipif(platform.system() != "Linux", reason="the constants are glibc's")
@pytest.mark.parametrize("mode", [1, 2, 3])
def test_the_callers_rounding_mode_changes_nothing_and_is_kept(tiny_file, mode):
    def results():
        model = lw.load(tiny_file("qwen2"))
        drawn = text(model, "Hello", max_tokens=20, temperature=0.7, repetition_penalty=1.1, seed=1)
        return model.log_probabilities(range(99)).tobytes(), model.logits(range(9)).tobytes(), drawn

    expected, libc, mode = results(), ctypes.CDLL(None), mode << (10 if platform.machine() == "x86_64" else 22)
    assert libc.fesetround(mode) == 0
    try:
        found, after = results(), libc.fegetround()
    finally:
        libc.fesetround(0)
    assert (found, after) == (expected, mode)


def test_nothing_is_imported_after_loading(python, tiny_file):
    """A child that is forked while another thread imports a module hangs when it wants that module."""
    code = f"""
import contextlib, pickle, sys, lanewise as lw
model = lw.load({str(tiny_file("llama"))!r})
before, messages = set(sys.modules), {HELLO}
"".join(model.chat(messages, max_tokens=9, temperature=1, top_p=0.9, top_k=9, repetition_penalty=2, draft="lookup"))
model.generate_many([messages, "a"], max_tokens=9, schema={SCHEMA}, stop=[1, "a"], draft=model)
model.log_probabilities(messages), model.hidden_states("a"), model.detokenize([1]), repr(model), pickle.dumps(model)
for template in "{{{{ strftime_now('%b') | title | indent | tojson }}}}", "{{{{ 1 / 0 }}}}", "{{% if %}}":
    with contextlib.suppress(ValueError):
        model.tokenize_chat(messages, chat_template=template)
print(set(sys.modules) - before)
"""
    assert python(code) == "set()"


def test_a_template_and_a_pretokenizer_that_are_given_survive_a_pickle(tmp_path):
    choices = {"chat_template": "{{ messages[0].content }}12", "pretokenizer": "qwen2"}
    model = pickle.loads(pickle.dumps(with_metadata(tmp_path, {}, **choices)))
    assert model.tokenize_chat(HELLO) == [*map(tiny.TOKENS.index, ["Hello", "Ġworld", "1", "2"])]


def test_chat_gives_the_template_its_variables_and_names_an_unknown_one(model):
    moody = {"chat_template": "{{ mood }}{{ messages[0].content }}", "mood": "the "}
    assert "".join(model.chat(HELLO, max_tokens=9, **moody)) == text(model, "the Hello world", max_tokens=9)
    with pytest.raises(TypeError, match="unknown option 'temprature'"):
        model.chat(HELLO, temprature=1)


def test_a_vast_text_that_the_template_leaves_out_is_fine(model):
    forgetful = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}"
    messages = [*HELLO, {"role": "assistant", "content": f"{VAST}</think>a"}]
    assert model.prompt_tokens(messages, chat_template=forgetful) == model.tokenize("Hello worlda")
