"""Sharing passes, prefixes and memory changes how much is fed, and never a reply."""

import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import tiny
from test_settings import folder_with
from tiny_prediction import add_block

import lanewise as lw
from lanewise.engine.state import sequence
from lanewise.engine.state.prefixes import common_length

KINDS = {"attention": "llama", "windowed": "gemma3", "recurrent": "qwen35"}
every_kind = pytest.mark.parametrize("name", KINDS.values(), ids=KINDS)
ENDLESS = {"ignore_eos": True}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """With a context of 2,048; and if `room` is given, just enough memory for one sequence of that length."""

    @cache
    def path(name):
        if name == "predicting":
            return add_block(
                folder_with({"max_position_embeddings": 2048}, "qwen35", tmp_path_factory.mktemp("long")), "qwen35"
            )
        if name not in tiny.IN_GGUF:
            return folder_with({"max_position_embeddings": 2048}, name, tmp_path_factory.mktemp("long"))
        architecture, metadata, tensors = tiny.gguf_parts(name)
        metadata[f"{architecture}.context_length"] = 2048
        return tiny.write_gguf(tmp_path_factory.mktemp("long") / "m.gguf", architecture, metadata, tensors)

    def load(name, room=None, **arguments):
        model = lw.load(path(name), **arguments)
        if room is None:
            return model
        network = model._scheduler.network
        memory = model.nbytes + network.nbytes + network.graph.layout.size_for(room, network.largest.tokens)
        return lw.load(path(name), memory=memory, **arguments | {"layout": "compact"})

    return load


def ids(rng, count):
    return rng.integers(0, 298, count).tolist()


def fed(model):
    return model._scheduler.tokens_fed


def results(reply):
    return reply.tokens, reply.logprobs, reply.text, reply.finish_reason


@every_kind
def test_a_system_prompt_is_fed_once(name, load, rng):
    model, system = load(name), ids(rng, 900)
    prompts = [system + ids(rng, 20) for _ in range(40)]
    texts = model.generate_many(prompts, max_tokens=5, **ENDLESS)
    assert fed(model) <= 900 + 40 * (20 + 4)
    assert texts[::13] == [load(name).generate(prompt, max_tokens=5, **ENDLESS).text for prompt in prompts[::13]]


@every_kind
def test_chats_that_take_turns_feed_only_their_new_turns(name, load, rng):
    model, chats = load(name), [ids(rng, 300), ids(rng, 300)]
    for turn in range(4):
        for chat in chats:
            before, new = fed(model), 1 + 30 if turn else 300
            reply = model.generate(chat, max_tokens=70, draft=None, **ENDLESS)
            chat += reply.tokens + ids(rng, 30)
            assert fed(model) - before == new + 69
            assert reply.usage.prompt_tokens - reply.usage.cached_tokens == new


@every_kind
def test_a_turn_that_the_template_rewrites_goes_back_only_a_little(name, load, rng, monkeypatch):
    monkeypatch.setattr(sequence, "WINDOWS_KEPT", 0)
    monkeypatch.setattr("lanewise.engine.scheduling.admission.WINDOWS_KEPT", 0)
    model, prompt = load(name), ids(rng, 500)
    assert len(model.generate(prompt, max_tokens=200, **ENDLESS).tokens) == 200
    assert model.generate(prompt[:-4] + ids(rng, 50), max_tokens=1).usage.cached_tokens >= 500 - 20


@every_kind
def test_choices_are_scored_on_one_prompt(name, load, rng):
    model, prompt = load(name), ids(rng, 700)
    choices = [prompt + ids(rng, 6) for _ in range(4)]
    scores = [model.log_probabilities(choice, 700) for choice in choices]
    assert fed(model) <= 700 + 4 * (6 + 20)
    assert np.array_equal(scores[3], load(name).log_probabilities(choices[3])[-6:])


@every_kind
def test_separate_calls_find_a_shared_system_message(name, load):
    model, system = load(name), {"role": "system", "content": "Hello world and the user " * 60}
    usages = [model.chat([system, {"role": "user", "content": word * 50}], max_tokens=2).usage for word in "ab"]
    assert usages[1].cached_tokens >= len(model.tokenize_chat([system], add_generation_prompt=False)) - 1


def test_sequences_read_the_same_pages(load, rng):
    model, prefix = load("llama"), ids(rng, 640)
    replies = [model.generate([*prefix, token], max_tokens=9, **ENDLESS) for token in range(8)]
    assert all(len(reply.tokens) == 9 for reply in replies)
    (group,) = model._graph.layout.groups
    assert model._scheduler.admission.arena.nbytes <= (10 + 8) * group.page_size


