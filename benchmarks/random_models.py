"""Writes GGUF files of random weights at real models' shapes and types, for timing beside the peers.

python benchmarks/random_models.py FOLDER [MODEL...] [--blocks N]
"""

import argparse
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import chain, islice, product
from math import log2, prod
from pathlib import Path
from string import ascii_letters
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import ArrayLike, NDArray
from tokenizers.pre_tokenizers import ByteLevel

from lanewise.formats import find_format
from lanewise.gates.weights import set_bits

POOL = 4096  # different blocks, of which a matrix is a random arrangement
TYPES = gguf.GGMLQuantizationType
RNG = np.random.default_rng(0)


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    format: str
    values: ArrayLike | None = None  # random unless given
    spread: float | None = None  # by default, that which makes a product as large as its input


Tensors = dict[str, Tensor]


class Design(NamedTuple):
    architecture: str
    settings: dict[str, Any]
    outer: Tensors
    blocks: list[Tensors]


def matrices(format: str, **shapes: tuple[int, ...]) -> Tensors:
    return {f"{name}.weight": Tensor(shape, format) for name, shape in shapes.items()}


def norms(gain: float = 1, /, **sizes: int) -> Tensors:
    return {f"{name}.weight": Tensor((size,), "F32", gain) for name, size in sizes.items()}


def biases(tensors: Tensors) -> Tensors:
    return {name.replace("weight", "bias"): Tensor(each.shape[:-1], "F32", 0) for name, each in tensors.items()}


def attention(format: str, width: int, queries: int, keys: int) -> Tensors:
    kv = keys, width
    return matrices(format, attn_q=(queries, width), attn_k=kv, attn_v=kv, attn_output=(width, queries))


def mlp(format: str, width: int, hidden: int, suffix: str = "", stack: tuple[int, ...] = ()) -> Tensors:
    shapes = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    return {f"ffn_{part}{suffix}.weight": Tensor((*stack, *shape), format) for part, shape in shapes.items()}


def untied(format: str, vocabulary: int, width: int) -> Tensors:
    """Embeddings as large as the blocks' outputs keep tokens apart, so that routers spread them."""
    embeddings = Tensor((vocabulary, width), format, spread=1)
    return {"token_embd.weight": embeddings} | matrices(format, output=embeddings.shape) | norms(output_norm=width)


def as_q4_k_m(blocks: list[Tensors]) -> list[Tensors]:
    """Of the values and the downs, Q6_K goes to the first eighth, the last eighth, and every third between."""
    for names in ("attn_v.weight", "attn_qkv.weight"), ("ffn_down.weight",):
        found = [(block, name) for block in blocks for name in names if name in block]
        first, last = len(found) // 8, 7 * len(found) // 8
        for index, (block, name) in enumerate(found):
            if not first <= index < last or (index - first) % 3 == 2:
                block[name] = block[name]._replace(format="Q6_K")
    return blocks


def qwen35_settings(width: int, kv_heads: int) -> dict[str, Any]:
    return {
        "context_length": 262_144,
        "embedding_length": width,
        "full_attention_interval": 4,
        "attention": {"head_count": 16, "head_count_kv": kv_heads, "key_length": 256, "value_length": 256},
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope": {"freq_base": 1e7, "dimension_count": 64, "dimension_sections": [11, 11, 10, 0]},
        "ssm": {"conv_kernel": 4, "state_size": 128, "group_count": 16, "time_step_rank": 32, "inner_size": 4096},
    }


def qwen35_mixer(format: str, width: int, kv_heads: int, index: int) -> Tensors:
    tensors = norms(attn_norm=width, post_attention_norm=width)
    if index % 4 == 3:
        tensors |= attention(format, width, 4096, 256 * kv_heads) | norms(attn_q_norm=256, attn_k_norm=256)
        return tensors | matrices(format, attn_q=(2 * 4096, width))  # with its gates
    tensors |= matrices(format, attn_qkv=(8192, width), attn_gate=(4096, width), ssm_out=(width, 4096))
    tensors |= matrices(format, ssm_alpha=(32, width), ssm_beta=(32, width)) | matrices("F32", ssm_conv1d=(8192, 4))
    # The decay is slow, so that its products over many tokens are not subnormal.
    return tensors | norms(ssm_norm=128) | {"ssm_a": Tensor((32,), "F32", -0.1), "ssm_dt.bias": Tensor((32,), "F32", 0)}


