"""Conversion to GGUF: a file must run as its source does."""

import copy
import json
import tracemalloc

import gguf
import numpy as np
import peft
import pytest
import safetensors.numpy
import safetensors.torch
import test_encoder_tokenizers as encoder_tokenizers
import test_tokenizer_parts as tokenizer_parts
import tiny
import tiny_encoders
import tiny_prediction
import tokenizers
import torch
import transformers
from test_adapters import ATTENTION, gguf_adapter
from test_architectures import CLOSE, TOKENS, error, expected_logits
from writing import write

import lanewise as lw
from lanewise.conversion import Converted, convert, header
from lanewise.engine.loading.checkpoint import gguf_checkpoint
from lanewise.text import tokenizer_from_folder, tokenizer_from_gguf
from lanewise.text.backends import word_cutter
from lanewise.text.pretokenizers import PRETOKENIZERS

SAME = 5e-4  # sums in another order move a few of the float16 cache's roundings
TEXT = "Hello world, and the rest of the é12 system.\n\n  It is <|im_end|> testing!"
CHAT = [{"role": "user", "content": TEXT}]
YARN = tiny.VARIANTS["qwen2"]["rope_parameters"]
Type = gguf.GGUFValueType


def reloaded(source, parent, adapter=None, context=None, **options):
    return lw.load(write(convert(source, adapter, **options), parent / "converted.gguf"), context=context)


def update(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_bytes()) if path.exists() else {}) | changes))


@pytest.fixture
def llama(tmp_path):
    return tiny.save_folder("llama", tmp_path / "llama")


@pytest.mark.parametrize("name", [name for name in tiny.VARIANTS if name != "gemma3_scalar"])
def test_each_family_runs_as_its_folder_does(name, tmp_path):
    folder = tiny.save_folder(name, tmp_path)
    ours, theirs = reloaded(folder, tmp_path), lw.load(folder)
    assert error(ours.logits(TOKENS), theirs.logits(TOKENS)) < SAME
    assert (ours.context, ours.tokenizer.stops) == (theirs.context, theirs.tokenizer.stops)
    assert ours.tokenize(TEXT) == theirs.tokenize(TEXT)
    assert ours.tokenizer.encode_chat(CHAT) == theirs.tokenizer.encode_chat(CHAT)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma3_scalar", {"query_pre_attn_scalar": 32}),
        ("gpt_oss", {"rope_parameters": YARN}),
        ("granite4_attention", {"position_embedding_type": "nope"}),
        ("smollm3", {"no_rope_layers": None, "no_rope_layer_interval": 2}),
        ("ministral3", {"rope_parameters": YARN | {"mscale": 0.5, "mscale_all_dim": 0.8}}),
        ("phi3_long", {}),
    ],
    ids=str,
)
def test_settings_that_a_file_would_otherwise_imply(name, changes, tmp_path):
    update(tiny.save_folder(name, tmp_path) / "config.json", **changes)
    expected = lw.load(tmp_path, context=512).logits(TOKENS)
    assert error(reloaded(tmp_path, tmp_path, context=512).logits(TOKENS), expected) < SAME


@pytest.mark.parametrize(
    ("name", "changes", "setting"),
    [
        ("gemma3_scalar", {}, "query_pre_attn_scalar"),
        ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping"),
        ("qwen2", {"rope_parameters": YARN | {"attention_factor": 2.0}}, "attention_factor"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
        ("deepseek_v3", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 1.0}}, "mscale"),
        ("llama", {"intermediate_size": 64}, "shape"),
        ("llama", {"eos_token_id": [1, 2, 3]}, "eos_token_id"),
    ],
    ids=str,
)
def test_what_a_file_cannot_say_is_refused(name, changes, setting, tmp_path):
    update(tiny.save_folder(name, tmp_path) / "config.json", **changes)
    with pytest.raises(lw.ModelFileError, match=setting):
        convert(tmp_path)


