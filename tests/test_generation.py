import numpy as np
import pytest
import tiny

import lanewise as lw
from lanewise.compiler.targets import choose_target
from lanewise.engine.generation.options import Options
from lanewise.engine.generation.sampling import Sampler
from lanewise.engine.network import Network
from lanewise.runtime import Plan, plan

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


@pytest.fixture
def passes(monkeypatch):
    """For each forward pass, the count of tokens that each sequence fed."""
    seen, forward = [], Network.forward

    def watched(self, feeds, *rest):
        seen.append([len(feed.tokens) for feed in feeds])
        return forward(self, feeds, *rest)

    monkeypatch.setattr(Network, "forward", watched)
    return seen


def test_greedy_text_follows_the_logits(endless):
    expected = endless.detokenize(greedy(endless, endless.tokenize("Hello"), 80))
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
    assert text(model, "Hello") == model.detokenize(following[: following.index(following[5])])


def test_a_conversation_feeds_only_what_is_new(model, passes):
    answer = "".join(model.chat(HELLO, max_tokens=5))
    later = [*HELLO, {"role": "assistant", "content": answer}, {"role": "user", "content": "and the"}]
    passes.clear()
    second = "".join(model.chat(later, max_tokens=5))
    assert passes[0][0] <= len(model.tokenize_chat(later)) - len(model.tokenize_chat(HELLO))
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
    assert model.generate_many(prompts, batch=3, max_tokens=25, **options) == expected
    assert max(map(len, passes)) == 3
    assert any(min(counts) == 1 < max(counts) for counts in passes), "a prompt joins while others generate"
    assert model.generate_many([]) == []


@pytest.mark.parametrize("options", [{}, {"temperature": 0.3, "seed": 1, "repetition_penalty": 1.05}])
def test_speculation_changes_only_the_number_of_passes(endless, options, tiny_file, monkeypatch):
    prompt, counts, forward = [5, 6, 7, 8] * 3, [], endless._network.forward
    monkeypatch.setattr(endless._network, "forward", lambda feeds: counts.append(feeds) or forward(feeds))
    expected, used = text(endless, prompt, max_tokens=300, **options), {}
    drafts = {"lookup": "lookup", "good": lw.load(tiny_file("llama")), "bad": lw.load(tiny_file("qwen3"), context=40)}
    for name, draft in drafts.items():
        counts.clear()
        assert text(endless, prompt, max_tokens=300, draft=draft, **options) == expected
        used[name] = len(counts)
        assert any(feeds[0].outputs > 1 for feeds in counts), "it guessed"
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


def test_the_model_works_after_an_interrupt_inside_a_pass(endless, monkeypatch):
    monkeypatch.setattr(plan, "_WORK_BETWEEN_RETURNS", 100_000)
    prompt, run, calls = list(range(200)), Plan.run, []
    expected = text(lw.load(endless.source), prompt, max_tokens=3)

    def interrupted(self, *arguments):
        calls.append(self._parts)
        if len(calls) < 2:
            return run(self, *arguments)
        self._parts = self._parts[: len(self._parts) // 2]
        run(self, *arguments)
        self._parts = calls[-1]
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Plan, "run", interrupted)
        with pytest.raises(KeyboardInterrupt):
            text(endless, prompt)
    assert len(calls[-1]) > 4, "a pass comes back to Python as it goes"
    assert text(endless, prompt, max_tokens=3) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.4, 0.05, 0.25, 0.2]),
        ({"temperature": 0.5}, np.square([0.1, 0.4, 0.05, 0.25, 0.2])),
        ({"top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
        ({"top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"min_p": 0.2}, [0.1, 0.4, 0, 0.25, 0.2]),
        ({"min_p": 0.55, "top_p": 0.99}, [0, 0.4, 0, 0.25, 0]),
        ({"repetition_penalty": 2}, [0.1, 0.16, 0.05, 0.25, 0.2]),
        ({"temperature": 1e-300}, [0, 1, 0, 0, 0]),
    ],
)
def test_draws_have_the_right_distribution(options, expected):
    logits, checked = np.log(np.float32([0.1, 0.4, 0.05, 0.25, 0.2])), {"temperature": 1} | options
    draws = [
        Sampler(Options(**checked, seed=seed), choose_target()).draw(logits.copy(), [1, 1]) for seed in range(4000)
    ]
    shares = np.bincount(draws, minlength=5) / len(draws)
    np.testing.assert_allclose(shares, np.divide(expected, sum(expected)), atol=0.025)
    assert np.array_equal(shares > 0, np.greater(expected, 0))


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
        ("a", {"stop": [""]}, ValueError, "cannot be empty"),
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


@pytest.mark.parametrize(
    ("options", "expected"), [({}, {5, 1023, 1024, 4999}), ({"top_k": 3}, {5, 1023, 1024}), ({"top_p": 0.4}, {5, 1023})]
)
def test_ties_in_a_large_vocabulary_go_to_the_lower_ids(options, expected):
    logits = np.full(5000, -100, np.float32)
    logits[[5, 1023, 1024, 4999]] = 0
    sampler = Sampler(Options(temperature=1, seed=0, **options), choose_target())
    draws = [sampler.draw(logits.copy(), [0] * position) for position in range(600)]
    assert set(draws) == expected
    assert min(map(draws.count, expected)) > 0.75 * 600 / len(expected)


def test_a_vast_prompt_is_refused_from_its_start(model, monkeypatch):
    lengths, encode = [], model.tokenizer.encode
    monkeypatch.setattr(
        model.tokenizer, "encode", lambda text, **rest: lengths.append(len(text)) or encode(text, **rest)
    )
    for prompt in "a b " * 10**6, [{"role": "user", "content": "a b " * 10**6}]:
        with pytest.raises(lw.ContextError, match="4,000,000 characters"):
            model.generate(prompt)
    assert max(lengths) < 10_000


def test_a_broken_draft_changes_nothing(endless, tmp_path):
    architecture, metadata, tensors = tiny.gguf_parts("llama")
    tensors["output_norm.weight"][0] = np.nan
    draft = lw.load(tiny.write_gguf(tmp_path / "broken.gguf", architecture, metadata, tensors))
    assert text(endless, "Hello", max_tokens=9, draft=draft) == text(endless, "Hello", max_tokens=9)


def test_an_unknown_option_is_named(model):
    with pytest.raises(TypeError, match=r"unknown option 'tools': the options are max_tokens, .*tokenize_chat"):
        model.chat([{"role": "user", "content": "Hello"}], tools=[])
