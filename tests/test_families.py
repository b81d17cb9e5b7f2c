"""What is particular to some families of attention-only models, and the forms that their files come in."""

import copy
import json
import pickle

import gguf
import numpy as np
import pytest
import tiny
import torch
from safetensors.numpy import load_file, save_file
from test_architectures import CLOSE, TOKENS, error, expected_logits
from test_settings import folder_with

import lanewise as lw
from lanewise.engine.loading import budget
from lanewise.engine.models.deepseek2 import DEEPSEEK2
from lanewise.runtime import plan

LONG = np.random.default_rng(1).integers(0, 301, 400)
NEW_KERNELS = ["gemma2", "gemma4", "gemma4moe", "gpt_oss", "ministral3", "deepseek_v3"]


def rewrite(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: values.copy() for name, values in load_file(path).items()}
    change(tensors)
    path.unlink()
    save_file(tensors, path)
    return folder


@pytest.mark.parametrize("name", NEW_KERNELS)
def test_the_same_bits_on_any_target_in_any_pieces_and_from_a_pickle(name, target, tmp_path, monkeypatch):
    """Small pieces on many threads split the context into its segments."""
    model = lw.load(tiny.save_folder(name, tmp_path), threads=1, quantize="Q8_0")
    expected, saved = model.logits(LONG), pickle.dumps(model)
    assert np.array_equal(pickle.loads(saved).logits(LONG), expected)
    monkeypatch.setattr(plan, "WORK_FOR_A_THREAD", 1)
    monkeypatch.setattr(budget, "pass_size", lambda *_: 23)
    other = lw.load(tmp_path, threads=5, quantize="Q8_0", target=target, layout="mapped")
    assert np.array_equal(other.logits(LONG), expected)


def test_phi3_takes_its_long_factors_only_for_a_long_context(tmp_path):
    folder, reference = tiny.save_folder("phi3_long", tmp_path), tiny.reference("phi3_long")
    assert lw.load(folder).context == 256
    expected = copy.deepcopy(reference)(torch.tensor(LONG)[None]).logits[0]
    long = lw.load(folder, context=1024)
    assert error(long.logits(LONG), expected) < CLOSE
    assert np.array_equal(long.logits(LONG[:50]), long.logits(LONG)[:50])
    assert np.array_equal(pickle.loads(pickle.dumps(long)).logits(LONG), long.logits(LONG))


