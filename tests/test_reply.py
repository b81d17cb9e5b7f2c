import asyncio
import pickle
import threading

import numpy as np
import pytest
import tiny

import lanewise as lw

HELLO = [{"role": "user", "content": "Hello world"}]
ENDLESS = {"ignore_eos": True}


def test_its_results_agree_with_its_pieces_and_with_scoring(model):
    prompt, options = model.tokenize("Hello world"), {"max_tokens": 40, "temperature": 1.5, "seed": 1, **ENDLESS}
    reply = model.generate(prompt, presence_penalty=1, **options)
    first = next(reply)
    assert reply.text == first + "".join(reply) == model.detokenize(reply.tokens, special=True)
    assert (reply.finish_reason, reply.usage) == ("length", (len(prompt), 0, 40))
    assert reply.logprobs == model.log_probabilities(prompt + reply.tokens, len(prompt)).tolist()
    assert reply.message == {"role": "assistant", "content": reply.text}
    assert list(reply) == [] and isinstance(reply, lw.Reply)


def test_usage_counts_what_was_cached(model):
    prompt = list(range(100))
    assert model.generate(prompt, max_tokens=1).usage == (100, 0, 1)
    assert model.generate(prompt, max_tokens=1).usage.cached_tokens == 99
    assert model.generate([*prompt[:70], 7], max_tokens=1).usage.cached_tokens == 70


def test_each_way_to_finish(model, tiny_file):
    ended = model.generate("Hello", logit_bias={tiny.EOS: 100})
    assert (ended.text, ended.tokens, ended.finish_reason) == ("", [tiny.EOS], "stop")
    ignored = model.generate("Hello", logit_bias={str(tiny.EOS): 100}, max_tokens=2, **ENDLESS)
    assert (ignored.text, ignored.finish_reason) == ("<|im_end|>" * 2, "length")
    stopped = model.generate("Hello", logit_bias={tiny.TOKENS.index("a"): 100}, stop="aaa")
    assert (stopped.text, stopped.finish_reason, stopped.usage.completion_tokens) == ("", "stop", 3)
    empty = model.generate("Hello", max_tokens=0)
    assert (empty.text, empty.tokens, empty.finish_reason) == ("", [], "length")

    full = lw.load(tiny_file("llama"), context=20).generate([1] * 15, **ENDLESS)
    assert (full.finish_reason, len(full.tokens)) == ("length", 6)
    with pytest.raises(lw.ContextError, match="filled the context") as caught:
        _ = full.text
    assert caught.value.texts == [model.detokenize(full.tokens, special=True)]


def test_penalties_and_biases_change_the_draw_as_openai_defines(model):
    prompt, bias = [5, 6, 7], {9: 2.5, 200: -np.inf}
    tokens = list(prompt)
    for _ in range(60):
        logits, counts = model.logits(tokens)[-1].astype(float), np.bincount(tokens[3:], minlength=model.vocabulary)
        logits[[*bias]] += [*bias.values()]
        tokens.append(int((logits - 0.25 * counts - 0.5 * (counts > 0)).argmax()))
    options = {"frequency_penalty": 0.25, "presence_penalty": 0.5, "logit_bias": bias, "max_tokens": 60, **ENDLESS}
    assert model.generate(prompt, **options).tokens == tokens[3:] != model.generate(prompt, max_tokens=60).tokens
    assert model.generate(prompt, draft="lookup", **options).tokens == tokens[3:]


def test_cancelling_keeps_what_there_is(model):
    whole, reply = model.generate("Hello", max_tokens=200, **ENDLESS).tokens, model.generate("Hello", **ENDLESS)
    pieces = [next(reply) for _ in range(5)]
    canceller = threading.Thread(target=reply.cancel)
    canceller.start(), canceller.join()
    assert reply.finish_reason == "cancelled" and "".join([*pieces, *reply]) == reply.text
    assert 5 <= len(reply.tokens) < 20 and reply.tokens == whole[: len(reply.tokens)]


def test_cancelling_lets_go_of_text_that_might_have_begun_a_stop(model):
    reply = model.generate("Hello", logit_bias={tiny.TOKENS.index("a"): 100}, stop="aaab", draft=None)
    assert next(reply) == "a"
    reply.cancel()
    assert (reply.text, list(reply)) == ("aaaa", ["aaa"])


def test_a_dropped_reply_is_not_fed_and_one_that_is_not_read_soon_pauses(model, passes):
    next(model.generate("Hello", **ENDLESS))
    slow = model.generate("Hello the", max_tokens=300, **ENDLESS)
    next(slow)
    passes.clear()
    assert len(model.generate("world", max_tokens=200, **ENDLESS).tokens) == 200
    assert max(map(len, passes)) == 2 and 50 < sum(len(chunks) == 2 for chunks in passes) <= 64
    assert slow.tokens == lw.load(model.source).generate("Hello the", max_tokens=300, **ENDLESS).tokens


def test_async_replies_share_passes_and_a_cancelled_task_cancels_its_own(model, passes):
    prompts = ["Hello", "world", "the"]

    async def read(reply):
        return "".join([piece async for piece in reply])

    async def main():
        abandoned = model.generate("and", **ENDLESS)
        task = asyncio.create_task(read(abandoned))
        await asyncio.sleep(0)
        task.cancel()
        texts = await asyncio.gather(*(read(model.generate(prompt, max_tokens=30, **ENDLESS)) for prompt in prompts))
        return texts, abandoned.finish_reason

    texts, reason = asyncio.run(main())
    assert max(map(len, passes)) >= 3 and reason == "cancelled"
    assert texts == model.generate_many(prompts, max_tokens=30, **ENDLESS)


def test_an_outcome_is_a_pair_that_has_its_reply(model):
    good, bad = model.generate_each([(HELLO, {"max_tokens": 3, **ENDLESS}), ("", {})])
    assert good == (good.reply.text, None) and good.reply.usage.completion_tokens == 3
    assert bad.reply is None
    assert pickle.loads(pickle.dumps(good)) == good


def test_any_number_of_awaited_replies_take_one_thread(model, monkeypatch):
    threads = set()
    monkeypatch.setattr(model._scheduler.network, "check_weights", lambda: threads.add(threading.active_count()))
    replies = [model.generate([token], max_tokens=3, logit_bias={tiny.TOKENS.index("a"): 99}) for token in range(40)]

    async def main():
        return await asyncio.gather(*replies)

    before = threading.active_count()
    assert [reply.text for reply in asyncio.run(main())] == ["aaa"] * 40
    assert max(threads) <= before + model.threads


def test_deltas_make_up_the_message_with_each_tokens_likeliest(model):
    reply = model.chat(HELLO, max_tokens=20, temperature=1, seed=1, top_logprobs=4, stop="never")
    deltas = list(reply.deltas())
    assert "".join(delta.content for delta in deltas) == reply.message["content"] and reply.stop is None
    logprobs = [each for delta in deltas for each in delta.logprobs]
    assert [each.token for each in logprobs] == reply.tokens
    logits = model.logits(model.tokenize_chat(HELLO) + reply.tokens)[-len(logprobs) - 1 : -1].astype(np.float64)
    exact = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    for row, top in zip(exact, reply.top_logprobs, strict=True):
        assert [*top] == np.argsort(-row)[:4].tolist() and np.allclose([*top.values()], row[[*top]], atol=1e-5)


def test_an_interval_gathers_deltas_after_the_first(model):
    reply = model.generate("Once", max_tokens=100, ignore_eos=True, draft=None)
    assert [len(delta.logprobs) for delta in reply.deltas(interval=3600)] == [1, 64, 35]