@pytest.mark.parametrize("name", tiny_encoders.VARIANTS)
def test_each_encoder_runs_as_its_folder_does(name, tmp_path):
    folder = tiny_encoders.save_folder(name, tmp_path)
    if name == "bert_dense":
        with pytest.raises(lw.ModelFileError, match="activation_function"):
            convert(folder)
        update(folder / "2_Dense/config.json", activation_function="torch.nn.modules.linear.Identity")
    ours, theirs = reloaded(folder, tmp_path), lw.load(folder)
    assert error(tiny_encoders.results(name, ours), tiny_encoders.results(name, theirs)) < SAME
    assert (ours.context, ours.prompts) == (theirs.context, theirs.prompts)


@pytest.mark.parametrize("name", ["qwen35", "qwen35moe"])
def test_a_prediction_block_guesses_as_before(name, tmp_path):
    folder = tiny_prediction.add_block(tiny.save_folder(name, tmp_path), name)
    models = reloaded(folder, tmp_path), lw.load(folder)
    ours, theirs = (tiny_prediction.guesses_of(model, TOKENS[:20].tolist(), 8)[1] for model in models)
    assert ours and ours.keys() == theirs.keys()
    assert np.allclose(np.concatenate([*ours.values()]), np.concatenate([*theirs.values()]), atol=0.01)


def test_matrices_keep_their_format_and_the_rest_are_f32(tmp_path):
    converted = convert(tiny.save_folder("qwen35moe", tmp_path, torch.bfloat16))
    for name, tensor in converted.tensors.items():
        is_small = len(tensor.shape) == 1 or "conv1d" in name or "gate_inp" in name
        assert tensor.format == ("F32" if is_small else "BF16"), name
    path = write(converted, tmp_path / "converted.gguf")
    assert error(lw.load(path).logits(TOKENS), lw.load(tmp_path).logits(TOKENS)) < SAME
    assert converted.values == lw.open_gguf(path).metadata


@pytest.mark.parametrize("factor", [1, 2])
def test_gemma2_loses_its_output_matrix_only_if_that_is_a_copy(factor, tmp_path):
    path = tiny.save_folder("gemma2", tmp_path) / "model.safetensors"
    tensors = safetensors.numpy.load(path.read_bytes())
    safetensors.numpy.save_file(tensors | {"lm_head.weight": factor * tensors["model.embed_tokens.weight"]}, path)
    assert ("output.weight" in convert(tmp_path).tensors) == (factor != 1)


