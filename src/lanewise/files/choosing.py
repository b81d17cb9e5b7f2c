"""Which of a folder's or a repository's files make up the model that is asked for. Only their names are read."""

import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path, PurePosixPath

from lanewise.files.errors import ModelFileError
from lanewise.files.json import read_json
from lanewise.files.shards import SHARD_NAME
from lanewise.ops.quantize import QUANTIZABLE_ON_LOAD

CONFIG, ADAPTER, ADAPTER_WEIGHTS = "config.json", "adapter_config.json", "adapter_model.safetensors"
TOKENIZER, VOCAB, MERGES, SENTENCEPIECE = "tokenizer.json", "vocab.json", "merges.txt", "tokenizer.model"
WORDPIECE = "vocab.txt"
_TOKENIZER_PARTS = VOCAB, MERGES, SENTENCEPIECE, WORDPIECE  # read only where there is no TOKENIZER
TOKENIZER_FILES = (  # as patterns for `glob`
    TOKENIZER,
    *_TOKENIZER_PARTS,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "generation_config.json",
    CONFIG,
    "chat_template.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
MODULES, TRANSFORMER_CONFIG, PROMPTS = "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"
_MODULE_FILES = MODULES, TRANSFORMER_CONFIG, PROMPTS, f"*Pooling/{CONFIG}", f"*Dense/{CONFIG}", f"*Dense/{WEIGHTS}"
_USUAL_QUANT = "Q4_K_M"
_QUANT = re.compile(r"(?<![a-z0-9])([it]?q\d|b?fp?(16|32))", re.IGNORECASE)
_COMPANION = re.compile(r"(?<![a-z0-9])(draft|mtp|dflash|dspark|eagle3?|lora)(?![a-z0-9])", re.IGNORECASE)


def choose(where: str, names: Collection[str], quant: str | None, *, all_known: bool = True) -> list[str]:
    """A GGUF model's shards, or else the files of safetensors, of which `with_weights` finds the rest.

    Unless the names are `all_known`, the choice is one that a file that is not among them is unlikely to beat.
    """
    models = _models(names, quant, all_known)
    if quant and is_gguf(quant):
        matches = _named(quant, names)
    elif not quant and all_known and len(models) == 1:
        matches = models
    else:
        matches = _in_quant(quant or _USUAL_QUANT, models, all_known)
    safetensors = _safetensors(names)
    if safetensors and (not quant or (not matches and quant.upper() in QUANTIZABLE_ON_LOAD)):
        return safetensors
    if len(matches) == 1:
        return shards_of(matches[0])

    choices = matches or models
    if safetensors:
        choices.append(f"safetensors, which lanewise can quantise to {', '.join(QUANTIZABLE_ON_LOAD)}")
    if not choices:
        found = "only an adapter, and " if ADAPTER in names else ""
        raise ModelFileError(f"{where} has {found}neither a .gguf file nor a {CONFIG} with {WEIGHTS}")
    wanted = f"no single model that ends in {quant}" if quant else "several models, so name one"
    raise ValueError(f"{where} has {wanted}. It has {', '.join(choices)}")


def with_weights(chosen: list[str], path_of: Callable[[str], Path]) -> list[str]:
    """Adds the files that an index of safetensors names. A bad index is for the loader to refuse."""
    places = read_json(path_of(WEIGHTS_INDEX)).get("weight_map") if WEIGHTS_INDEX in chosen else None
    if not isinstance(places, dict):
        return chosen
    return chosen + sorted({name for name in places.values() if isinstance(name, str) and name == Path(name).name})


def vocabulary_files(names: Collection[str]) -> list[str]:
    """Those that a tokenizer is built from. A folder with none has no tokenizer."""
    return [TOKENIZER] if TOKENIZER in names else [name for name in _TOKENIZER_PARTS if name in names]


def module_files(names: Iterable[str]) -> list[str]:
    """Those that say how a model pools, and what follows that."""
    return _matching(names, _MODULE_FILES)


def without_spare_parts(names: Collection[str]) -> list[str]:
    """Sorted, and less the files that a tokenizer.json makes needless."""
    return sorted(name for name in names if name not in _TOKENIZER_PARTS or TOKENIZER not in names)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def shards_of(name: str) -> list[str]:
    """From any one of them. A whole file is its own."""
    extension = PurePosixPath(name).suffix
    if not (shard := _shard(name)):
        return [name]
    numbers = range(1, int(shard["count"]) + 1)
    return [f"{shard['stem']}-{number:05}-of-{shard['count']}{extension}" for number in numbers] or [name]


def _shard(name: str) -> re.Match[str] | None:
    return SHARD_NAME.fullmatch(name[: -len(".gguf")] + ".gguf") if is_gguf(name) else None


def _stem(name: str) -> str:
    return shard["stem"] if (shard := _shard(name)) else name[: -len(".gguf")]


def _safetensors(names: Collection[str]) -> list[str]:
    weights = [name for name in (WEIGHTS, WEIGHTS_INDEX) if name in names]
    if CONFIG not in names or not weights:
        return []
    wanted = _matching(names, (*TOKENIZER_FILES, ADAPTER, ADAPTER_WEIGHTS)) + module_files(names)
    return [*without_spare_parts(wanted), weights[0]]


def _matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    rooted = [PurePosixPath("/", pattern).as_posix() for pattern in patterns]
    return [name for name in names if any(map(PurePosixPath("/", name).match, rooted))]


def _models(names: Iterable[str], quant: str | None, all_known: bool) -> list[str]:
    """The first file of each. Drafts and adapters count only if they are asked for, or are all that there is."""
    files = [name for name in sorted(names) if is_gguf(name) and _is_language_model(PurePosixPath(name).name)]
    # A model's own name may have such a word. Its draft's then has another, or starts with it.
    marks = {name: len(_COMPANION.findall(name)) + bool(_COMPANION.match(name)) for name in files}
    fewest = min(marks.values(), default=0) if all_known else 0
    if not _COMPANION.search(quant or ""):
        files = [name for name in files if marks[name] == fewest]
    copies: dict[str, list[str]] = {}
    for first in dict.fromkeys(shards_of(name)[0] for name in files):
        copies.setdefault(PurePosixPath(_stem(first)).name, []).append(first)
    return [name for each in copies.values() for name in _without_split_copies(each)]


def _is_language_model(name: str) -> bool:
    is_importance_matrix = "imatrix" in name.lower() and not _QUANT.search(name)
    return not (name.startswith("._") or "mmproj" in name.lower() or is_importance_matrix)


def _without_split_copies(firsts: list[str]) -> list[str]:
    return [name for name in firsts if not _shard(name)] or firsts


def _named(file: str, names: Iterable[str]) -> list[str]:
    found = [name for name in names if f"/{name}".lower().endswith(f"/{file}".lower())]
    return [file] if file in found else found


def _in_quant(quant: str, models: list[str], all_known: bool) -> list[str]:
    """Those that fit best: X-Q4_K_M, or else X-UD-Q4_K_M, or else X-Q4_K_M-imat. Q4_K fits none of them."""
    word = rf"(^|[-._/]){re.escape(quant)}"
    fits = rf"(?<!\bUD){word}$", rf"{word}$", rf"{word}([-./]|_[a-z]{{4}})"
    for fit in fits if all_known else fits[:1]:
        if matches := [name for name in models if re.search(fit, _stem(name), re.IGNORECASE)]:
            nearest = min(name.count("/") for name in matches)
            return [name for name in matches if name.count("/") == nearest]
    return []
