"""Qwen3-Next, LFM2, Granite 4 and Nemotron-H. test_architectures.py compares each with transformers."""

import functools
import json
import pickle
import shutil

import numpy as np
import pytest
import tiny
import tiny_hybrids
from recipes import TEMPLATE
from test_architectures import TOKENS

import lanewise as lw

FAMILIES = "qwen3next_uneven", "lfm2moe", "granite4moe", "nemotron_h_mixed"
every_family = pytest.mark.parametrize("name", FAMILIES)
ENDLESS = {"ignore_eos": True, "temperature": 0.3, "seed": 1}
# Like Qwen's, it opens a reply's reasoning, and leaves that out of the earlier turns.
FORGETFUL = TEMPLATE.replace("message.content", "message.content.split('</think>')[-1]").replace(
    "assistant\n", "assistant\n<think>\n"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda name: tiny.save_folder(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def expected(folder):
    return functools.cache(lambda name: lw.load(folder(name)).logits(TOKENS))


@pytest.fixture
def edited(folder, tmp_path):
    """A copy of a folder, with some of its config replaced, or with what a function makes of it all."""

    def edit(name, changes):
        path = shutil.copytree(folder(name), tmp_path / name) / "config.json"
        config = json.loads(path.read_text())
        path.write_text(json.dumps(changes(config) if callable(changes) else config | changes))
        return path.parent

    return edit


@every_family
def test_every_target_gives_the_same_bits(name, folder, expected, target):
    assert np.array_equal(lw.load(folder(name), threads=1, target=target).logits(TOKENS), expected(name))


@every_family
def test_neither_passes_nor_other_sequences_change_a_bit(name, folder):
    prompts = [TOKENS[:1], TOKENS[5:14], TOKENS[20:90]]
    model = lw.load(folder(name))
    replies = [model.generate(prompt, max_tokens=30, draft=None, **ENDLESS) for prompt in prompts]
    for prompt, reply in zip(prompts, replies, strict=True):
        alone = lw.load(folder(name), threads=1).generate(prompt, max_tokens=30, draft=None, **ENDLESS)
        assert (reply.tokens, reply.logprobs) == (alone.tokens, alone.logprobs)
        in_one_pass = lw.load(folder(name)).log_probabilities([*prompt, *reply.tokens], len(prompt))
        assert np.array_equal(np.float32(reply.logprobs), in_one_pass)


@every_family
def test_a_draft_never_changes_its_text(name, folder, passes):
    prompts = [TOKENS[:9], TOKENS[20:90]]
    plain = [lw.load(folder(name)).generate(prompt, max_tokens=60, draft=None, **ENDLESS) for prompt in prompts]
    for draft in "lookup", lw.load(folder(name)), lw.load(folder("lfm2")):
        model = lw.load(folder(name))
        replies = [model.generate(prompt, max_tokens=60, draft=draft, **ENDLESS) for prompt in prompts]
        assert [(each.tokens, each.logprobs) for each in replies] == [(each.tokens, each.logprobs) for each in plain]
    assert any(each.guessed for fed in passes for each in fed)


@pytest.mark.parametrize("name", [*FAMILIES, "granite4", "nemotron_h_latent"])
def test_it_survives_a_pickle(name, folder, expected):
    assert np.array_equal(pickle.loads(pickle.dumps(lw.load(folder(name)))).logits(TOKENS), expected(name))


@every_family
def test_a_further_turn_feeds_only_what_is_new(name, folder):
    model = lw.load(folder(name))
    chat = [*TOKENS, *model.generate(TOKENS, max_tokens=40, **ENDLESS).tokens, *TOKENS[:30]]
    reply, afresh = (each.generate(chat, max_tokens=9, **ENDLESS) for each in (model, lw.load(folder(name))))
    assert reply.usage.prompt_tokens - reply.usage.cached_tokens == 1 + 30
    assert reply.logprobs == afresh.logprobs


@every_family
def test_dropped_reasoning_costs_only_the_last_turn(name, folder):
    model, messages, earlier = lw.load(folder(name), chat_template=FORGETFUL), [], 0
    for word in "abc":
        messages.append({"role": "user", "content": word * 70})
        reply = model.chat(messages, max_tokens=40, **ENDLESS)
        assert reply.usage.cached_tokens >= earlier - 20
        earlier, asked = reply.usage.prompt_tokens, list(messages)
        messages.append({"role": "assistant", "content": "the world and the user</think>Hello world"})
    afresh = lw.load(folder(name), chat_template=FORGETFUL).chat(asked, max_tokens=40, **ENDLESS)
    assert reply.logprobs == afresh.logprobs


@pytest.mark.parametrize("name", ["granite4", "nemotron_h", "nemotron_h_moe"])
def test_older_configs_of_mamba(name, edited, expected):
    assert np.array_equal(lw.load(edited(name, tiny_hybrids.in_older_spelling)).logits(TOKENS), expected(name))


def test_an_older_config_of_lfm2(edited, expected):
    older = {"layer_types": None, "full_attn_idxs": [2], "block_ff_dim": 160, "intermediate_size": 7}
    assert np.array_equal(lw.load(edited("lfm2", older)).logits(TOKENS), expected("lfm2"))


@pytest.mark.parametrize("name", FAMILIES)
def test_fused_experts(name, tmp_path, expected):
    folder = tiny.save_folder(name, tmp_path, save_original_format=False)
    assert np.array_equal(lw.load(folder).logits(TOKENS), expected(name))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3next", {"linear_num_key_heads": 4}, "4 key heads, and 6 value heads"),
        ("qwen3next", {"linear_num_value_heads": 1 << 24}, "its settings imply"),
        ("lfm2", {"conv_L_cache": 1 << 20}, "l_cache is 1048576"),
        ("lfm2", {"conv_L_cache": 2}, "conv.weight' has shape"),
        ("lfm2", {"block_multiple_of": 0}, "block_multiple_of is 0"),
        ("lfm2", {"block_ffn_dim_multiplier": "x"}, "block_ffn_dim_multiplier is"),
        ("lfm2", {"layer_types": ["conv"]}, "layer_types is"),
        ("lfm2", {"layer_types": ["sliding_attention"] * 4}, "layer_types is 'sliding_attention'"),
        ("lfm2", {"layer_types": [[]] * 4}, "wrong type"),
        ("lfm2", {"layer_types": None, "num_hidden_layers": 1 << 30}, "num_hidden_layers is"),
        ("lfm2", {"num_key_value_heads": 0}, "num_key_value_heads is 0"),
        ("granite4", {"time_step_limit": [0.0, 0.1]}, "time_step_limit is"),
        ("granite4", {"mamba_n_heads": 0}, "mamba_n_heads is 0"),
        ("granite4", {"mamba_d_head": 5}, "mamba_d_head is 5"),
        ("granite4", {"mamba_d_state": 1 << 20}, "state_size is 1048576"),
        ("granite4", {"mamba_n_groups": 3}, "3 key heads"),
        ("granite4", {"shared_intermediate_size": 1 << 20}, "its settings imply"),
        ("granite4", {"hidden_act": "gelu"}, "hidden_act is"),
        ("nemotron_h", {"mamba_hidden_act": "relu"}, "mamba_hidden_act is"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act is"),
        ("nemotron_h", {"mamba_dt_limit": [0.5, 1.0]}, "mamba_dt_limit is"),
        ("nemotron_h", {"mamba_num_heads": 1 << 24}, "its settings imply"),
        ("nemotron_h", {"layers_block_type": None, "hybrid_override_pattern": "M?"}, r"pattern is '\?'"),
        ("nemotron_h", {"layers_block_type": ["mlp"] * 2000}, "layers_block_type is"),
        ("nemotron_h_latent", {"moe_latent_size": None}, "its settings imply"),
    ],
    ids=lambda value: str(value)[:60],
)
def test_hostile_settings_are_refused(name, changes, message, edited):
    with pytest.raises(lw.ModelFileError, match=message):
        lw.load(edited(name, changes))
