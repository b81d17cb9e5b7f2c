"""Tiny random embedders and rerankers, as sentence-transformers saves them, with what transformers makes of texts."""

import copy
import functools
import json
import string
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import tokenizers
import torch
import transformers
from recipes import CONTROLS, MERGES, TOKENS, rope
from tokenizers import models, normalizers, pre_tokenizers, processors

CONTEXT = 400  # more than a segment of attention
QUERY = "What is the world?"
TEXTS = ["Hello world", "", "The system of the user, and 12 more. " * 9, "testing é" * 12, "a"]
PROMPTS = {"query": "query: ", "document": "passage: "}
_QUESTION = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct provided"
    '. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: Given a web search '
    "query, retrieve relevant passages that answer the query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
_ACTIVATIONS = {"activation.Tanh": torch.tanh, "linear.Identity": lambda x: x}


class Variant(NamedTuple):
    model_type: str
    pooling: str  # a mode of sentence-transformers, or else "classifier" or "verdict"
    settings: dict
    normalizes: bool = True
    dense: tuple = ()  # the size, activation and whether it has a bias, of each

    @property
    def ranks(self):
        return self.pooling in ("classifier", "verdict")


_COMMON = {
    "vocab_size": 320,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": CONTEXT,
}
_BERT = {"layer_norm_eps": 0.02}  # a realistic one could be ignored unnoticed
_ROBERTA = _BERT | {"max_position_embeddings": CONTEXT + 2, "type_vocab_size": 1}
_QWEN = {"num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 1024, "rope_parameters": rope()}
_GEMMA = {
    "num_hidden_layers": 6,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "sliding_window": 20,
    "use_bidirectional_attention": True,
}
_NOMIC = _BERT | {  # the converter reads only the names of Nomic's own code, and insists on the real lengths
    "max_position_embeddings": 2048,
    "n_positions": 8192,
    "activation_function": "swiglu",
    "rotary_emb_base": 1000,
    "rotary_emb_fraction": 1.0,
    "rotary_emb_scale_base": None,
    **dict.fromkeys(["causal", "prenorm", "rotary_emb_interleaved"], False),
    **dict.fromkeys(["qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"], False),
}
VARIANTS = {
    "bert": Variant("bert", "mean", _BERT),
    "bert_cls": Variant("bert", "cls", _BERT),
    "bert_dense": Variant("bert", "lasttoken", _BERT, normalizes=False, dense=((37, "activation.Tanh", True),)),
    "bert_reranker": Variant("bert", "classifier", _BERT | {"num_labels": 1}),
    "roberta": Variant("roberta", "mean", _ROBERTA),
    "roberta_reranker": Variant("roberta", "classifier", _ROBERTA | {"num_labels": 1}),
    "xlm_roberta": Variant("xlm-roberta", "cls", _ROBERTA),
    "nomic": Variant("nomic_bert", "mean", _NOMIC),
    "gemma": Variant(
        "gemma3_text", "mean", _GEMMA, dense=((128, "linear.Identity", False), (96, "linear.Identity", False))
    ),
    "qwen3": Variant("qwen3", "lasttoken", _QWEN),
    "qwen3-reranker": Variant("qwen3", "verdict", _QWEN | {"tie_word_embeddings": True}),
    "qwen3-reranker-untied": Variant("qwen3", "verdict", _QWEN),
}


def _randomized(name, module):
    for key, parameter in module.requires_grad_(False).named_parameters():
        noise = np.random.default_rng(zlib.crc32(f"{name} {key}".encode())).standard_normal(parameter.shape)
        if key.lower().endswith("norm.weight"):
            values = 0.25 * noise + (name != "gemma")  # Gemma adds the one itself
        else:
            values = 0.1 * noise if key.endswith("bias") else 1.2 * noise / np.sqrt(parameter.shape[-1])
        parameter.copy_(torch.from_numpy(values))
    return module.eval()


@functools.cache
def reference(name):
    variant = VARIANTS[name]
    config = transformers.AutoConfig.for_model(variant.model_type, **copy.deepcopy(_COMMON | variant.settings))
    kinds = {
        "classifier": transformers.AutoModelForSequenceClassification,
        "verdict": transformers.AutoModelForCausalLM,
    }
    kind = kinds.get(variant.pooling, transformers.AutoModel)
    return _randomized(name, kind.from_config(config, dtype=torch.float32, attn_implementation="eager"))


@functools.cache
def dense_layers(name):
    layers, size = [], _COMMON["hidden_size"]
    for index, (wider, _, bias) in enumerate(VARIANTS[name].dense):
        layers.append(_randomized(f"{name} {index}", torch.nn.Linear(size, wider, bias)))
        size = wider
    return layers


def _word_pieces():
    letters = string.ascii_lowercase + string.digits
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{each}" for each in letters), *".,?:", "the"]
    tokenizer = tokenizers.Tokenizer(models.WordPiece({word: i for i, word in enumerate(words)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = tokenizers.decoders.WordPiece()
    tokenizer.add_special_tokens(words[:5])
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tokenizer, {f"{word[1:-1].lower()}_token": word for word in words[:5]}


def _byte_pairs(first=(), last=()):
    merges = [*MERGES, ("n", "o"), ("y", "e"), ("ye", "s")]
    words = [*first, *(token for token in TOKENS if token not in CONTROLS), "no", "ye", "yes"]
    tokenizer = tokenizers.Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([*first, *last])
    return tokenizer


@functools.cache
def tokenizer_of(name):
    """With the names of its special tokens."""
    variant = VARIANTS[name]
    if variant.model_type in ("bert", "nomic_bert"):
        return _word_pieces()
    if variant.model_type == "qwen3":
        tokenizer, end = _byte_pairs(last=CONTROLS), CONTROLS[0]
        if not variant.ranks:  # Qwen3-Embedding ends a text with a token that is not its eos_token
            ends = [(end, tokenizer.token_to_id(end))]
            tokenizer.post_processor = processors.TemplateProcessing(f"$A {end}", f"$A $B {end}", ends)
        return tokenizer, {"eos_token": CONTROLS[2], "pad_token": end}
    tokenizer = _byte_pairs(first=["<s>", "<pad>", "</s>"])
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
    named = {"bos": "<s>", "cls": "<s>", "eos": "</s>", "sep": "</s>", "pad": "<pad>"}
    return tokenizer, {f"{role}_token": token for role, token in named.items()}


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def save_folder(name, parent):
    """The folder has the variant's name, which is all that marks Qwen's first rerankers."""
    folder, variant = Path(parent, name), VARIANTS[name]
    reference(name).save_pretrained(folder)
    tokenizer, named = tokenizer_of(name)
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **named})
    if variant.ranks:
        return folder
    kinds = ["Transformer", "Pooling", *["Dense"] * len(variant.dense), *["Normalize"] * variant.normalizes]
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds) if index)]
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(zip(kinds, paths, strict=True))
    ]
    write_json(folder / "modules.json", modules)
    flag = {"mean": "mean_tokens", "cls": "cls_token"}.get(variant.pooling, variant.pooling)
    pooling = {"word_embedding_dimension": _COMMON["hidden_size"], "pooling_mode_mean_tokens": False}
    write_json(folder / paths[1] / "config.json", pooling | {f"pooling_mode_{flag}": True})
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": CONTEXT, "do_lower_case": False})
    write_json(folder / "config_sentence_transformers.json", {"prompts": PROMPTS, "default_prompt_name": None})
    for path, layer, (size, activation, bias) in zip(paths[2:], dense_layers(name), variant.dense, strict=False):
        sizes = {"in_features": layer.in_features, "out_features": size, "bias": bias}
        write_json(folder / path / "config.json", sizes | {"activation_function": f"torch.nn.modules.{activation}"})
        safetensors.torch.save_file(layer.state_dict(prefix="linear."), folder / path / "model.safetensors")
    return folder


