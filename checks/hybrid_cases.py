"""What the tiny hybrids need on their way through llama.cpp's converter. It is a part of converted_models.py."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import tiny_hybrids
import torch
from conversion.base import ModelBase

# llama.cpp has no biases on these projections, takes DeltaNet's keys and values to have one size, and gives Nemotron-H
# either experts or plain layers. The converter drops LFM2's routing settings.
NOT_CONVERTED = "qwen3next_uneven", "lfm2_biased", "lfm2moe_scaled", "nemotron_h_mixed"
_PADDED_TO = 8
_converters_own = ModelBase.load_hparams


def load_hparams(folder: Path, *arguments: Any, **options: Any) -> dict[str, Any]:
    """In place of the converter's, where transformers' defaults make any Nemotron-H look as if it had experts."""
    config = json.loads((folder / "config.json").read_text())
    return config if config["model_type"] == "nemotron_h" else _converters_own(folder, *arguments, **options)


def as_published(folder: Path) -> None:
    """The converter reads only the older spellings of Mamba-2's configs, and pads their vocabularies' tokens."""
    path = folder / "config.json"
    config = json.loads(path.read_text())
    if config["model_type"] in ("granitemoehybrid", "nemotron_h"):
        path.write_text(json.dumps(_padded(folder / "model.safetensors", tiny_hybrids.in_older_spelling(config))))


def _padded(weights: Path, config: dict[str, Any]) -> dict[str, Any]:
    if config["model_type"] == "granitemoehybrid" and "mamba" not in config["layer_types"]:
        return config
    size, tensors = config["vocab_size"], safetensors.torch.load(weights.read_bytes())
    extra = -size % _PADDED_TO
    for name, values in tensors.items():
        if len(values) == size:
            tensors[name] = torch.cat([values, values[:extra]])
    safetensors.torch.save_file(tensors, weights, {"format": "pt"})
    return config | {"vocab_size": size + extra}