def test_prefixes_are_kept_while_recent_or_if_memory_is_given_while_there_is_room(load, rng):
    prompts = [ids(rng, 40) for _ in range(300)]
    for room, is_kept in (None, False), (64 * 320, True):
        model = load("llama", room)
        model.generate_many(prompts, max_tokens=1)
        assert model.generate(prompts[-100], max_tokens=1).usage.cached_tokens == 39
        assert (model.generate(prompts[0], max_tokens=1).usage.cached_tokens == 39) == is_kept


def test_a_window_gives_back_its_pages(load, rng, monkeypatch):
    monkeypatch.setattr(sequence, "WINDOWS_KEPT", 0)
    model = load("gemma3")
    assert len(model.generate(ids(rng, 1000), max_tokens=1000, **ENDLESS).tokens) == 1000
    every_page = 2000 // 64 * sum(group.page_size for group in model._graph.layout.groups)
    assert model._scheduler.admission.arena.nbytes < 0.4 * every_page


@every_kind
def test_short_of_memory_requests_wait_or_are_recomputed(name, load, rng):
    prompts, tight = [ids(rng, 100) for _ in range(6)], load(name, room=400)
    assert tight.generate_many(prompts, max_tokens=280, **ENDLESS) == load(name).generate_many(
        prompts, max_tokens=280, **ENDLESS
    )
    arena = tight._scheduler.admission.arena
    assert arena.nbytes <= arena.limit
    assert 6 * 379 <= fed(tight) < 3 * 6 * 379


def test_one_that_can_never_fit_fails_alone(load, rng):
    model, short = load("llama", room=192), {"max_tokens": 9, **ENDLESS}
    outcomes = [*model.generate_each([(ids(rng, 300), short), ([1], short), ([2], ENDLESS), ([3], short)])]
    assert [type(outcome.error) for outcome in outcomes] == [MemoryError, type(None)] * 2
    assert "do not fit in" in str(outcomes[0].error) and outcomes[2].text
    with pytest.raises(MemoryError, match="299 tokens do not fit"):
        model.log_probabilities(ids(rng, 300))


def test_long_prompts_neither_stall_those_generating_nor_starve_each_other(load, passes, rng):
    model = load("llama", threads=2)
    talking = model.generate([1], max_tokens=60, **ENDLESS)
    next(talking)
    passes.clear()
    long, longer, short = (model.generate(ids(rng, length), max_tokens=1) for length in (900, 1500, 10))
    assert short.usage.prompt_tokens == 10 and len(passes) <= 3
    assert len(long.tokens) == 1 and 2 * 900 / 64 - 2 < len(passes) < 2 * 900 / 63 + 3
    assert all(id(talking._request) in [chunk.request for chunk in chunks] for chunks in passes)
    assert len(longer.tokens) == 1


def test_threads_and_scoring_join_the_same_passes(load, passes, rng):
    model, together = load("llama"), threading.Barrier(5)

    def work(index):
        reply = model.generate([index], max_tokens=200, **ENDLESS) if index else None
        together.wait()
        return "".join(reply) if reply else model.log_probabilities(range(298)).tobytes()

    with ThreadPoolExecutor(5) as pool:
        found = list(pool.map(work, range(5)))
    assert any(len(chunks) >= 4 for chunks in passes)
    assert any(max(chunks).fed > 1 == min(chunks).fed for chunks in passes)
    alone = load("llama")
    assert found[0] == alone.log_probabilities(range(298)).tobytes()
    assert found[1:] == [alone.generate([index], max_tokens=200, **ENDLESS).text for index in range(1, 5)]


def test_hidden_states_take_turns_with_the_others_and_are_not_cached(load, rng):
    model, prompt = load("llama"), ids(rng, 200)
    reply = model.generate(prompt[::-1], max_tokens=20, **ENDLESS)
    assert np.array_equal(model.hidden_states(prompt, 1), load("llama").hidden_states(prompt, 1))
    for each, tokens in (reply, prompt[::-1]), (model.generate(prompt, max_tokens=20, **ENDLESS), prompt):
        assert results(each) == results(load("llama").generate(tokens, max_tokens=20, **ENDLESS))


def test_no_shape_of_batch_records_a_plan(load, rng, monkeypatch):
    model = load("qwen3moe")
    monkeypatch.setattr("lanewise.engine.graph.network.Recorder", None)
    assert len(model.generate_many([ids(rng, length) for length in range(1, 700, 37)], max_tokens=9)) == 19


