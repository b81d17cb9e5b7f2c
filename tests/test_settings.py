"""Which settings matter: those that llama.cpp reads in a GGUF file, and that transformers reads in a folder."""

import json
import pickle

import numpy as np
import pytest
import tiny
import transformers
from test_architectures import CLOSE, TOKENS, error, expected_logits

import lanewise as lw
from lanewise.engine.models import MODEL_TYPES

YARN = {"rope_type": "yarn", "rope_theta": 5000.0, "factor": 4.0, "original_max_position_embeddings": 128}


def folder_with(change, name, folder):
    """None removes a setting."""
    path = tiny.save_folder(name, folder) / "config.json"
    config = json.loads(path.read_text()) | change
    path.write_text(json.dumps({key: value for key, value in config.items() if change.get(key, 0) is not None}))
    return folder


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_the_defaults_are_those_of_transformers(model_type):
    config = transformers.AutoConfig.for_model(model_type).get_text_config()
    derived = "rope_theta", "rope_local_base_freq", "sliding_window_pattern", "full_attention_interval"
    derived += ("partial_rotary_factor", "rope_parameters")
    for name, default in MODEL_TYPES[model_type].model_types[model_type].items():
        if default is not None and name not in derived:
            assert default == getattr(type(config) if hasattr(type(config), name) else config, name), name


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("llama", {"sliding_window": 8, "hidden_activation": "relu", "num_experts_per_tok": 0, "is_causal": True}),
        ("llama", {"partial_rotary_factor": 0.5}),
        ("llama", {"rope_parameters": tiny.rope("dynamic", factor=2.0)}),
        ("llama", {"rope_parameters": tiny.rope(factor=2.0, mrope_section=[2, 3, 3])}),
        ("llama", {"rope_parameters": tiny.rope("linear", factor=2.0, type="yarn", finetuned=True)}),
        ("llama", {"rope_parameters": None, "max_position_embeddings": None, "rms_norm_eps": None}),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"], "head_dim": 16}),
        ("qwen2", {"rope_parameters": YARN | {"attn_factor": 0.878, "extrapolation_factor": 0.5}}),
        ("qwen2", {"rope_parameters": YARN | {"attention_factor": 0.878, "beta_fast": 4, "truncate": False}}),
        ("qwen2", {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 2.0}}),
        ("qwen2", {"rope_parameters": YARN | {"mscale": 0.7}}),
        ("qwen2", {"rope_parameters": YARN | {"factor": None}}),
        ("qwen2", {"original_max_position_embeddings": 32}),
        ("qwen3moe", {"num_local_experts": None, "num_experts": 6, "shared_expert_intermediate_size": 0}),
        ("granitemoe", {"num_experts_per_tok": None, "attention_multiplier": 0.1, "sliding_window": 8}),
        ("qwen35", {"layer_types": None, "rope_parameters": tiny.rope(), "sliding_window": 8}),
        ("qwen35", {"rope_parameters": tiny.rope(), "partial_rotary_factor": 0.5}),
        ("qwen35", {"rope_parameters": YARN | {"partial_rotary_factor": 0.75}, "partial_rotary_factor": 0.5}),
        ("qwen35_uneven", {"rope_parameters": tiny.rope(partial_rotary_factor=1.0), "full_attention_interval": 3}),
        ("gemma3", {"attn_logit_softcapping": 1.0, "hidden_act": "silu"}),
    ],
    ids=str,
)
def test_a_config_means_what_it_does_to_transformers(name, change, tmp_path):
    folder = folder_with(change, name, tmp_path)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    assert error(lw.load(folder).logits(TOKENS), expected_logits(reference.requires_grad_(False))) < CLOSE


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("llama", {"model_type": "gpt2"}, "model_type 'gpt2'"),
        ("llama", {"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ("llama", {"is_causal": False}, "is_causal is False"),
        ("llama", {"per_layer_config": {"0": {"rms_norm_eps": 1.0}}}, "per_layer_config"),
        ("llama", {"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ("llama", {"rope_parameters": {"rope_type": "longrope"}}, "rope_type is 'longrope'"),
        ("llama", {"rope_parameters": {"type": "linear"}}, "lacks the setting factor"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ("llama", {"rope_parameters": 5}, "wrong type"),
        ("llama_tied", {"tie_word_embeddings": False}, "lacks the tensor 'lm_head.weight'"),
        ("qwen2", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("qwen35", {"layer_types": ["sliding_attention"] * 4}, "recurrent_layers is 'sliding_attention'"),
        ("qwen35", {"rope_parameters": tiny.rope(partial_rotary_factor=2.0)}, "dimension_count is 64"),
        ("qwen35", {"linear_value_head_dim": "16"}, "linear_value_head_dim is '16'"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"rope_parameters": {"sliding_attention": YARN}}, "sliding_attention.rope_type is 'yarn'"),
    ],
)
def test_a_folder_that_cannot_be_run_is_refused_by_name(name, change, message, tmp_path):
    with pytest.raises(lw.ModelFileError, match=message):
        lw.load(folder_with(change, name, tmp_path))


def test_an_adapter_is_not_overlooked(tmp_path, changed):
    expected = expected_logits(tiny.save_adapter("llama", tiny.save_folder("llama", tmp_path)))
    assert error(lw.load(tmp_path).logits(TOKENS), expected) < CLOSE
    with pytest.raises(lw.ModelFileError, match="it is an adapter"):
        lw.load(changed(metadata={"general.type": "adapter"}))


@pytest.mark.parametrize(("name", "settings"), tiny.HARMLESS, ids=str)
def test_what_llama_cpp_does_not_read_changes_nothing(name, settings, changed, tiny_file):
    model = lw.load(changed(settings, name=name))
    assert np.array_equal(model.logits(TOKENS), lw.load(tiny_file(name)).logits(TOKENS))


@pytest.mark.parametrize(("name", "settings"), tiny.UNSUPPORTED, ids=str)
def test_what_llama_cpp_reads_and_lanewise_lacks_is_refused_by_name(name, settings, changed):
    with pytest.raises(lw.ModelFileError, match=f"{next(iter(settings))} is"):
        lw.load(changed(settings, name=name))


def test_an_older_pickle_loses_its_wrong_yarn_magnitude(tiny_file):
    model = lw.load(tiny_file("qwen2"))
    saved, again = model.__getstate__(), pickle.loads(pickle.dumps(model))
    saved["settings"]["rope.scaling.yarn_attn_factor"] = 0.878
    again.__setstate__(saved)
    assert np.array_equal(again.logits(TOKENS), model.logits(TOKENS))


@pytest.mark.parametrize(("usual", "ollamas"), tiny.OLLAMA_GEMMAS)
def test_ollamas_gemma(usual, ollamas, changed):
    expected = lw.load(changed(usual, name="gemma3")).logits(TOKENS)
    assert np.array_equal(lw.load(changed(ollamas, tiny.VISION_TOWER, "gemma3")).logits(TOKENS), expected)


def test_yarn_gives_its_longer_context(tmp_path, changed):
    folder = folder_with({"max_position_embeddings": 128}, "qwen2", tmp_path)
    for source in folder, changed({"context_length": 160}, name="qwen2"):
        assert lw.load(source).context == 4 * 128
    assert lw.load(changed({"context_length": 1000}, name="qwen2")).context == 1000
    assert lw.load(changed(name="linear_rope")).context == 512


def test_each_bias_is_optional(changed):
    zeros = np.zeros_like(tiny.gguf_parts("llama_biased")[2]["blk.0.ffn_gate.bias"])
    expected = lw.load(changed(tensors={"blk.0.ffn_gate.bias": zeros}, name="llama_biased")).logits(TOKENS)
    model = lw.load(changed(tensors={"blk.0.ffn_gate.bias": None}, name="llama_biased"), target="portable")
    assert np.array_equal(model.logits(TOKENS), expected)


def test_a_causal_model_that_pools_still_gives_its_logits(changed, tiny_file):
    expected = lw.load(tiny_file("qwen3")).logits(TOKENS)
    last, mean = (lw.load(changed({"pooling_type": kind}, name="qwen3")) for kind in (3, 1))
    assert last.embed(["Hello world"]).shape == (1, 64)
    assert np.array_equal(last.logits(TOKENS), expected) and np.array_equal(mean.logits(TOKENS), expected)
    with pytest.raises(ValueError, match="pooling_type"):
        mean.embed(["Hello world"])


def test_suppressed_tokens_are_never_generated(changed, tiny_file, tmp_path):
    (usual,) = lw.load(tiny_file("llama")).generate("Hello", max_tokens=1).tokens
    (tiny.save_folder("llama", tmp_path) / "generation_config.json").write_text(f'{{"suppress_tokens": [{usual}]}}')
    for model in lw.load(tmp_path), lw.load(changed(metadata={"tokenizer.ggml.suppress_tokens": [usual]})):
        assert model.generate("Hello", max_tokens=1).tokens != [usual]
        assert model.generate("Hello", max_tokens=1, logit_bias={usual: 0}).tokens == [usual]
