"""LoRA adapters, against PEFT."""

import json
import pickle

import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file, save_file
from test_architectures import CLOSE, TOKENS, error, expected_logits

import lanewise as lw

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"target_modules": ["q_proj", "up_proj", "lm_head"], "use_rslora": True}),
        ("llama_tied", {"rank_pattern": {"v_proj": 7}, "alpha_pattern": {"1.self_attn.q_proj": 1}}),
        ("qwen2", {}),
        ("qwen35", {}),
        ("granite", {"target_modules": ATTENTION}),
        ("granite4", {"target_modules": [*ATTENTION, "in_proj", "input_linear", "output_linear"]}),
        ("phi3", {}),
        ("gemma4", {}),
    ],
    ids=str,
)
def test_it_matches_peft_on_a_folder_and_on_a_gguf(name, settings, tiny_file, tmp_path):
    expected = expected_logits(tiny.save_adapter(name, tmp_path / "adapter", **settings)).numpy()
    assert error(expected, expected_logits(tiny.reference(name))) > 0.1
    for source in [tiny.save_folder(name, tmp_path / "model")] + ([tiny_file(name)] if name in tiny.IN_GGUF else []):
        assert error(lw.load(source, adapter=tmp_path / "adapter").logits(TOKENS), expected) < 2 * CLOSE


def gguf_adapter(name, folder, rng, architecture=None):
    """For every matrix in a block. Returns its file, and one of the model with it merged in."""
    own, metadata, tensors = tiny.gguf_parts(name)
    terms = {}
    for key, values in tensors.items():
        if key.startswith("blk.") and values.ndim > 1:
            *experts, rows, cols = values.shape
            a = terms[f"{key}.lora_a"] = rng.standard_normal((*experts, 3, cols), np.float32) / 16
            b = terms[f"{key}.lora_b"] = rng.standard_normal((*experts, rows, 3), np.float32) / 16
            values += 2 * b @ a
    about = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 6.0}
    adapter = tiny.write_gguf(folder / "adapter.gguf", architecture or own, about, terms)
    return adapter, tiny.write_gguf(folder / "merged.gguf", own, metadata, tensors)


@pytest.mark.parametrize("name", ["llama_biased", "mixtral"])
def test_a_gguf_adapter_is_as_if_merged(name, tiny_file, tmp_path, rng):
    adapter, merged = gguf_adapter(name, tmp_path, rng)
    expected = lw.load(merged).logits(TOKENS)
    assert error(lw.load(tiny_file(name)).logits(TOKENS), expected) > 0.1
    for source in tiny_file(name), tiny.save_folder(name, tmp_path / "model"):
        assert error(lw.load(source, adapter=adapter).logits(TOKENS), expected) < CLOSE


def test_quantised_weights_stay_so_and_keep_the_contract(tiny_file, tmp_path, rng, target):
    (adapter, merged), source = gguf_adapter("qwen3moe", tmp_path, rng), tiny_file("qwen3moe", "Q8_0")
    model = lw.load(source, adapter=adapter)
    logits = model.logits(TOKENS)
    assert "Q8_0" in repr(model) and model.nbytes < 0.6 * lw.load(merged).nbytes
    assert np.array_equal(lw.load(source, 1, adapter=adapter, target=target).logits(TOKENS[:3]), logits[:3])
    adapter.unlink()
    assert np.array_equal(pickle.loads(pickle.dumps(model)).logits(TOKENS), logits)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"alora_invocation_tokens": [1]}, "alora"),
        ({"lora_alpha": "much"}, "lora_alpha"),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
    ],
    ids=str,
)
def test_other_kinds_are_refused(change, message, tiny_file, tmp_path):
    tiny.save_adapter("llama", tmp_path)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(lw.ModelFileError, match=message):
        lw.load(tiny_file("llama"), adapter=tmp_path)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("qwen2", {}, "for another model"),
        ("llama", {"modules_to_save": ["lm_head"]}, "lm_head.weight"),
        ("llama", {"target_modules": ["embed_tokens"]}, "embed_tokens"),
    ],
    ids=str,
)
def test_one_that_does_not_fit_is_refused(name, settings, message, tiny_file, tmp_path):
    tiny.save_adapter(name, tmp_path, **settings)
    with pytest.raises(lw.ModelFileError, match=message):
        lw.load(tiny_file("llama"), adapter=tmp_path)


def test_other_files_are_refused(tiny_file, tmp_path, rng):
    source, weights = tiny_file("llama"), tmp_path / "half/adapter_model.safetensors"
    tiny.save_adapter("llama", weights.parent)
    kept = {name: values.copy() for name, values in load_file(weights).items() if "lora_A" in name}
    weights.unlink()
    save_file(kept, weights)
    for adapter, message in (
        (weights.parent, "only one of the two"),
        (source, "adapter.type"),
        (gguf_adapter("llama", tmp_path, rng, "qwen2")[0], "it is for 'qwen2'"),
        (tiny.save_folder("llama", tmp_path / "model"), "not an adapter"),
    ):
        with pytest.raises(lw.ModelFileError, match=message):
            lw.load(source, adapter=adapter)


def test_commands_apply_it_and_a_job_does_not_resume_without_it(run, tiny_file, tmp_path):
    source, adapter, prompts = tiny_file("llama"), tmp_path / "adapter", tmp_path / "prompts.jsonl"
    tiny.save_adapter("llama", adapter)
    prompts.write_text('{"prompt": "Hello"}\n')
    command = "batch", source, prompts, "--output", tmp_path / "out.jsonl", "--raw", "--max-tokens", 8
    assert run(*command, "--adapter", adapter)[0] == 0
    texts = [lw.load(source, adapter=each).generate("Hello", max_tokens=8).text for each in (adapter, None)]
    assert json.loads((tmp_path / "out.jsonl").read_text("utf-8"))["text"] == texts[0] != texts[1]
    assert "other options" in run(*command)[0]
