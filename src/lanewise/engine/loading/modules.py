"""What a folder has besides its transformer, as sentence-transformers saves it: pooling, dense layers and prompts."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lanewise.engine.loading.pooling import DENSE_LAYERS, VERDICT_ARCHITECTURE, PoolingType
from lanewise.engine.loading.settings import MAX_COUNT, Settings, refuse_other_values
from lanewise.files.choosing import CONFIG, MODULES, PROMPTS, TOKENIZER, TRANSFORMER_CONFIG
from lanewise.files.errors import ModelFileError
from lanewise.files.json import read_json, read_small
from lanewise.files.mapping import read
from lanewise.files.safetensors import read_safetensors
from lanewise.files.stored import Stored

_MODES = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
_OLD_MODES = {"mean_tokens": "mean", "cls_token": "cls"}
_TANH, _IDENTITY = "torch.nn.modules.activation.Tanh", "torch.nn.modules.linear.Identity"
_ON_THE_EMBEDDING = {"module_input_name": ("sentence_embedding",), "module_output_name": ("sentence_embedding",)}
_FIXED_FOR_TRANSFORMER: dict[str, tuple[Any]] = {
    "processing_kwargs": ({},),
    **dict.fromkeys(("query_length", "document_length", "query_expansion"), (None,)),
}
_RERANKER_NAME, _RERANKER_WORDS = "qwen3-reranker", b"Judge whether the Document meets the requirements"


class Module(NamedTuple):
    kind: str  # the name of its class
    folder: Path


class Additions(NamedTuple):
    """To a checkpoint."""

    settings: dict[str, Any]
    tensors: dict[str, Stored]


def read_modules(folder: Path, config: Mapping[str, Any], tensors: Mapping[str, Stored], is_causal: bool) -> Additions:
    """A model that generates has none."""
    modules, found = _listed(folder), Additions({}, {})
    kinds = [module.kind for module in modules]
    asks_yes_or_no = kinds in ([], ["LogitScore"]) and _is_qwen_reranker(folder, config)
    if asks_yes_or_no:
        found.settings["pooling_type"] = int(PoolingType.RANK)
        found.tensors["cls.output.weight"] = _yes_and_no(folder, tensors)
    elif modules:
        found = _pipeline(modules)
    elif is_causal:
        return found
    found.settings["pooling.normalize"] = "Normalize" in kinds
    found.settings.update(_text_settings(folder, asks_yes_or_no))
    return found


def _listed(folder: Path) -> list[Module]:
    """Those after the transformer."""
    if not (path := folder / MODULES).exists():
        return []
    content = read_small(path)
    try:
        entries = [(entry["type"].split(".")[-1], entry["path"]) for entry in json.loads(content)]
        is_inside = all(name == Path(name).name and name != ".." for _, name in entries)
    except AttributeError, KeyError, RecursionError, TypeError, ValueError:
        raise ModelFileError(f"its {MODULES} must list modules, each with a type and a path") from None
    if entries[:1] != [("Transformer", "")] or not is_inside:
        raise ModelFileError(f"its {MODULES} must have a Transformer in the folder itself, then modules in subfolders")
    return [Module(kind, folder / name) for kind, name in entries[1:]]


def _pipeline(modules: list[Module]) -> Additions:
    pooling, *dense = modules[:-1] if len(modules) > 1 and modules[-1].kind == "Normalize" else modules
    if pooling.kind != "Pooling" or len(dense) > len(DENSE_LAYERS) or any(each.kind != "Dense" for each in dense):
        kinds = ", ".join(module.kind for module in modules)
        raise ModelFileError(
            f"its {MODULES} has {kinds:.200}, and lanewise runs Pooling, then up to two Dense, then any Normalize"
        )
    found = Additions({"pooling_type": int(_pooling_type(read_json(pooling.folder / CONFIG)))}, {})
    for name, module in zip(DENSE_LAYERS, dense, strict=False):
        config = read_json(module.folder / CONFIG)
        refuse_other_values(config, _ON_THE_EMBEDDING | {"use_residual": (False,)})
        found.settings[f"{name}.tanh"] = Settings(config).choice("activation_function", _TANH, _IDENTITY) == _TANH
        tensors = read_safetensors(module.folder)
        if "linear.weight" not in tensors:
            raise ModelFileError(f"{module.folder} lacks the tensor 'linear.weight'")
        found.tensors.update({f"{name}.{key.removeprefix('linear.')}": tensor for key, tensor in tensors.items()})
    return found


def _pooling_type(config: Mapping[str, Any]) -> PoolingType:
    """Older files have a flag for each mode. Several modes would be joined end to end."""
    refuse_other_values(config, {"include_prompt": (True,)})
    flags = [key.removeprefix("pooling_mode_") for key in config if key.startswith("pooling_mode_") and config[key]]
    modes = config.get("pooling_mode") or [_OLD_MODES.get(flag, flag) for flag in flags] or "mean"
    mode = modes[0] if isinstance(modes, list) and len(modes) == 1 else modes
    return _MODES[Settings({"pooling_mode": mode}).choice("pooling_mode", *_MODES)]


def _text_settings(folder: Path, has_own_prompt: bool) -> dict[str, Any]:
    transformer, prompts = _optional(folder / TRANSFORMER_CONFIG), _optional(folder / PROMPTS)
    refuse_other_values(transformer, _FIXED_FOR_TRANSFORMER)
    refuse_other_values(prompts, {"model_type": ("SentenceTransformer", "CrossEncoder"), "truncate_dim": (None,)})
    modalities = transformer.get("modality_config")
    if isinstance(modalities, dict) and "message" in modalities and not has_own_prompt:
        raise ModelFileError("its modality_config has texts go through a chat template, which lanewise does not do")
    # Newer files keep the limit with the tokenizer, where a vast one stands for none.
    limit = _optional(folder / "tokenizer_config.json").get("model_max_length")
    usual_length = limit if isinstance(limit, int) and limit <= MAX_COUNT else None
    found = {
        "pooling.max_seq_length": transformer.get("max_seq_length") or usual_length,
        "pooling.do_lower_case": transformer.get("do_lower_case"),
        "pooling.prompts": prompts.get("prompts"),
        "pooling.default_prompt_name": prompts.get("default_prompt_name"),
    }
    return {key: value for key, value in found.items() if value is not None}


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _is_qwen_reranker(folder: Path, config: Mapping[str, Any]) -> bool:
    """Its config is a language model's. Newer copies have its prompt as their template, and older ones only a name."""
    if config.get("model_type") != VERDICT_ARCHITECTURE:
        return False
    template = folder / "chat_template.jinja"
    if template.exists() and _RERANKER_WORDS in read_small(template):
        return True
    place = folder.absolute()
    name = place.parent.parent.name if place.parent.name == "snapshots" else place.name
    return _RERANKER_NAME in f"{name} {config.get('_name_or_path')}".lower()


def _yes_and_no(folder: Path, tensors: Mapping[str, Stored]) -> Stored:
    """Those two rows of the output matrix, as a GGUF file has them."""
    try:
        table = tensors.get("output.weight") or tensors["token_embd.weight"]
        vocabulary = read_json(folder / TOKENIZER)["model"]["vocab"]
        rows = [table.parts[0][int(vocabulary[word])] for word in ("yes", "no")]
    except LookupError, TypeError:
        raise ModelFileError('it is named as a reranker, and lacks the tokens "yes" and "no" or their rows') from None
    return Stored.of(table.name, table.format, (2, table.shape[-1]), np.stack([read(row) for row in rows]))