def test_a_dropped_model_is_freed_without_a_collection(load):
    gc.disable()
    try:
        model = load("llama")
        reply = model.generate([1], draft=load("llama"), **ENDLESS)
        next(reply)
        with suppress(lw.ContextError):
            _ = model.generate([1] * 2040, **ENDLESS).text
        held = weakref.ref(model._scheduler.network), weakref.ref(model._scheduler.admission.arena)
        del model, reply
        assert [each() for each in held] == [None, None]
    finally:
        gc.enable()


def test_the_length_in_common():
    assert [common_length(a, b) for a, b in (("", "a"), ("ab", "abc"), ("abx", "abc"), ("x", "a"))] == [0, 2, 2, 0]


class Interrupter:
    """Raises KeyboardInterrupt at a chosen line of the scheduler's work, as a Ctrl-C could."""

    FOLDERS = "scheduling", "state", "graph"

    def __init__(self, lines):
        self.lines = lines

    def __enter__(self):
        self._before = sys.gettrace()
        sys.settrace(self._on_call)

    def __exit__(self, kind, *_):
        sys.settrace(self._before)
        return kind is KeyboardInterrupt

    def _on_call(self, frame, *_):
        # In a generator that is being collected, Python would only print it.
        is_watched = Path(frame.f_code.co_filename).parent.name in self.FOLDERS and frame.f_code.co_name != "<genexpr>"
        return self._on_line if is_watched else None

    def _on_line(self, frame, event, _):
        self.lines -= event == "line"
        if self.lines == 0 and event == "line":
            raise KeyboardInterrupt
        return self._on_line


ACTIONS = {"arrive": 0.15, "read": 0.57, "finish": 0.05, "cancel": 0.04, "interrupt": 0.15, "score": 0.04}


def random_request(rng, texts, drafts):
    """It begins as an earlier text did."""
    earlier = texts[rng.integers(len(texts))]
    kept = len(earlier) if rng.random() < 0.4 else rng.integers(len(earlier) + 1)
    prompt = (earlier[:kept] + ids(rng, rng.choice([1, 3, 40, 150])))[:450]
    options = {"max_tokens": int(rng.choice([1, 5, 30, 130])), **ENDLESS}
    if rng.random() < 0.5:
        options |= {"temperature": 0.7, "top_p": 0.9, "frequency_penalty": 0.2, "seed": int(rng.integers(99))}
    return prompt, options, drafts[rng.integers(len(drafts))]


_SETUPS = (0, None, 2), (1, 640, 1), (2, 640, 3), (3, 1500, 2)
_FAMILIES = "gemma2", "gemma4", "gpt_oss", "phi3", "ministral3", "smollm3", "deepseek_v3"
_FAMILIES += "qwen3next", "lfm2", "granite4moe", "nemotron_h", "predicting"


@pytest.mark.parametrize(
    ("name", "seed", "room", "threads", "cache"),
    [(name, *setup, None) for name in KINDS.values() for setup in _SETUPS]
    + [(name, 1, 640, 2, None) for name in _FAMILIES]
    + [(name, 1, 640, 2, "Q8_0") for name in KINDS.values()],
)
def test_any_arrivals_cancellations_drafts_evictions_and_interrupts(
    name, seed, room, threads, cache, load, monkeypatch
):
    load = partial(load, cache=cache)
    monkeypatch.setattr(sequence, "WINDOWS_KEPT", 128)
    monkeypatch.setattr("lanewise.engine.scheduling.admission.WINDOWS_KEPT", 128)
    rng, model = np.random.default_rng(seed), load(name, room, threads=threads)
    drafts = None, "auto", "auto", load(name, room), load("qwen3"), model
    texts, live, made = [ids(rng, 300)], [], []
    for _ in range(400):
        action = rng.choice([*ACTIONS], p=[*ACTIONS.values()])
        if action == "arrive" or not live:
            prompt, options, draft = random_request(rng, texts, drafts)
            live.append(reply := model.generate(prompt, draft=draft, **options))
            made.append((prompt, options, reply))
            texts.append(prompt)
            continue
        reply = live[rng.integers(len(live))]
        if action == "read":
            next(reply, None)
        elif action == "finish":
            texts.append(next(prompt for prompt, _, each in made if each is reply) + reply.tokens)
            live.remove(reply)
        elif action == "cancel":
            reply.cancel()
            reply.was_cancelled = True
            live.remove(reply)
        elif action == "interrupt":  # of another call, which is running everyone's passes
            prompt, options, draft = random_request(rng, texts, drafts)
            other = model.generate(prompt, draft=draft, **options)
            with Interrupter(int(rng.integers(1, 1500))):
                _ = other.text
        else:
            prompt, *_ = random_request(rng, texts, drafts)
            first = int(rng.integers(1, len(prompt) + 1))
            assert np.array_equal(model.log_probabilities(prompt, first), load(name).log_probabilities(prompt, first))
        arena = model._scheduler.admission.arena
        assert arena.nbytes <= arena.limit

    alone = load(name, threads=1)
    for prompt, options, reply in made:
        alone._scheduler._start_afresh()
        expected = alone.generate(prompt, **options)
        if getattr(reply, "was_cancelled", False):
            assert reply.logprobs == expected.logprobs[: len(reply.tokens)]
        else:
            assert results(reply) == results(expected)
    assert any(reply.usage.cached_tokens for *_, reply in made)