def test_mxfp4_experts_stay_so(tmp_path, rng):
    path = tiny.save_folder("gpt_oss", tmp_path) / "model.safetensors"
    tensors = safetensors.numpy.load(path.read_bytes())
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, cols, rows = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = rng.integers(0, 256, (experts, rows, cols // 32, 16), np.uint8)
        tensors[f"{name}_scales"] = rng.integers(121, 124, (experts, rows, cols // 32), np.uint8)
    safetensors.numpy.save_file(tensors, path)
    model = reloaded(tmp_path, tmp_path)
    assert "MXFP4" in repr(model) and error(model.logits(TOKENS), lw.load(tmp_path).logits(TOKENS)) < SAME


def test_no_matrix_is_made_until_it_is_asked_for(tmp_path):
    folder, adapter = tiny.save_folder("wide", tmp_path / "model"), tmp_path / "adapter"
    tiny.save_adapter("wide", adapter)
    convert(folder, adapter)  # for its imports
    tracemalloc.start()
    converted = convert(folder, adapter)
    gguf_checkpoint(folder, converted.values, converted.tensors)
    _, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert most < 0.1 * (folder / "model.safetensors").stat().st_size


def test_a_gguf_file_keeps_its_types_and_bytes_and_its_shards_are_joined(tmp_path):
    architecture, metadata, tensors = tiny.gguf_parts("mixtral")
    first = tiny.write_gguf(
        tmp_path / "in.gguf", architecture, metadata, tensors, lambda _: "Q8_0", split_max_tensors=9
    )
    joined = convert(first.with_name(first.name.replace("00001-of", "00002-of")))
    assert joined.values.keys() == {"general.architecture", *metadata}
    assert [*joined.tensors] == [*tensors]
    unusual = {
        "general.alignment": gguf.GGUFValue(64, Type.UINT32),
        "a.small": gguf.GGUFValue(-3, Type.INT8),
        "a.precise": gguf.GGUFValue(0.1, Type.FLOAT64),
        "a.empty": gguf.GGUFValue([], Type.ARRAY, Type.UINT16),
        "a.raw": gguf.GGUFValue(["\udcff", "é"], Type.ARRAY, Type.STRING),
    }
    stale = {"quantize.imatrix.file": gguf.GGUFValue("old", Type.STRING)}
    path = write(Converted(joined.metadata | unusual | stale, joined.tensors), tmp_path / "joined.gguf")
    assert convert(path).metadata == joined.metadata | unusual
    assert np.array_equal(reloaded(path, tmp_path).logits(TOKENS), lw.load(first).logits(TOKENS))


def test_the_header_is_that_of_the_gguf_package(tiny_file):
    path = tiny_file("qwen3moe", "Q8_0")
    converted, reader = convert(path), gguf.GGUFReader(path)
    start, offsets, size = header(converted.metadata, {n: (t.format, t.shape) for n, t in converted.tensors.items()})
    assert (start, size) == (path.read_bytes()[: reader.data_offset], path.stat().st_size)
    assert offsets == {tensor.name: tensor.data_offset for tensor in reader.tensors}
    with pytest.raises(ValueError, match="blocks of 256"):
        header({}, {"odd": ("Q4_K", (2, 96))})


def test_templates_sampling_and_stops_carry_over(llama):
    templates = {"default": tiny.TEMPLATE, "tool_use": "{{ tools | length }}", "short one": "{{ 1 }}"}
    update(llama / "tokenizer_config.json", chat_template=templates, add_bos_token=True)
    sampling = {"do_sample": True, "temperature": 1, "top_p": 0.9, "repetition_penalty": 1.1}
    update(llama / "generation_config.json", **sampling, eos_token_id=[7, 9], suppress_tokens=[5])
    converted = convert(llama)
    ours, theirs = tokenizer_from_gguf(converted.values), tokenizer_from_folder(llama)
    assert (ours.sampling, ours.stops, ours.suppressed) == (theirs.sampling, theirs.stops, [5])
    assert ours.encode_chat(CHAT, tools=[{}]) == theirs.encode_chat(CHAT, tools=[{}]) != ours.encode_chat(CHAT)
    assert converted.values["tokenizer.chat_templates"] == ["tool_use", "short_one"]
    types = [converted.metadata[f"general.sampling.{key}"].type for key in ("temp", "top_k")]
    assert types == [Type.FLOAT32, Type.INT32]


def test_a_template_and_a_pretokenizer_may_be_chosen(llama, tiny_file):
    for source in llama, tiny_file("llama"):
        values = convert(source, chat_template="{{ 12 }}", pretokenizer="qwen2").values
        assert (values["tokenizer.chat_template"], values["tokenizer.ggml.pre"]) == ("{{ 12 }}", "qwen2")
        for option in "chat_template", "pretokenizer":
            with pytest.raises(ValueError, match="unheard"):
                convert(source, **{option: "unheard-of"})


def test_a_folder_may_lack_a_tokenizer(tmp_path):
    tiny.reference("llama").save_pretrained(tmp_path)
    assert error(reloaded(tmp_path, tmp_path).logits(TOKENS), lw.load(tmp_path).logits(TOKENS)) < SAME
    with pytest.raises(ValueError, match="no use for chat_template"):
        convert(tmp_path, chat_template="chatml")


def edit_tokenizer(folder, **steps):
    tokenizer = tokenizers.Tokenizer.from_file(path := str(folder / "tokenizer.json"))
    for name, step in steps.items():
        setattr(tokenizer, name, step)
    tokenizer.save(path)


def test_each_pretokenizer_is_recognised(llama):
    model = tokenizers.Tokenizer.from_file(str(llama / "tokenizer.json")).model
    for family in set(PRETOKENIZERS.values()):
        model.ignore_merges = family.whole_words
        edit_tokenizer(llama, pre_tokenizer=word_cutter(family), model=model)
        assert PRETOKENIZERS[convert(llama).values["tokenizer.ggml.pre"]][:2] == family[:2]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ({"pre_tokenizer": tokenizers.pre_tokenizers.ByteLevel(use_regex=False)}, "--pretokenizer"),
        ({"normalizer": tokenizers.normalizers.NFKC()}, "a step that GGUF lacks"),
    ],
)
def test_a_tokenizer_that_a_file_cannot_describe_is_refused(steps, message, llama):
    edit_tokenizer(llama, **steps)
    with pytest.raises(lw.ModelFileError, match=message):
        convert(llama)


def test_a_vocabulary_that_is_larger_than_the_embeddings_is_refused(llama):
    vocabulary = {token: index for index, token in enumerate([*tiny.TOKENS, "spare"])}
    edit_tokenizer(llama, model=tokenizers.models.BPE(vocabulary, tiny.MERGES))
    with pytest.raises(lw.ModelFileError, match="only 301 rows"):
        convert(llama)


def saved(make):
    return lambda folder: make()[0].save_pretrained(folder)


def pieces(folder):
    tokenizer_parts.pieces(folder, tokenizer_class="LlamaTokenizer", add_bos_token=True)


def pieces_with_other_merges(folder):
    """transformers follows tokenizer.json, whatever the tokenizer.model beside it says."""
    pieces(folder)
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    whole = json.loads((folder / "tokenizer.json").read_bytes())
    update(folder / "tokenizer.json", model=whole["model"] | {"merges": whole["model"]["merges"][::-1]})


@pytest.mark.parametrize(
    ("name", "save", "kind"),
    [
        ("llama", pieces, "llama"),
        ("llama", pieces_with_other_merges, "llama"),
        ("gemma3", saved(encoder_tokenizers.gemma4), "llama"),
        ("gemma4_unified", saved(encoder_tokenizers.gemma4), "gemma4"),
        ("llama", tokenizer_parts.byte_level, "gpt2"),
        ("llama", saved(encoder_tokenizers.roberta), "gpt2"),
        ("llama", saved(encoder_tokenizers.bert), "bert"),
        ("llama", saved(encoder_tokenizers.cased_bert), "bert"),
        ("llama", saved(encoder_tokenizers.xlm_roberta), "t5"),
    ],
)
def test_each_kind_of_vocabulary(name, save, kind, tmp_path):
    tiny.reference(name).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    save(tmp_path)
    update(tmp_path / "config.json", **config | {"eos_token_id": None, "tokenizer_class": "Qwen2Tokenizer"})
    (tmp_path / "generation_config.json").unlink()
    weights = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    longer = {key: torch.cat([values, values]) for key, values in weights.items() if len(values) == 301}
    safetensors.torch.save_file(weights | longer, tmp_path / "model.safetensors")
    values = convert(tmp_path).values
    ours, theirs = tokenizer_from_gguf(values), tokenizer_from_folder(tmp_path)
    assert (values["tokenizer.ggml.model"], ours.size, ours.piece(601)) == (kind, 602, b"")
    for text in (text.lstrip() for text in encoder_tokenizers.TEXTS):
        assert (tokens := ours.encode(text)) == theirs.encode(text)
        assert ours.decode(tokens) == theirs.decode(tokens)
    assert ours.encode_pair("hello", "the", 50) == theirs.encode_pair("hello", "the", 50)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"target_modules": ["q_proj", "k_proj", "lm_head", "embed_tokens"], "use_rslora": True}),
        ("llama_tied", {"target_modules": ["embed_tokens"]}),
        ("llama_tied", {"target_modules": ["lm_head"]}),
        ("qwen35", {}),
        ("qwen35", {"target_modules": ["in_proj_z"]}),
        ("qwen3next", {"target_modules": ["in_proj_qkvz", "in_proj_ba", "out_proj"]}),
        ("granite4_attention", {"target_modules": [*ATTENTION, "input_linear", "output_linear"]}),
        ("deepseek_v3", {"target_modules": ["q_b_proj", "kv_b_proj"]}),
        ("phi3", {}),
        ("gemma4", {}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_merged_adapter_matches_peft(name, settings, tmp_path):
    expected = expected_logits(tiny.save_adapter(name, tmp_path / "adapter", **settings)).numpy()
    assert error(expected, expected_logits(tiny.reference(name))) > 0.03
    model = reloaded(tiny.save_folder(name, tmp_path / "model"), tmp_path, tmp_path / "adapter")
    assert error(model.logits(TOKENS), expected) < 2 * CLOSE


def test_an_adapter_reaches_a_rerankers_pooler(tmp_path):
    folder, adapter = tiny_encoders.save_folder("bert_reranker", tmp_path), tmp_path / "adapter"
    config = peft.LoraConfig(target_modules=["query", "pooler.dense"], init_lora_weights=False)
    adapted = peft.get_peft_model(copy.deepcopy(tiny_encoders.reference("bert_reranker")), config)
    adapted.save_pretrained(adapter)
    adapted.merge_and_unload().save_pretrained(merged := folder.copy(tmp_path / "merged"))
    expected = tiny_encoders.results("bert_reranker", lw.load(merged))
    for model in reloaded(folder, tmp_path, adapter), lw.load(folder, adapter=adapter):
        assert error(tiny_encoders.results("bert_reranker", model), expected) < 2 * CLOSE


def test_a_folders_own_adapter_is_merged(llama, tmp_path):
    expected = expected_logits(tiny.save_adapter("llama", llama)).numpy()
    assert error(reloaded(llama, tmp_path).logits(TOKENS), expected) < 2 * CLOSE


def test_a_gguf_adapter_is_merged_into_fused_experts_and_scaled_or_quantised_matrices(tmp_path, rng):
    adapter, _ = gguf_adapter("qwen3moe", tmp_path, rng)
    architecture, metadata, tensors = tiny.gguf_parts("qwen3moe")
    halves = [tensors.pop(f"blk.0.ffn_{side}_exps.weight") for side in ("gate", "up")]
    tensors["blk.0.ffn_gate_up_exps.weight"] = np.concatenate(halves, axis=1)
    tensors["blk.1.ffn_down_exps.scale"] = np.linspace(0.5, 2, 6, dtype=np.float32)
    tensors["blk.1.attn_v.scale"] = np.float32([0.5])
    source = tiny.write_gguf(tmp_path / "in.gguf", architecture, metadata, tensors)
    assert (
        error(reloaded(source, tmp_path, adapter).logits(TOKENS), lw.load(source, adapter=adapter).logits(TOKENS))
        < CLOSE
    )
    rounded = tiny.write_gguf(tmp_path / "Q8_0.gguf", architecture, metadata, tensors, lambda _: "Q8_0")
    exact, close = (convert(each, adapter).tensors["blk.0.ffn_up_exps.weight"].parts[3] for each in (source, rounded))
    assert 0 < error(close.view(np.float32), exact.view(np.float32)) < 0.01


def test_an_adapter_for_another_model_is_refused(llama, tmp_path):
    tiny.save_adapter("qwen2", tmp_path / "adapter")
    with pytest.raises(lw.ModelFileError, match="for another model"):
        convert(llama, tmp_path / "adapter")