def _encode(name, most, *texts):
    tokenizer = copy.deepcopy(tokenizer_of(name)[0])
    if most:
        tokenizer.enable_truncation(most)
    return tokenizer.encode(*texts)


def embedding(name, text, most=None):
    variant = VARIANTS[name]
    rows = reference(name)(torch.tensor([_encode(name, most, text).ids])).last_hidden_state[0]
    row = {"mean": rows.mean(0), "cls": rows[0], "lasttoken": rows[-1]}[variant.pooling]
    for layer, (_, activation, _) in zip(dense_layers(name), variant.dense, strict=True):
        row = _ACTIVATIONS[activation](layer(row))
    return (row / row.norm() if variant.normalizes else row).numpy()


def score(name, query, document, most=None):
    model, tokenizer = reference(name), tokenizer_of(name)[0]
    if VARIANTS[name].pooling == "verdict":
        logits = model(torch.tensor([tokenizer.encode(_QUESTION.format(query=query, document=document)).ids])).logits
        return float(logits[0, -1, tokenizer.token_to_id("yes")] - logits[0, -1, tokenizer.token_to_id("no")])
    pair = _encode(name, most, query, document)
    types = pair.type_ids if model.config.type_vocab_size > 1 else [0] * len(pair)
    return float(model(torch.tensor([pair.ids]), token_type_ids=torch.tensor([types])).logits)


def expected(name):
    """The results for TEXTS."""
    return np.array([score(name, QUERY, text) if VARIANTS[name].ranks else embedding(name, text) for text in TEXTS])


def results(name, model, texts=TEXTS):
    return model.rerank(QUERY, texts) if VARIANTS[name].ranks else model.embed(texts)


def distance(found, wanted):
    return float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))