def qwen35_4b(kept: slice) -> Design:
    width, hidden, kv_heads = 2560, 9216, 4
    blocks = [qwen35_mixer("Q4_K", width, kv_heads, index) | mlp("Q4_K", width, hidden) for index in range(32)]
    settings = qwen35_settings(width, kv_heads) | {"feed_forward_length": hidden}
    outer = matrices("Q6_K", token_embd=(248_320, width)) | norms(output_norm=width)
    return Design("qwen35", settings, outer, as_q4_k_m(blocks)[kept])


def qwen35_4b_predicting(kept: slice) -> Design:
    """With a block for multi-token prediction."""
    design, (width, hidden, kv_heads) = qwen35_4b(kept), (2560, 9216, 4)
    around = matrices("Q8_0", eh_proj=(width, 2 * width)) | norms(enorm=width, hnorm=width, shared_head_norm=width)
    block = qwen35_mixer("Q4_K", width, kv_heads, 3) | mlp("Q4_K", width, hidden)
    block |= {f"nextn.{name}": each for name, each in around.items()}
    return design._replace(settings=design.settings | {"nextn_predict_layers": 1}, blocks=[*design.blocks, block])


def qwen35_35b(experts: str, kept: slice) -> Design:
    """What every token reads is in Q6_K."""
    width, hidden, kv_heads = 2048, 512, 2
    mixture = mlp(experts, width, hidden, "_exps", (256,)) | mlp("Q6_K", width, hidden, "_shexp")
    mixture |= matrices("F32", ffn_gate_inp=(256, width), ffn_gate_inp_shexp=(width,))
    blocks = [qwen35_mixer("Q6_K", width, kv_heads, index) | mixture for index in range(40)]
    settings = qwen35_settings(width, kv_heads) | {"expert_count": 256, "expert_used_count": 8}
    settings |= {"expert_feed_forward_length": hidden, "expert_shared_feed_forward_length": hidden}
    return Design("qwen35moe", settings, untied("Q6_K", 248_320, width), blocks[kept])


def gemma4_e2b(kept: slice) -> Design:
    width, extra, caching = 1536, 256, 15  # later blocks read earlier ones' keys and values
    sliding, hidden = [index % 5 != 4 for index in range(35)], [6144] * caching + [12_288] * 20

    def block(index: int) -> Tensors:
        head = 256 if sliding[index] else 512
        tensors = attention("Q4_K", width, 8 * head, head) | mlp("Q4_K", width, hidden[index])
        tensors |= matrices("Q4_K", inp_gate=(extra, width), proj=(width, extra))
        tensors |= norms(attn_norm=width, post_attention_norm=width, ffn_norm=width, post_ffw_norm=width)
        tensors |= norms(post_norm=width, attn_k_norm=head, layer_output_scale=1)
        tensors |= norms(head**-0.5, attn_q_norm=head)  # nothing else scales the scores
        shared = ("attn_k", "attn_v") if index >= caching else ()
        return {name: tensor for name, tensor in tensors.items() if not name.startswith(shared)}

    blocks = as_q4_k_m([*map(block, range(35))])[kept]
    settings = {
        "context_length": 131_072,
        "embedding_length": width,
        "embedding_length_per_layer_input": extra,
        "feed_forward_length": hidden[kept],
        "final_logit_softcapping": 30.0,
        "attention": {
            "head_count": 8,
            "head_count_kv": 1,
            "shared_kv_layers": len(blocks[caching:]),
            "key_length": 512,
            "value_length": 512,
            "key_length_swa": 256,
            "value_length_swa": 256,
            "sliding_window": 512,
            "sliding_window_pattern": sliding[kept],
            "layer_norm_rms_epsilon": 1e-6,
        },
        "rope": {"freq_base": 1e6, "freq_base_swa": 1e4, "dimension_count": 512, "dimension_count_swa": 256},
    }
    outer = matrices("Q6_K", token_embd=(262_144, width), per_layer_token_embd=(262_144, extra * len(blocks)))
    outer |= matrices("BF16", per_layer_model_proj=(extra * len(blocks), width))
    outer |= norms(output_norm=width, per_layer_proj_norm=extra)
    outer["rope_freqs.weight"] = Tensor((256,), "F32", [1] * 64 + [1e30] * 192)
    return Design("gemma4", settings, outer, blocks)


