"""Each architecture against transformers."""

import copy
import json

import numpy as np
import pytest
import tiny
import torch

import lanewise as lw

TOKENS = np.random.default_rng(0).integers(0, 301, 100)
CLOSE = 1.5e-3  # the float16 cache alone moves these models' logits by up to 6e-4


def error(found, expected):
    return np.linalg.norm(found - np.asarray(expected)) / np.linalg.norm(expected)


def expected_logits(reference):
    return reference(torch.tensor(TOKENS)[None]).logits[0]


@pytest.mark.parametrize("name", tiny.VARIANTS)
def test_a_folder_matches_transformers(name, tmp_path):
    logits = lw.load(tiny.save_folder(name, tmp_path)).logits(TOKENS)
    assert (logits.dtype, logits.shape) == (np.float32, (100, 301))
    assert error(logits, expected_logits(tiny.reference(name))) < CLOSE


@pytest.mark.parametrize("name", tiny.IN_GGUF)
def test_a_gguf_matches_transformers(name, tiny_file):
    assert error(lw.load(tiny_file(name)).logits(TOKENS), expected_logits(tiny.reference(name))) < CLOSE


@pytest.mark.parametrize("name", ["mixtral", "qwen3moe", "qwen35moe", "granitemoe"])
def test_fused_experts_in_several_files(name, tmp_path):
    folder = tiny.save_folder(name, tmp_path, save_original_format=False, max_shard_size="100KB")
    assert len([*folder.glob("*.safetensors")]) > 1
    assert error(lw.load(folder).logits(TOKENS), expected_logits(tiny.reference(name))) < CLOSE


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_floats_load_as_stored(dtype, tmp_path):
    model, reference = lw.load(tiny.save_folder("qwen2", tmp_path, dtype)), copy.deepcopy(tiny.reference("qwen2"))
    for parameter in reference.parameters():
        parameter.copy_(parameter.to(dtype))
    assert error(model.logits(TOKENS), expected_logits(reference)) < CLOSE
    assert model.nbytes < 1.05 * 2 * reference.num_parameters()


@pytest.mark.parametrize("name", ["llama3_rope", "qwen2", "gemma3"])
def test_a_config_from_before_rope_parameters(name, tmp_path):
    folder = tiny.save_folder(name, tmp_path)
    expected, config = lw.load(folder).logits(TOKENS), json.loads((folder / "config.json").read_text())
    rope = config.pop("rope_parameters")
    if name == "gemma3":
        config |= {"rope_local_base_freq": rope["sliding_attention"]["rope_theta"], "sliding_window_pattern": 6}
        rope = rope["full_attention"]
        del config["layer_types"]
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope | {"type": rope["rope_type"]}}
    old = {"model_type": "gemma3", "text_config": config} if name == "gemma3" else config
    (folder / "config.json").write_text("\ufeff" + json.dumps(old), encoding="utf-8")
    assert np.array_equal(lw.load(folder).logits(TOKENS), expected)


def test_hidden_states_are_numbered_as_in_transformers(tiny_file):
    model = lw.load(tiny_file("gemma3"))
    expected = tiny.reference("gemma3")(torch.tensor(TOKENS)[None], output_hidden_states=True).hidden_states
    for layer in 0, 1, len(expected) - 1, -1, -2:
        assert error(model.hidden_states(TOKENS, layer), expected[layer][0]) < CLOSE
    with pytest.raises(ValueError, match="layer must be from"):
        model.hidden_states(TOKENS, len(expected))


@pytest.mark.parametrize("first", [1, 64, 65, 99, 100])
def test_log_probabilities_are_those_of_the_logits(model, first):
    exact = torch.tensor(model.logits(TOKENS)).double().log_softmax(-1)[range(99), TOKENS[1:]]
    np.testing.assert_allclose(model.log_probabilities(TOKENS, first), exact[first - 1 :], atol=2e-6)


@pytest.mark.parametrize(("format", "bytes_per_weight", "limit"), [("Q8_0", 1.07, 0.06), ("Q4_K", 0.63, 0.5)])
def test_quantising_while_loading(format, bytes_per_weight, limit, tmp_path):
    model, reference = lw.load(tiny.save_folder("wide", tmp_path), quantize=format), tiny.reference("wide")
    assert model.nbytes / reference.num_parameters() == pytest.approx(bytes_per_weight, abs=0.02)
    assert CLOSE < error(model.logits(TOKENS), expected_logits(reference)) < limit


@pytest.mark.parametrize("name", ["llama_tied", "qwen3moe"])
def test_scale_tensors_are_applied(name, tiny_file, tmp_path, rng):
    """Powers of two, so that the result is the same to the bit."""
    architecture, metadata, tensors = tiny.gguf_parts(name)
    for key, values in list(tensors.items()):
        if values.ndim > 1:
            scales = np.float32(2) ** rng.integers(1, 5, values.shape[:-2] or 1).astype(np.float32)
            tensors[key] = values / scales.reshape(-1, *[1] * (values.ndim - 1))
            tensors[key.replace(".weight", ".scale")] = tensors[key.replace(".weight", ".input_scale")] = scales
    scaled = lw.load(tiny.write_gguf(tmp_path / "scaled.gguf", architecture, metadata, tensors))
    assert np.array_equal(scaled.logits(TOKENS), lw.load(tiny_file(name)).logits(TOKENS))
