"""Qwen 3.5: its recurrent state, and the forms that its files come in."""

import json
import pickle

import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file, save_file
from test_architectures import TOKENS

import lanewise as lw


@pytest.fixture(scope="module")
def expected(tiny_file):
    return lw.load(tiny_file("qwen35")).logits(TOKENS)


def test_every_target_gives_the_same_bits(tiny_file, expected, target):
    assert np.array_equal(lw.load(tiny_file("qwen35"), threads=1, target=target).logits(TOKENS), expected)


def test_a_draft_never_changes_its_text(tiny_file):
    options = {"max_tokens": 80, "ignore_eos": True, "temperature": 0.3, "seed": 1}
    prompts = [TOKENS[:9], TOKENS[20:90]]
    expected = [lw.load(tiny_file("qwen35")).generate(prompt, **options).tokens for prompt in prompts]
    for draft in "lookup", lw.load(tiny_file("qwen35", "Q8_0")), lw.load(tiny_file("qwen3")):
        model = lw.load(tiny_file("qwen35"))
        replies = [model.generate(prompt, draft=draft, **options) for prompt in prompts]
        assert [reply.tokens for reply in replies] == expected


def test_it_survives_a_pickle(tiny_file, tmp_path):
    for source in tiny_file("qwen35", "Q8_0"), tiny.save_folder("qwen35moe", tmp_path):
        model = lw.load(source)
        assert np.array_equal(pickle.loads(pickle.dumps(model)).logits(TOKENS), model.logits(TOKENS))


def test_a_folder_with_weights_that_are_not_run(tmp_path):
    expected = lw.load(tiny.save_folder("qwen35", tmp_path)).logits(TOKENS)
    config, weights = tmp_path / "config.json", tmp_path / "model.safetensors"
    config.write_text(json.dumps({"model_type": "qwen3_5", "text_config": json.loads(config.read_text())}))
    tensors = {name.replace("language_model.", ""): values.copy() for name, values in load_file(weights).items()}
    tensors = {name.replace("model.", "model.language_model."): values for name, values in tensors.items()}
    others = "model.visual.blocks.0.attn.qkv.weight", "mtp.layers.1.input_layernorm.weight"
    weights.unlink()
    save_file(tensors | {name: np.ones(8, np.float32) for name in others}, weights)
    assert np.array_equal(lw.load(tmp_path).logits(TOKENS), expected)


def test_a_prediction_block_with_no_input_is_left_out(changed, expected):
    settings = {"block_count": 5, "nextn_predict_layers": 1, "attention.recurrent_layers": [True] * 3 + [False] * 2}
    tensors = {f"blk.4.{name}.weight": np.ones(64, np.float32) for name in ("attn_norm", "nextn.enorm")}
    model = lw.load(changed(settings, tensors, "qwen35"))
    assert np.array_equal(pickle.loads(pickle.dumps(model)).logits(TOKENS), expected)


def test_fused_projections_and_an_interval(changed, expected):
    stored, tensors = tiny.gguf_parts("qwen35")[2], {}
    for block, fused, *parts in (
        (0, "attn_qkv_gate", "attn_qkv", "attn_gate"),
        (1, "ssm_beta_alpha", "ssm_beta", "ssm_alpha"),
        (3, "attn_qkv", "attn_q", "attn_k", "attn_v"),
    ):
        names = [f"blk.{block}.{part}.weight" for part in parts]
        tensors |= dict.fromkeys(names) | {f"blk.{block}.{fused}.weight": np.vstack([stored[name] for name in names])}
    model = lw.load(changed({"attention.recurrent_layers": None}, tensors, "qwen35"))
    assert np.array_equal(model.logits(TOKENS), expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ssm.group_count": 0}, "group_count is 0"),
        ({"ssm.group_count": 4}, "4 key heads, and 6 value heads"),
        ({"ssm.inner_size": 97}, "97 dimensions"),
        ({"ssm.inner_size": 6 << 20}, "at most 256"),
        ({"ssm.time_step_rank": 1 << 30, "ssm.inner_size": 1 << 30}, "its settings imply"),
        ({"ssm.state_size": 1 << 20}, "state_size is 1048576"),
        ({"ssm.state_size": None}, "lacks the setting ssm.state_size"),
        ({"ssm.conv_kernel": 1 << 20}, "conv_kernel is 1048576"),
        ({"ssm.conv_kernel": 3}, "ssm_conv1d.weight' has shape"),
        ({"rope.dimension_count": 7}, "must be even"),
        ({"rope.dimension_count": 34}, "dimension_count is 34"),
        ({"attention.value_length": 16}, "value_length is 16"),
        ({"attention.recurrent_layers": [True]}, "recurrent_layers is"),
        ({"attention.recurrent_layers": None, "full_attention_interval": 0}, "full_attention_interval is 0"),
        ({"nextn_predict_layers": 4}, "nextn_predict_layers is 4"),
    ],
    ids=str,
)
def test_hostile_settings_are_refused(settings, message, changed):
    with pytest.raises(lw.ModelFileError, match=message):
        lw.load(changed(settings, name="qwen35"))


def test_an_early_hidden_state_leaves_no_half_made_state_behind(tiny_file, expected):
    model = lw.load(tiny_file("qwen35"))
    for layer in 0, 1, -1:
        model.hidden_states(TOKENS[:70], layer)
    reply = model.generate(TOKENS, max_tokens=1, temperature=0, ignore_eos=True)
    assert [*reply.tokens] == [expected[-1].argmax()]
    assert np.array_equal(model.logits(TOKENS), expected)
