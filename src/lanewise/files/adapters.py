"""The files of a LoRA adapter: a PEFT folder, or a GGUF file."""

import os
import re
from math import sqrt
from pathlib import Path
from typing import Any, NamedTuple

from lanewise.files.choosing import ADAPTER, ADAPTER_WEIGHTS
from lanewise.files.errors import ModelFileError
from lanewise.files.folders import files_in
from lanewise.files.hub_client import prepare_hub_client
from lanewise.files.hub_names import parse_hub_name
from lanewise.files.json import read_json
from lanewise.files.safetensors import read_tensors
from lanewise.files.shards import read_shards
from lanewise.files.sources import find_source
from lanewise.files.stored import Stored

# Each of these makes it more than `scale * B @ A` on every token.
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "fan_in_fan_out", "alora_invocation_tokens"),
    *("layer_replication", "target_parameters", "trainable_token_indices", "arrow_config"),
)
_CHANGE_THE_BASE = "pissa", "olora", "corda", "loftq", "lora_ga"
_IN_PEFT = re.compile(r"base_model\.model\.(?P<module>.*)\.lora_(embedding_)?(?P<side>[AB])(\.weight)?")
_IN_GGUF = re.compile(r"(?P<module>.*)\.weight\.lora_(?P<side>[ab])")


class LowRank(NamedTuple):
    a: Stored
    b: Stored
    scale: float


class Adapter(NamedTuple):
    architecture: str | None  # that a GGUF file is for
    modules: dict[str, LowRank]  # by the name of the matrix that each is added to, less ".weight"


def adapter_files(source: str | os.PathLike[str]) -> list[Path]:
    """A GGUF file; or PEFT's config, and then its weights. They are fetched from the hub if need be."""
    path = Path(os.path.expanduser(source))
    if ADAPTER in (files := files_in(path, depth=1)):
        return [files[ADAPTER], files.get(ADAPTER_WEIGHTS, path / ADAPTER_WEIGHTS)]
    name = parse_hub_name(source, None) if isinstance(source, str) and not os.path.exists(path) else None
    if name and not name.quant:
        prepare_hub_client()
        from lanewise.files.hub import download  # the hub's client is slow to import

        return [download(name, name.revision, file) for file in (ADAPTER, ADAPTER_WEIGHTS)]
    if (path := find_source(source).path).is_dir():
        raise ModelFileError(f"{source} is not an adapter: it has no {ADAPTER}")
    return [path]


def read_adapter(files: list[Path]) -> Adapter:
    return _read_gguf(*files) if len(files) == 1 else _read_peft(*files)


def _read_peft(config_path: Path, weights_path: Path) -> Adapter:
    config = read_json(config_path)
    if (kind := config.get("peft_type")) != "LORA":
        raise ModelFileError(f"its peft_type is {kind!r:.60}, and lanewise applies only LORA")
    if variant := next((name for name in _VARIANTS if config.get(name)), None):
        raise ModelFileError(f"it has {variant}, which lanewise does not apply: merge it into its model")
    if str(start := config.get("init_lora_weights")).startswith(_CHANGE_THE_BASE):
        raise ModelFileError(f"its init_lora_weights is {start!r:.60}, which changes the model: save it as plain LoRA")
    # PEFT may save copies of the model's own embeddings.
    tensors = [each for each in read_tensors(weights_path) if not each.name.endswith(".base_layer.weight")]
    modules = {}
    for module, (a, b) in _pairs(tensors, _IN_PEFT).items():
        if ".lora_embedding_" in a.name:  # whose product is the table's transpose
            a, b = b.transposed(), a.transposed()
        rank = _rank(b)
        modules[module] = LowRank(a, b, _alpha(config, module) / (sqrt(rank) if config.get("use_rslora") else rank))
    return Adapter(None, modules)


def _alpha(config: dict[str, Any], module: str) -> float:
    try:
        patterns = (config.get("alpha_pattern") or {}).items()
        own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha = next(own, config.get("lora_alpha", 8))
    except (AttributeError, re.error) as error:
        raise ModelFileError(f"its alpha_pattern is wrong: {error}") from None
    return _finite("lora_alpha", alpha)


def _finite(name: str, value: Any) -> float:
    if type(value) not in (int, float) or not abs(value) < 1e30:
        raise ModelFileError(f"its {name} is {value!r:.60}, and must be a number")
    return float(value)


def _read_gguf(path: Path) -> Adapter:
    file, tensors = read_shards(path)
    metadata = file.metadata
    if metadata.get("adapter.type") != "lora":
        raise ModelFileError("its adapter.type is not 'lora'")
    if "adapter.alora.invocation_tokens" in metadata:
        raise ModelFileError("it has adapter.alora.invocation_tokens, which lanewise does not apply")
    alpha = _finite("adapter.lora.alpha", metadata.get("adapter.lora.alpha", 0))
    pairs = _pairs([*tensors.values()], _IN_GGUF).items()
    modules = {module: LowRank(a, b, alpha / _rank(b) if alpha else 1.0) for module, (a, b) in pairs}
    if table := modules.get("token_embd"):  # whose A has a row for each token
        modules["token_embd"] = table._replace(a=table.b.transposed(), b=table.a)
    return Adapter(str(metadata.get("general.architecture")), modules)


def _rank(b: Stored) -> int:
    return max(b.shape[-1], 1)


def _pairs(tensors: list[Stored], pattern: re.Pattern[str]) -> dict[str, tuple[Stored, Stored]]:
    found: dict[str, dict[str, Stored]] = {}
    for tensor in tensors:
        if not (match := pattern.fullmatch(tensor.name)) or len(tensor.shape) < 2:
            raise ModelFileError(f"lanewise has no use for its tensor {tensor.name!r}: merge it into its model")
        found.setdefault(match["module"], {})[match["side"].lower()] = tensor
    if not found:
        raise ModelFileError("it has no tensors")
    if lone := next((module for module, sides in found.items() if len(sides) < 2), None):
        raise ModelFileError(f"it has only one of the two matrices for {lone!r}")
    return {module: (sides["a"], sides["b"]) for module, sides in found.items()}