def test_a_snapshot_that_is_forked_from_outlives_the_others(load, rng):
    model, system = load("qwen35", room=3000), ids(rng, 900)
    for _ in range(60):
        assert model.generate(system + ids(rng, 1) * 2 + ids(rng, 40), max_tokens=2).tokens
    assert fed(model) < 2 * 900 + 60 * (43 + 10)


def test_one_that_must_wait_evicts_nothing(load, rng):
    model, chat = load("llama", room=1280), ids(rng, 400)
    assert model.generate(chat, max_tokens=1).tokens
    running, large = model.generate(ids(rng, 600), max_tokens=9, **ENDLESS), model.generate(ids(rng, 900))
    next(running)
    large.cancel()
    assert running.tokens and model.generate(chat, max_tokens=1).usage.cached_tokens == 399


def test_a_drafts_error_is_only_its_own_requests(load, monkeypatch):
    def changed():
        raise lw.ModelFileError("it has changed")

    model, draft = load("llama"), load("qwen3")
    monkeypatch.setattr(draft._scheduler.network, "check_weights", changed)
    drafted = model.generate([1], draft=draft)
    assert model.generate([2], max_tokens=9, **ENDLESS).finish_reason == "length"
    with pytest.raises(lw.ModelFileError, match="has changed"):
        _ = drafted.text


def test_a_draft_model_reads_a_long_prompt_in_pieces_and_only_once(load, rng):
    model, draft, prompt = load("llama"), load("llama"), ids(rng, 1400)
    reply = model.generate(prompt, draft=draft, max_tokens=300, **ENDLESS)
    next(reply)
    assert fed(draft) <= 1024
    assert reply.tokens == load("llama").generate(prompt, max_tokens=300, **ENDLESS).tokens
    assert model._scheduler.passes < 22 + 60 and fed(draft) < 1400 + 2 * 300


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_from_a_signal_goes_to_the_caller_and_not_to_a_request(error, load, monkeypatch):
    def handler(*_):
        raise error("from a handler")

    model = load("llama")
    other, own = (model.generate([token], max_tokens=9, **ENDLESS) for token in (1, 2))
    with monkeypatch.context() as patch, pytest.raises(error, match="from a handler"):  # noqa: PT012
        patch.setattr("lanewise.text.TextStream.push", handler)
        _ = own.text
    assert own.finish_reason == "cancelled"
    assert results(other) == results(load("llama").generate([1], max_tokens=9, **ENDLESS))


def test_a_handler_that_waits_on_the_model_is_refused_and_does_not_hang(load, monkeypatch):
    model = load("llama")
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="handler cannot wait"):  # noqa: PT012
        patch.setattr(model._scheduler.network, "check_weights", lambda: model.logits([1]))
        model.logits([2])
    assert model.logits([2]).any()


@pytest.mark.skipif(sys.platform != "linux", reason="needs setitimer")
def test_a_real_signal_touches_no_other_request(python, tiny_file):
    code = f"""
import signal, numpy as np, lanewise as lw
model, options = lw.load({str(tiny_file("wide"))!r}), dict(max_tokens=200, ignore_eos=True)
expected, interrupts = model.generate([1], **options).tokens, 0
model.logits(range(298))  # which loads its kernels: llvmlite's finalisers would swallow an interrupt
signal.signal(signal.SIGALRM, signal.default_int_handler)
for delay in np.geomspace(1e-4, 2e-2, 30):
    other = model.generate([1], **options)
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        while True: model.logits(range(298))
    except KeyboardInterrupt: interrupts += other.tokens == expected
print(interrupts)
"""
    assert python(code) == "30"
