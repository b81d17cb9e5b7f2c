import copy
import ctypes
import gc
import io
import pickle
import re
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import transformers
from torch import nn

import lanewise as lw
from lanewise.integrations.torch import team
from lanewise.runtime import dispatch
from lanewise.runtime.pool import POOL
from lanewise.torch import Embedding, Experts, Linear, from_gguf, quantize_

ROOT = Path(__file__).parents[1]
IDS = torch.arange(3, 283, 7)[None]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def matrix(*shape, format="Q8_0"):
    return lw.quantize(torch.randn(shape).numpy() / shape[-1] ** 0.5, format)


def error(found, expected):
    return float((found.float() - expected).norm() / expected.norm())


def float_count(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.fixture
def layer():
    return Linear(matrix(40, 256, format="Q4_K"), torch.randn(40))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 70)])
def test_linear_gives_the_bits_of_the_numpy_function(layer, dtype, shape):
    x = torch.randn(*shape, 512).to(dtype)[..., ::2]
    expected = (torch.from_numpy(lw.linear(x.float().numpy(), layer.matrix)) + layer.bias).to(dtype)
    assert layer(x).dtype == dtype and torch.equal(layer(x), expected)
    assert torch.equal(layer(x.requires_grad_()), expected)


def test_bad_arguments_are_named(layer):
    stack = matrix(2, 32, 64)
    for kind, words, call in [
        (ValueError, "256 columns", lambda: layer(torch.zeros(2, 255))),
        (TypeError, "float64", lambda: layer(torch.zeros(256, dtype=torch.float64))),
        (TypeError, "lanewise.Matrix", lambda: Linear(torch.zeros(4, 32))),
        (ValueError, "stack", lambda: Linear(stack)),
        (ValueError, "40 rows", lambda: Linear(layer.matrix, torch.zeros(1))),
        (ValueError, "precision", lambda: Linear(layer.matrix, precision="half")),
        (IndexError, "-1 is outside", lambda: Embedding(layer.matrix)(torch.tensor([-1]))),
        (ValueError, "rows, hidden", lambda: Experts(stack, stack, stack)),
        (ValueError, "cannot quantise", lambda: quantize_(nn.Sequential(), "IQ3_S")),
        (ValueError, "lone layer", lambda: quantize_(nn.Linear(32, 32))),
        (ValueError, "no such module", lambda: quantize_(nn.Sequential(), skip=["head"])),
    ]:
        with pytest.raises(kind, match=words):
            call()


def test_gradients_are_those_of_the_dequantised_layer(layer):
    x, slope = torch.randn(2, 3, 256, requires_grad=True), torch.randn(2, 3, 40)
    layer.bias.requires_grad_()
    layer(x).backward(slope)
    torch.testing.assert_close(x.grad, slope @ torch.from_numpy(layer.matrix.dequantize()))
    torch.testing.assert_close(layer.bias.grad, slope.sum((0, 1)))
    assert layer(x.detach()).requires_grad
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        layer(x)


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")  # from opcheck's own copies
def test_the_operator_is_registered_properly(layer):
    x = torch.randn(3, 256, requires_grad=True)
    torch.library.opcheck(torch.ops.lanewise.linear, (x, layer.packed["weight"].handle, layer.bias, 40, None))