def lfm2_1b(kept: slice) -> Design:
    width, hidden = 2048, 8192
    kv_heads = [8 * (index in (2, 5, 8, 10, 12, 14)) for index in range(16)]
    attending = attention("Q4_K", width, width, 8 * 64) | norms(attn_q_norm=64, attn_k_norm=64)
    convolving = matrices("Q4_K", in_proj=(3 * width, width), out_proj=(width, width))
    convolving = {f"shortconv.{name}": each for name, each in (convolving | matrices("F32", conv=(width, 3))).items()}
    common = mlp("Q4_K", width, hidden) | norms(attn_norm=width, ffn_norm=width)
    blocks = [(attending if heads else convolving) | common for heads in kv_heads]
    settings = {
        "context_length": 128_000,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "attention": {"head_count": 32, "head_count_kv": kv_heads[kept], "layer_norm_rms_epsilon": 1e-5},
        "rope.freq_base": 1e6,
        "shortconv.l_cache": 3,
    }
    outer = matrices("Q6_K", token_embd=(65_536, width)) | norms(token_embd_norm=width)
    return Design("lfm2", settings, outer, as_q4_k_m(blocks)[kept])


def gpt_oss_20b(kept: slice) -> Design:
    width = 2880
    block = attention("Q8_0", width, 64 * 64, 8 * 64) | mlp("MXFP4", width, width, "_exps", (32,))
    block |= matrices("F32", ffn_gate_inp=(32, width))
    for name in "attn_output.weight", "ffn_down_exps.weight":  # or tokens grow alike, and crowd into a few experts
        block[name] = block[name]._replace(spread=0.003)
    block |= biases(block) | norms(attn_norm=width, post_attention_norm=width, attn_sinks=64)
    settings = {
        "context_length": 131_072,
        "embedding_length": width,
        "feed_forward_length": width,
        "expert_feed_forward_length": width,
        "expert_count": 32,
        "expert_used_count": 4,
        "attention": {"head_count": 64, "head_count_kv": 8, "key_length": 64, "value_length": 64},
        "attention.sliding_window": 128,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 150_000.0,
        "rope.scaling": {"type": "yarn", "factor": 32.0, "original_context_length": 4096},
    }
    return Design("gpt-oss", settings, untied("Q8_0", 201_088, width), ([block] * 24)[kept])


MODELS: dict[str, Callable[[slice], Design]] = {
    "qwen3.5-4b-Q4_K_M": qwen35_4b,
    "qwen3.5-4b-mtp-Q4_K_M": qwen35_4b_predicting,
    "gemma-4-e2b-Q4_K_M": gemma4_e2b,
    "lfm2-1.2b-Q4_K_M": lfm2_1b,
    "gpt-oss-20b-MXFP4": gpt_oss_20b,
    "qwen3.5-35b-a3b-IQ3_S": partial(qwen35_35b, "IQ3_S"),
    "qwen3.5-35b-a3b-IQ2_S": partial(qwen35_35b, "IQ2_S"),
}


