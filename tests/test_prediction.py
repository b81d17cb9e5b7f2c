"""Guesses from a model's own block for multi-token prediction, and from Gemma 4's assistant."""

import json
import pickle

import pytest
import tiny
from test_architectures import TOKENS
from tiny_prediction import add_block, assistant, expected_log_probabilities, guesses_of

import lanewise as lw
from lanewise.engine.layers import prediction
from lanewise.engine.scheduling.guessing.drawn import DrawnDraft
from lanewise.engine.scheduling.guessing.predicted import Predictor

PROMPT = [int(token) for token in TOKENS[:58]]  # so that the reply goes on into another page
ENDLESS = {"max_tokens": 60, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return add_block(tiny.save_folder("qwen35", tmp_path_factory.mktemp("predicting")), "qwen35")


def check_guesses(name, prompt, tokens, rounds):
    assert len(rounds) > 3
    for length, guesses in rounds.items():
        ids, found = zip(*guesses, strict=True)
        assert found == pytest.approx(expected_log_probabilities(name, (prompt + tokens)[:length], ids), abs=0.02)


@pytest.mark.parametrize("name", ["qwen35", "qwen35moe"])
def test_it_guesses_as_the_reference_does_also_after_a_cached_prefix(name, tmp_path):
    plain = lw.load(tiny.save_folder(name, tmp_path / "plain"))
    model = lw.load(add_block(tiny.save_folder(name, tmp_path / "predicting"), name))
    tokens, rounds = guesses_of(model, PROMPT, 12)
    assert tokens == plain.generate(PROMPT, **ENDLESS).tokens[:12]
    assert model.logits(PROMPT).tobytes() == plain.logits(PROMPT).tobytes()
    check_guesses(name, PROMPT, tokens, rounds)

    longer, fed = [*PROMPT, *tokens, 5, 6], model._scheduler.tokens_fed
    check_guesses(name, longer, *guesses_of(model, longer, 8))
    assert model._scheduler.tokens_fed - fed < len(PROMPT)


def test_it_goes_on_rightly_after_guesses_that_were_right(folder, monkeypatch, passes):
    text = PROMPT + lw.load(folder).generate(PROMPT, draft=None, **ENDLESS).tokens
    firsts, take = {}, DrawnDraft.take

    def take_the_truth(draft, token, log_probability):
        firsts.setdefault(draft._position, [(token, log_probability)])
        return take(draft, text[draft._position + len(draft.guesses)] + (len(draft.guesses) == 2), 0.0)

    monkeypatch.setattr(DrawnDraft, "take", take_the_truth)
    passes.clear()
    assert PROMPT + lw.load(folder).generate(PROMPT, **ENDLESS).tokens == text
    assert len(passes) < 30
    check_guesses("qwen35", text, [], firsts)


def test_sequences_share_its_passes(folder, monkeypatch):
    sizes, forward = [], Predictor._forward
    monkeypatch.setattr(Predictor, "_forward", lambda self, feeds: sizes.append(len(feeds)) or forward(self, feeds))
    prompts = [PROMPT[:9], PROMPT[9:20], PROMPT[20:]]
    expected = lw.load(folder).generate_many(prompts, draft="lookup", **ENDLESS)
    assert not sizes
    assert lw.load(folder).generate_many(prompts, **ENDLESS) == expected
    assert max(sizes) == 3


def test_it_keeps_to_the_common_tokens_until_the_text_has_many_others(folder, monkeypatch):
    monkeypatch.setattr(prediction, "_COMMON_TOKENS", 100)

    def largest_guess(prompt):
        return max(token for guesses in guesses_of(lw.load(folder), prompt, 8)[1].values() for token, _ in guesses)

    assert largest_guess(list(range(50))) < 100 <= largest_guess(list(range(200, 250)))


def test_a_pickle_keeps_it(folder):
    model = lw.load(folder)
    assert guesses_of(pickle.loads(pickle.dumps(model)), PROMPT, 5) == guesses_of(model, PROMPT, 5)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Its folder, and its assistant's."""
    assistant("gemma4").save_pretrained(own := tmp_path_factory.mktemp("assistant"))
    return tiny.save_folder("gemma4", tmp_path_factory.mktemp("gemma4")), own


def test_an_assistant_guesses_as_in_transformers(gemma):
    model = lw.load(gemma[0], assistant=gemma[1])
    tokens, rounds = guesses_of(model, PROMPT, 12)
    assert tokens == lw.load(gemma[0]).generate(PROMPT, **ENDLESS).tokens[:12]
    check_guesses("gemma4", PROMPT, tokens, rounds)
    assert guesses_of(pickle.loads(pickle.dumps(model)), PROMPT, 12) == (tokens, rounds)


def test_the_commands_take_an_assistant(gemma, run, monkeypatch):
    sizes, forward = [], Predictor._forward
    monkeypatch.setattr(Predictor, "_forward", lambda self, feeds: sizes.append(len(feeds)) or forward(self, feeds))
    command = "run", gemma[0], "Hello", "--max-tokens", 9, "--ignore-eos", "--cache", "Q8_0"
    assert run(*command, "--assistant", gemma[1]) == run(*command)
    assert sizes


def test_an_assistant_in_the_wrong_place_is_refused(gemma, folder, tmp_path):
    with pytest.raises(ValueError, match="is for Gemma 4, and not qwen35"):
        lw.load(folder, assistant=gemma[1])
    with pytest.raises(lw.ModelFileError, match="an assistant's is gemma4-assistant"):
        lw.load(gemma[0], assistant=gemma[0])
    with pytest.raises(lw.ModelFileError, match="give it as that one's assistant"):
        lw.load(gemma[1])
    with pytest.raises(lw.ModelFileError, match="no block of its own kind"):
        lw.load(tiny.save_folder("gemma4moe", tmp_path), assistant=gemma[1])


def test_it_leaves_an_embedding_as_it_is(tmp_path):
    folder = tiny.save_folder("qwen35", tmp_path)
    modules = [{"type": "models.Transformer", "path": ""}, {"type": "models.Pooling", "path": "pooling"}]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "pooling").mkdir()
    (folder / "pooling" / "config.json").write_text('{"pooling_mode": "lasttoken"}')
    texts = ["Hello world", "and the rest"]
    expected = lw.load(folder).embed(texts)
    assert lw.load(add_block(folder, "qwen35")).embed(texts).tobytes() == expected.tobytes()


def test_room_for_guesses_takes_none_that_the_reply_needs(folder):
    with pytest.raises(MemoryError) as raised:
        lw.load(folder, threads=1, context=256, memory=1000)
    least = int(str(raised.value).split()[-1].replace(",", ""))
    prompt = list(range(5, 55))
    tokens = lw.load(folder).generate(prompt, **ENDLESS).tokens[:14]  # which just fit in the first page
    last = max(index for index, token in enumerate(tokens) if token not in tokens[:index])
    model = lw.load(folder, threads=1, context=256, memory=least)
    assert model.generate(prompt, stop=[tokens[last]], **ENDLESS).tokens == tokens[: last + 1]