def test_one_compiled_graph_serves_layers_of_one_shape(layer):
    graphs, other = [], Linear(matrix(40, 256), torch.randn(40))
    apply = torch.compile(lambda f, x: f(x), fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    x = torch.randn(3, 256)
    assert torch.equal(apply(layer, x), layer(x)) and torch.equal(apply(other, x), other(x))
    assert len(graphs) == 1 and "lanewise.linear" in graphs[0].code


def test_an_exported_graph_follows_its_input_and_needs_its_module():
    layer, x = Linear(matrix(8, 32)), torch.randn(3, 32)
    program = torch.export.export(layer, (torch.zeros(3, 32),)).module()
    assert torch.equal(program(x), layer(x))
    with pytest.raises(RuntimeError, match="weights are gone"):
        torch.ops.lanewise.linear(x, torch.tensor(1), None, 8, None)


def test_copies_hold_ggufs_bytes_and_outlive_the_original():
    layer, x = Linear(matrix(40, 256, format="Q4_K"), torch.randn(40)), torch.randn(3, 256, requires_grad=True)
    expected, loaded, file = layer(x).detach(), Linear(matrix(40, 256), torch.zeros(40)), io.BytesIO()
    assert np.array_equal(layer.state_dict()["weight"], layer.matrix.to_bytes())
    assert layer.matrix.to_bytes().tobytes() in pickle.dumps(layer)
    torch.save(layer.state_dict(), file)
    loaded(x)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    copies = [loaded, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    del layer
    gc.collect()
    assert all(torch.equal(each(x), expected) for each in copies)


def test_a_wrong_state_dict_is_refused(layer):
    with pytest.raises(RuntimeError, match=r"shape \(41, 256\)"):
        layer.load_state_dict(Linear(matrix(41, 256)).state_dict(), strict=False)
    with pytest.raises(RuntimeError, match="load floats before"):
        layer.load_state_dict(nn.Linear(256, 40).state_dict(), strict=False)


def test_weight_can_be_read_but_not_written(layer):
    assert torch.equal(layer.weight + 0, torch.from_numpy(layer.matrix.dequantize()))
    assert layer.half().weight.dtype == torch.float16
    for write in lambda w: w.zero_(), lambda w: w.data.mul_(2), lambda w: w[0].zero_(), lambda w: w.T.add_(1):
        with pytest.raises(RuntimeError, match="in place"):
            write(layer.weight)


def test_experts_give_the_bits_of_moe_and_no_gradient():
    stacks = matrix(4, 32, 64), matrix(4, 32, 64), matrix(4, 64, 32)
    experts, x, chosen, shares = Experts(*stacks), torch.randn(5, 64), torch.randint(4, (5, 2)), torch.rand(5, 2)
    assert np.array_equal(experts(x, chosen, shares), lw.moe(x, *stacks, chosen, shares))
    with pytest.raises(ValueError, match="outside a stack of 4"):
        experts(x, chosen + 4, shares)
    with pytest.raises(NotImplementedError, match="no gradient"):
        experts(x.requires_grad_(), chosen, shares).sum().backward()


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("has_openmp", [True, False])
def test_any_threads_give_the_same_bits(monkeypatch, threads, has_openmp):
    layer, x, before = Linear(matrix(2048, 1024)), torch.randn(9, 1024), torch.get_num_threads()
    expected = torch.from_numpy(lw.linear(x, layer.matrix))
    if not has_openmp:
        monkeypatch.setattr(team, "_find_team", lambda: None)
    torch.set_num_threads(threads)
    try:
        with ThreadPoolExecutor(3) as callers:
            assert all(torch.equal(y, expected) for y in callers.map(layer, [x] * 12))
        assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere PyTorch's OpenMP may lack GNU's entry point")
def test_work_goes_to_pytorchs_threads_and_not_to_our_pool(monkeypatch):
    layer, x = Linear(matrix(2048, 1024)), torch.randn(9, 1024)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    POOL.grow(2)
    steps = [ctypes.c_int64.from_address(pool.address + dispatch.STEP) for pool in (POOL, team._find_team().pool)]
    steps[0].value = steps[1].value = 0
    layer(x)
    assert not steps[0].value and steps[1].value


@pytest.mark.parametrize("name", tiny.IN_GGUF)
def test_a_float_file_gives_the_original_model(tiny_file, name):
    model, reference = from_gguf(tiny_file(name)), tiny.reference(name)
    assert type(model) is type(reference)
    assert error(model(IDS).logits, reference(IDS).logits) < 1e-4


@pytest.mark.parametrize("name", ["llama_tied", "qwen3", "qwen3moe"])
def test_a_quantised_file_stays_packed_and_generates(tiny_file, name):
    path = tiny_file(name, "Q8_0")
    model = from_gguf(path)
    assert float_count(model) < float_count(tiny.reference(name)) / 50
    assert error(model(IDS).logits[0], torch.from_numpy(lw.load(path).logits(IDS[0].tolist()))) < 0.06
    tokens = model.generate(IDS, max_new_tokens=6, do_sample=False)
    assert torch.equal(tokens[0, IDS.shape[1] :], model(tokens).logits[0, IDS.shape[1] - 1 : -1].argmax(-1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(tiny_file, dtype):
    logits = from_gguf(tiny_file("llama3_rope"), dtype)(IDS).logits
    assert logits.dtype == dtype and error(logits, tiny.reference("llama3_rope")(IDS).logits) < 0.05


def test_fused_modules_keep_hooks_and_gradients(tiny_file):
    model, seen = from_gguf(tiny_file("qwen3")), []
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, __, y: seen.append(y.shape))
    model(IDS)
    assert seen == [(*IDS.shape, 96)]
    x = torch.randn(1, 5, 64, requires_grad=True)
    found, expected = (
        torch.autograd.grad(each(inputs_embeds=x).logits.square().sum(), x)[0]
        for each in (model, tiny.reference("qwen3"))
    )
    assert error(found, expected) < 1e-4


def test_a_whole_model_compiles(tiny_file):
    model = from_gguf(tiny_file("qwen3moe", "Q8_0"))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert error(compiled(IDS, use_cache=False).logits, model(IDS).logits) < 0.02


def test_tied_embeddings_stay_one_matrix(tiny_file, tmp_path):
    model = from_gguf(tiny_file("llama_tied", "Q8_0"))
    loaded, state = from_gguf(tiny_file("llama_tied")), model.state_dict()
    assert state["lm_head.weight"] is state["model.embed_tokens.weight"]
    loaded.load_state_dict(state)
    model.tie_weights()
    for each in model, loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert each.lm_head.matrix is each.model.embed_tokens.matrix
        assert torch.equal(each(IDS).logits, model(IDS).logits)
    with pytest.raises(NotImplementedError, match=r"torch\.save"):
        model.save_pretrained(tmp_path)


def test_shards_and_companion_scales(tmp_path):
    architecture, metadata, tensors = tiny.gguf_parts("mixtral")
    for name in "token_embd", "output", "blk.0.attn_q", "blk.1.ffn_gate_exps", "blk.1.ffn_down_exps":
        weight = tensors[f"{name}.weight"]
        scales = tensors[f"{name}.scale"] = np.arange(2, 2 + (len(weight) if weight.ndim == 3 else 1), dtype=np.float32)
        weight /= scales.reshape(-1, *[1] * (weight.ndim - 1))
    model = from_gguf(tiny.write_gguf(tmp_path / "m.gguf", architecture, metadata, tensors, split_max_tensors=7))
    model.load_state_dict(model.state_dict())
    assert error(copy.deepcopy(model)(IDS).logits, tiny.reference("mixtral")(IDS).logits) < 1e-4


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"blk.0.attn_norm.scale": np.ones(1, np.float32)}, "no place for its tensor 'blk.0.attn_norm.scale'"),
        ({"blk.1.ffn_up.weight": None}, "no tensor for the model's model.layers.1.mlp.up_proj"),
        ({"blk.1.ffn_up.weight": np.ones((64, 96), np.float32)}, "'blk.1.ffn_up.weight' has shape"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, change, words):
    architecture, metadata, tensors = tiny.gguf_parts("qwen3")
    tensors = {name: tensor for name, tensor in (tensors | change).items() if tensor is not None}
    with pytest.raises(lw.ModelFileError, match=words):
        from_gguf(tiny.write_gguf(tmp_path / "m.gguf", architecture, metadata, tensors))


@pytest.mark.parametrize(("name", "settings"), tiny.HARMLESS, ids=str)
def test_what_llama_cpp_does_not_read_changes_nothing(changed, name, settings):
    assert error(from_gguf(changed(settings, name=name))(IDS).logits, tiny.reference(name)(IDS).logits) < 1e-4


@pytest.mark.parametrize(("name", "settings"), tiny.UNSUPPORTED, ids=str)
def test_what_llama_cpp_reads_and_transformers_lacks_is_refused_by_name(changed, name, settings):
    with pytest.raises(lw.ModelFileError, match=f"{next(iter(settings))} is"):
        from_gguf(changed(settings, name=name))


@pytest.mark.parametrize(
    ("name", "settings", "tensors"),
    [
        *(("gemma3", ollamas, tiny.VISION_TOWER) for _, ollamas in tiny.OLLAMA_GEMMAS),
        ("gemma3", {"attention.sliding_window_pattern": [True, False] * 3}, {}),
        ("gemma3", {"attention.sliding_window": None}, {}),
        ("qwen2", {"context_length": 128, "rope.scaling.original_context_length": None}, {}),
        ("qwen2", {"rope.scaling.attn_factor": 0.7, "rope.scaling.yarn_truncate": False}, {}),
    ],
)
def test_a_file_means_what_it_does_to_the_engine(changed, name, settings, tensors):
    path = changed(settings, tensors, name)
    model, engine = from_gguf(path), lw.load(path)
    assert model.config.max_position_embeddings == engine.context
    assert error(model(IDS).logits[0], torch.from_numpy(engine.logits(IDS[0].tolist()))) < 1.5e-3


def test_an_id_past_the_vocabulary_is_left_out(changed):
    ids = {f"tokenizer.ggml.{role}_token_id": len(tiny.TOKENS) for role in ("eos", "padding")}
    config = from_gguf(changed(metadata=ids)).config
    assert (config.bos_token_id, config.eos_token_id, config.pad_token_id) == (tiny.BOS, None, None)


def test_an_unknown_architecture_is_named(tmp_path):
    with pytest.raises(lw.ModelFileError, match="architecture novel"):
        from_gguf(tiny.write_gguf(tmp_path / "m.gguf", "novel", *tiny.gguf_parts("qwen3")[1:]))


SIZES = {
    "block_count": 2,
    "context_length": 64,
    "embedding_length": 64,
    "feed_forward_length": 256,
    "attention.head_count": 4,
    "attention.head_count_kv": 4,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "attention.layer_norm_epsilon": 1e-5,
}
VOCABULARY = {"token_embd.weight": (len(tiny.TOKENS), 64)}


def each_block(shapes, blocks=(0, 1)):
    return {f"blk.{block}.{name}": shape for block in blocks for name, shape in shapes.items()}


def weights(**shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def with_biases(shapes):
    return shapes | {name.replace("weight", "bias"): shape[:1] for name, shape in shapes.items()}


FUSED_BLOCKS = with_biases(
    weights(output_norm=(64,))
    | each_block(weights(attn_norm=(64,), attn_qkv=(192, 64), attn_output=(64, 64)))
    | each_block(weights(ffn_norm=(64,), ffn_up=(256, 64), ffn_down=(64, 256)))
)
OTHERS = {
    "gpt2": ({}, FUSED_BLOCKS | weights(position_embd=(64, 64))),
    "bloom": ({}, FUSED_BLOCKS | with_biases(weights(token_embd_norm=(64,)))),
    "mamba": (
        {"ssm.conv_kernel": 4, "ssm.state_size": 8, "ssm.time_step_rank": 32, "ssm.inner_size": 128},
        weights(output_norm=(64,))
        | each_block(weights(attn_norm=(64,), ssm_in=(256, 64), ssm_x=(48, 128), ssm_out=(64, 128)))
        | each_block(
            with_biases(weights(ssm_conv1d=(128, 4), ssm_dt=(128, 32))) | {"ssm_a": (128, 8), "ssm_d": (128,)}
        ),
    ),
    "qwen35moe": (
        {"attention.key_length": 16, "full_attention_interval": 2, "rope.freq_base": 1e4, "rope.dimension_count": 8}
        | {"rope.dimension_sections": [2, 1, 1, 0], "ssm.conv_kernel": 4, "ssm.state_size": 16, "ssm.group_count": 2}
        | {"ssm.time_step_rank": 6, "ssm.inner_size": 96, "expert_count": 4, "expert_used_count": 2}
        | {"expert_feed_forward_length": 32, "expert_shared_feed_forward_length": 32},
        weights(output_norm=(64,))
        | each_block(
            weights(attn_norm=(64,), post_attention_norm=(64,), ffn_gate_inp=(4, 64), ffn_gate_inp_shexp=(64,))
        )
        | each_block(weights(ffn_gate_exps=(4, 32, 64), ffn_up_exps=(4, 32, 64), ffn_down_exps=(4, 64, 32)))
        | each_block(weights(ffn_gate_shexp=(32, 64), ffn_up_shexp=(32, 64), ffn_down_shexp=(64, 32)))
        | each_block(weights(attn_qkv=(160, 64), attn_gate=(96, 64), ssm_alpha=(6, 64), ssm_beta=(6, 64)), [0])
        | each_block(weights(ssm_conv1d=(160, 4), ssm_norm=(16,), ssm_out=(64, 96)), [0])
        | each_block({"ssm_a": (6,), "ssm_dt.bias": (6,)}, [0])
        | each_block(weights(attn_q=(128, 64), attn_k=(64, 64), attn_v=(64, 64), attn_output=(64, 64)), [1])
        | each_block(weights(attn_q_norm=(16,), attn_k_norm=(16,)), [1]),
    ),
}


def write_random(path, architecture, settings, shapes, rng):
    tensors = {name: rng.standard_normal(shape, np.float32) / 6 for name, shape in (VOCABULARY | shapes).items()}
    for name, values in tensors.items():
        values += name.endswith("norm.weight")
        values[...] = -abs(values) if name.endswith("ssm_a") else values
    metadata = {f"{architecture}.{key}": value for key, value in (SIZES | settings).items()}
    text = {key: value for key, value in tiny.gguf_parts("llama")[1].items() if key.startswith("tokenizer")}
    return tiny.write_gguf(path, architecture, metadata | text, tensors)


@pytest.mark.parametrize("architecture", OTHERS)
def test_other_architectures_match_transformers_own_loading(tmp_path, rng, architecture):
    path = write_random(tmp_path / "m.gguf", architecture, *OTHERS[architecture], rng)
    model = from_gguf(path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name, config=model.config)
    assert float_count(model) < float_count(theirs) / 10
    assert error(model(IDS).logits, theirs.requires_grad_(False)(IDS).logits) < 1e-4


@pytest.mark.parametrize("name", ["llama_tied", "gemma3", "qwen3moe", "granitemoe"])
def test_quantize_converts_a_loaded_model(name):
    reference = tiny.reference(name)
    model = quantize_(copy.deepcopy(reference), "Q8_0")
    assert float_count(model) < float_count(reference) / 50
    assert (model.lm_head.matrix is model.model.embed_tokens.matrix) == reference.config.tie_word_embeddings
    errors = (model(IDS).logits - (expected := reference(IDS).logits)).norm(dim=-1) / expected.norm(dim=-1)
    assert 0 < errors.median() < 0.05  # a close call between two experts may go the other way for a token


def test_quantize_chooses_formats_and_changes_nothing_after_an_error():
    model = nn.Sequential(
        nn.Embedding(9, 256), nn.Linear(256, 64), nn.Linear(64, 50), nn.Linear(50, 32), nn.Linear(32, 4)
    )
    model[4].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="4 has a weight that is not finite"):
        quantize_(model, "Q4_K")
    assert type(model[1]) is nn.Linear
    quantize_(model.bfloat16(), "Q4_K", skip=["4"])
    assert [each.matrix.format for each in model[:3]] == ["Q8_0", "Q4_K", "Q8_0"]
    assert type(model[3]) is type(model[4]) is nn.Linear
    assert model(torch.tensor([1])).dtype == torch.bfloat16


def test_the_example_runs_a_pipeline(tiny_file, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["pytorch.py", str(tiny_file("llama", "Q8_0")), "Hello world"])
    runpy.run_path(str(ROOT / "examples/pytorch.py"))
    assert re.match(r"Hello world.{8}", capsys.readouterr().out, re.DOTALL)


def test_the_manuals_examples_run(tiny_file, tmp_path, monkeypatch):
    (tmp_path / "model.gguf").write_bytes(tiny_file("llama", "Q8_0").read_bytes())
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/pytorch.md").read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})


def test_a_missing_extra_names_the_install_command(python):
    code = "import sys\nsys.modules['torch'] = None\ntry: import lanewise.torch\nexcept ImportError as e: print(e)"
    assert 'pip install ".[torch]"' in python(code)