@cache
def random_blocks(name: str, spread: float) -> NDArray[np.uint8]:
    """Random codes, scaled to weights of this spread. They centre on 0, or else all tokens would drift one way."""
    format = find_format(name)
    blocks = RNG.integers(0, 256, (POOL, format.block_bytes), np.uint8)

    def set_scale(scale: float) -> None:
        if format.d.kind == "E8M0":
            set_bits(blocks, format.d.bits, 127 + round(log2(scale)))
            return
        signed = RNG.choice([-scale, scale], (POOL, 1))
        for part, factor in zip(format.floats, (1, 7.5), strict=False):  # Q4_K's second is in units of its mean code
            set_bits(blocks, part.bits, (factor * signed).astype(np.float16).view(np.uint16))

    if format.mins:
        steps = RNG.integers(0, 64, (POOL, len(format.mins.bits)))
        for part in format.integers:
            set_bits(blocks, part.bits, steps)
    set_scale(1)
    set_scale(spread / gguf.dequantize(blocks, TYPES[name]).std())
    return blocks


def contents(tensor: Tensor) -> NDArray[Any]:
    if tensor.values is not None:
        return np.full(tensor.shape, tensor.values, np.float32)
    spread = tensor.spread or tensor.shape[-1] ** -0.5
    if tensor.format in ("F32", "BF16"):
        return gguf.quantize(spread * RNG.standard_normal(tensor.shape, np.float32), TYPES[tensor.format])
    chosen = RNG.integers(0, POOL, prod(tensor.shape) // find_format(tensor.format).block, np.uint16)
    return random_blocks(tensor.format, spread).take(chosen, axis=0)


def add_tokenizer(writer: gguf.GGUFWriter, size: int) -> None:
    """Byte-level BPE: the bytes, then the shortest strings of letters, then two control tokens."""
    spellings = chain.from_iterable(product(ascii_letters, repeat=length) for length in (2, 3, 4))
    words = [*map("".join, islice(spellings, size - 256 - 2))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list([*sorted(ByteLevel.alphabet()), *words, "<|startoftext|>", "<|endoftext|>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * (size - 2) + [gguf.TokenType.CONTROL] * 2)
    writer.add_token_merges([f"{word[:-1]} {word[-1]}" for word in words])
    writer.add_bos_token_id(size - 2)
    writer.add_eos_token_id(size - 1)
    writer.add_add_bos_token(False)  # ik_llama.cpp takes a first, lone BOS for a warm-up, and runs every expert


def flatten(prefix: str, settings: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        yield from flatten(f"{prefix}.{key}", value) if isinstance(value, dict) else [(f"{prefix}.{key}", value)]


def write(path: Path, design: Design) -> None:
    """Holds one tensor in memory at a time."""
    writer = gguf.GGUFWriter(path, design.architecture)
    add = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string, list: writer.add_array}
    for key, value in flatten(design.architecture, design.settings | {"block_count": len(design.blocks)}):
        add[type(value)](key, value)
    add_tokenizer(writer, design.outer["token_embd.weight"].shape[0])
    tensors = design.outer | dict(flatten("blk", dict(enumerate(design.blocks))))
    for name, (shape, format, *_) in tensors.items():
        stored = gguf.quant_shape_to_byte_shape(shape, TYPES[format])
        writer.add_tensor_info(name, stored, np.dtype(np.uint8), prod(stored), TYPES[format])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors.values():
        writer.write_tensor_data(contents(tensor))
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", help=f"by default, all of {', '.join(MODELS)}")
    parser.add_argument("--blocks", type=int, metavar="N", help="keep only the first N blocks")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(MODELS):
        parser.error(f"{min(unknown)} is not one of {', '.join(MODELS)}")
    if arguments.blocks is not None and arguments.blocks < 1:
        parser.error("--blocks must be at least 1")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.models or MODELS:
        path = arguments.folder / (f"{name}-{arguments.blocks}-blocks.gguf" if arguments.blocks else f"{name}.gguf")
        write(path, MODELS[name](slice(arguments.blocks)))
        print(f"{path}: {path.stat().st_size / 1e9:.2f} GB")