def test_gpt_oss_in_mxfp4(tmp_path, rng):
    """As published: neighbours share a byte, the first in its low half."""
    values = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
    reference = copy.deepcopy(tiny.reference("gpt_oss"))

    def quantise(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, cols, rows = tensors.pop(name).shape
            codes = rng.integers(0, 16, (experts, rows, cols // 32, 32), np.uint8)
            scales = rng.integers(121, 124, codes.shape[:-1], np.uint8)
            tensors |= {f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{name}_scales": scales}
            weights = (values[codes] * 2.0 ** (scales[..., None] - 127.0)).reshape(experts, rows, cols)
            reference.get_parameter(name).copy_(torch.from_numpy(weights).mT)

    folder_with({"quantization_config": {"quant_method": "mxfp4"}}, "gpt_oss", tmp_path)
    model = lw.load(rewrite(tmp_path, quantise))
    errors = [error(*pair) for pair in zip(model.logits(TOKENS), expected_logits(reference), strict=True)]
    assert "MXFP4" in repr(model) and np.median(errors) < 0.02  # activations are rounded to int8


def test_gemma4_as_it_is_published(tmp_path):
    """In a wrapper, with the older names for its heads, and with keys that its last blocks do not use."""
    expected = lw.load(tiny.save_folder("gemma4", tmp_path)).logits(TOKENS)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["per_layer_config"]
    text = config | {"global_head_dim": 32, "use_bidirectional_attention": "vision"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma4", "text_config": text}))
    others = "model.language_model.layers.3.self_attn.k_proj.weight", "model.audio_tower.a", "model.embed_vision.b"
    rewrite(tmp_path, lambda tensors: tensors.update(dict.fromkeys(others, np.ones(8, np.float32))))
    assert np.array_equal(lw.load(tmp_path).logits(TOKENS), expected)


def test_mistral3_is_what_it_wraps(tmp_path):
    for name in "mistral", "ministral3":
        expected = lw.load(folder := tiny.save_folder(name, tmp_path / name)).logits(TOKENS)
        config = {"model_type": "mistral3", "text_config": json.loads((folder / "config.json").read_text())}
        (folder / "config.json").write_text(json.dumps(config))
        assert np.array_equal(lw.load(folder).logits(TOKENS), expected)
    (folder / "config.json").write_text(json.dumps(config | {"text_config": {"model_type": "mistral4"}}))
    with pytest.raises(lw.ModelFileError, match="'mistral4'"):
        lw.load(folder)


def test_ollamas_names_for_ministrals_settings(tmp_path):
    stretch = {"rope.scaling.type": "yarn", "rope.scaling.factor": 16.0, "rope.scaling.original_context_length": 32}
    usual = {
        "rope.scaling.yarn_log_multiplier": 1.0,
        "rope.scaling.yarn_beta_fast": 4.0,
        "attention.temperature_scale": 0.1,
    }
    ollamas = {"rope.scaling.mscale_all_dim": 1.0, "rope.scaling.beta_fast": 4.0, "rope.scaling_beta": 0.1}
    _, metadata, tensors = tiny.gguf_parts("llama")

    def logits(settings):
        own = {key.replace("llama.", "mistral3."): value for key, value in metadata.items()}
        own |= {f"mistral3.{key}": value for key, value in (stretch | settings).items()}
        return lw.load(tiny.write_gguf(tmp_path / "m.gguf", "mistral3", own, tensors)).logits(TOKENS).tobytes()

    assert logits(ollamas) == logits(usual) != logits({})


def test_a_latent_is_cached_once(tmp_path):
    rewrite(
        tiny.save_folder("deepseek_v3", tmp_path), lambda t: t.update({"model.layers.3.enorm.weight": np.ones(8, "f")})
    )
    (group,) = lw.load(tmp_path)._graph.layout.groups
    assert group.page_size == 3 * 64 * (32 + 8) * 2


def test_a_bad_latent_spoils_only_those_that_see_it(tmp_path):
    def spoil(tensors):
        tensors["model.embed_tokens.weight"][7] = np.nan

    logits = lw.load(rewrite(tiny.save_folder("deepseek_v2", tmp_path), spoil)).logits([*range(10, 20), 7, 20])
    assert np.isfinite(logits[:10]).all() and np.isnan(logits[10:]).all()


def test_a_gguf_from_before_latents_were_cached(tmp_path):
    """Its keys and values are one matrix, which may be quantised."""
    saved = lw.load(tiny.save_folder("deepseek_v2", tmp_path))._contents.save()
    settings = {key.removesuffix("_mla"): value for key, value in saved["settings"].items()}
    metadata = {f"{DEEPSEEK2.name}.{key}": value for key, value in settings.items()}
    tensors = {name: raw.view(np.float32).reshape(shape) for name, (_, shape, raw) in saved["tensors"].items()}
    reference = copy.deepcopy(tiny.reference("deepseek_v2"))
    for index, layer in enumerate(reference.model.layers):
        del tensors[f"blk.{index}.attn_k_b.weight"], tensors[f"blk.{index}.attn_v_b.weight"]
        kind, weight = gguf.GGMLQuantizationType.Q8_0, layer.self_attn.kv_b_proj.weight
        tensors[f"blk.{index}.attn_kv_b.weight"] = (raw := gguf.quantize(weight.numpy(), kind)), "Q8_0"
        weight.copy_(torch.from_numpy(gguf.dequantize(raw, kind)))
    logits = lw.load(tiny.write_gguf(tmp_path / "old.gguf", DEEPSEEK2.name, metadata, tensors)).logits(TOKENS)
    assert np.median([error(*pair) for pair in zip(logits, expected_logits(reference), strict=True)]) < 0.02


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gemma4", {"num_kv_shared_layers": 3}, "no block of its own kind"),
        ("gemma4", {"per_layer_config": {"0": {"head_dim": 8}}}, "per_layer_config"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("gpt_oss", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("phi3_long", {"rope_parameters": tiny.rope("longrope", short_factor=[1.0], long_factor="x")}, "long_factor"),
        ("smollm3", {"use_sliding_window": True}, "use_sliding_window"),
        ("smollm3", {"no_rope_layers": [1]}, "rope_pattern"),
        ("deepseek_v2", {"topk_method": "noaux_tc"}, "topk_method"),
        ("deepseek_v3", {"n_group": 5}, "does not divide"),
        ("deepseek_v3", {"num_experts_per_tok": 9}, "expert_used_count"),
        ("deepseek_v3", {"kv_lora_rank": 1024}, "kv_lora_rank is 1024"),
    ],
    ids=str,
)
def test_settings_that_cannot_be_honoured_are_refused(name, change, message, tmp_path):
    with pytest.raises(lw.ModelFileError, match=message):
        lw.load(folder_with(change, name, tmp_path))
