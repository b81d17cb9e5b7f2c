"""The expected formats are those that `llama-quantize --dry-run --imatrix` gives."""

import gguf
import pytest
import tiny

import lanewise as lw
from lanewise.engine.loading.weights import Weights
from lanewise.formats import FORMATS
from lanewise.quantizer.recipes import find_recipe, formats_by_recipe, is_quantizable, nearest_file_type
from lanewise.quantizer.recipes.table import RECIPES

ATTENTION = "attn_q", "attn_k", "attn_v", "attn_output"
DENSE = (*ATTENTION, "ffn_gate", "ffn_up", "ffn_down")
SHARED = (*ATTENTION, "ffn_gate_inp", "ffn_up_exps", "ffn_down_exps", "ffn_down_shexp")


def formats(name, parts=DENSE, *, blocks=16, keys=8, experts=0, cols=256, tied=False):
    """By the tensors' names, less "blk." and ".weight"."""
    metadata = {
        "general.architecture": "llama",
        "llama.block_count": blocks,
        "llama.attention.head_count": 8,
        "llama.attention.head_count_kv": keys,
        "llama.expert_count": experts,
    }
    names = ["token_embd", *(f"blk.{block}.{part}" for block in range(blocks) for part in parts)]
    shapes = {f"{each}.weight": (64, cols) for each in sorted(names if tied else [*names, "output"])}
    chosen = formats_by_recipe(find_recipe(name), metadata, shapes)
    return {each.removeprefix("blk.").removesuffix(".weight"): format for each, format in chosen.items()}


def blocks_with(format, part, chosen):
    return [int(name.split(".")[0]) for name in chosen if name.endswith(f".{part}") and chosen[name] == format]


@pytest.mark.parametrize(
    ("name", "part", "format", "blocks"),
    [
        ("Q4_K_M", "attn_v", "Q6_K", [0, 1, 4, 7, 10, 13, 14, 15]),
        ("Q4_K_M", "ffn_down", "Q6_K", [0, 1, 4, 7, 10, 13, 14, 15]),
        ("Q4_K_S", "attn_v", "Q5_K", [0, 1, 2, 3]),
        ("Q3_K_M", "ffn_down", "Q5_K", [0]),
        ("Q4_0", "ffn_down", "Q4_1", [0, 1]),
        ("IQ3_XS", "ffn_up", "IQ3_S", [0, 1, 14, 15]),
        ("IQ2_M", "ffn_down", "IQ3_S", [0, 1]),
    ],
)
def test_some_blocks_get_more_bits(name, part, format, blocks):
    assert blocks_with(format, part, formats(name)) == blocks


@pytest.mark.parametrize(
    ("name", "model", "tensor", "format"),
    [
        ("IQ2_S", {}, "5.ffn_up", "IQ2_XS"),
        ("IQ2_M", {}, "token_embd", "IQ3_S"),
        ("IQ2_M", {"tied": True}, "token_embd", "Q5_K"),
        ("Q4_0", {}, "output", "Q6_K"),
        ("BF16", {"cols": 100}, "output", "BF16"),
        ("IQ4_XS", {"keys": 4}, "5.attn_v", "IQ4_XS"),
        ("IQ4_XS", {"keys": 2}, "5.attn_v", "Q5_K"),
        ("IQ4_XS", {"keys": [0, 2] * 8}, "5.attn_v", "IQ4_XS"),
        ("Q3_K_S", {"blocks": 80, "keys": 1}, "5.attn_v", "Q5_K"),
        ("Q3_K_S", {"blocks": 80}, "5.attn_v", "Q3_K"),
        ("Q4_K_M", {"parts": ["attn_qkv"]}, "4.attn_qkv", "Q6_K"),
        ("Q4_K_M", {"parts": SHARED, "experts": 8}, "5.attn_k", "Q8_0"),
        ("IQ1_S", {"parts": SHARED, "experts": 32}, "5.attn_v", "Q4_K"),
        ("MXFP4_MOE", {"parts": SHARED, "experts": 32}, "5.ffn_down_exps", "MXFP4"),
        ("MXFP4_MOE", {"parts": SHARED, "experts": 32}, "5.ffn_down_shexp", "Q8_0"),
        ("Q4_K_M", {"cols": 576}, "5.attn_q", "Q5_0"),
        ("Q2_K", {"cols": 576}, "5.attn_q", "Q4_0"),
        ("IQ2_M", {"cols": 576}, "5.attn_q", "IQ4_NL"),
        ("IQ2_M", {"cols": 576}, "output", "Q8_0"),
        ("Q4_K_M", {"cols": 100}, "5.attn_q", "F16"),
    ],
)
def test_a_format_depends_on_the_kind_of_model(name, model, tensor, format):
    assert formats(name, **model)[tensor] == format


def test_a_shared_expert_counts_as_its_block_except_in_the_smallest_types():
    assert blocks_with("Q5_K", "ffn_down_exps", formats("Q4_K_S", SHARED, experts=32)) == [0, 1]
    assert blocks_with("IQ3_S", "ffn_down_exps", formats("IQ2_M", SHARED, experts=32)) == [0]


def test_every_recipe_has_known_formats_and_ggufs_file_type():
    for recipe in RECIPES:
        assert {recipe.usual, *(rule.format for rule in recipe.rules)} <= FORMATS.keys()
        if recipe.name != "Q2_0":  # which is newer than the gguf package
            assert gguf.LlamaFileType(recipe.file_type).name.partition("_")[2] == recipe.name


def test_a_recipe_is_found_by_any_spelling():
    assert find_recipe("q4_k").name == "Q4_K_M"
    with pytest.raises(ValueError, match=r"no type 'Q4'.*IQ3_XS.*Q4_K_M"):
        find_recipe("Q4")


def test_routers_and_tables_of_positions_are_left_alone():
    assert "0.ffn_gate_inp" not in formats("Q8_0", SHARED, experts=4)
    assert not is_quantizable("position_embd.weight", (512, 256))
    assert not is_quantizable("token_types.weight", (2, 256))
    assert not is_quantizable("blk.0.ffn_gate_inp_shexp.weight", (1, 256))
    assert is_quantizable("per_layer_token_embd.weight", (512, 256))


@pytest.mark.parametrize("name", ["qwen35moe", "granite4", "lfm2", "gpt_oss"])
def test_what_the_engine_needs_as_floats_is_not_quantizable(name, tmp_path, monkeypatch):
    needed, array = {}, Weights.array

    def watched(self, tensor, *shape):
        needed[tensor] = shape
        return array(self, tensor, *shape)

    monkeypatch.setattr(Weights, "array", watched)
    lw.load(tiny.save_folder(name, tmp_path))
    assert any(len(shape) > 1 for shape in needed.values())
    assert [tensor for tensor, shape in needed.items() if is_quantizable(tensor, shape)] == []


def test_a_mixture_is_named_for_the_format_with_the_most_weights():
    shapes = {"a": (2, 256), "b": (2, 256), "c": (3, 256)}
    assert nearest_file_type({"a": "Q4_K", "b": "Q4_K", "c": "Q6_K"}, shapes) == gguf.LlamaFileType.MOSTLY_Q4_K_M
    assert nearest_file_type({"a": "Q4_K", "c": "MXFP4"}, shapes) == gguf.LlamaFileType.MOSTLY_MXFP4_MOE
    assert len({nearest_file_type({"a": format}, shapes) for format in FORMATS}) == len(FORMATS)
