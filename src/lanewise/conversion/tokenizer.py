"""A tokenizer as GGUF metadata: its special tokens, its chat templates and its sampling."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gguf import GGUFValue

from lanewise.conversion.converted import Converted, typed
from lanewise.conversion.vocabularies import PROBES, vocabulary_fields
from lanewise.engine.embedding import RERANK_ANSWER, RERANK_INSTRUCTION, RERANK_QUESTION
from lanewise.engine.loading.checkpoint import Checkpoint
from lanewise.engine.loading.pooling import PoolingType
from lanewise.files.choosing import TOKENIZER
from lanewise.files.errors import ModelFileError
from lanewise.text import tokenizer_from_gguf
from lanewise.text.defaults import sampling_to_gguf
from lanewise.text.failures import BlameFile
from lanewise.text.from_folder import Described, describe
from lanewise.text.gguf_fields import Fields
from lanewise.text.templates import Templates
from lanewise.text.vocabulary import end_tokens

_TEMPLATE = "tokenizer.chat_template"
_ROLES = {"unknown": "unk_token", "padding": "pad_token", "seperator": "sep_token", "mask": "mask_token"}
_SPARE_ENDS = "eot", "eom"
_RERANKING = (
    f"{RERANK_QUESTION}<Instruct>: {RERANK_INSTRUCTION}\n<Query>: {{query}}\n<Document>: {{document}}{RERANK_ANSWER}"
)


def tokenizer_metadata(
    architecture: str, checkpoint: Checkpoint, folder: Path, config: Mapping[str, Any], pretokenizer: str | None
) -> dict[str, Any]:
    """It is checked against the folder's own, unless a `pretokenizer` is to take the place of that one's."""
    is_overruled = pretokenizer is not None and (folder / TOKENIZER).exists()
    with BlameFile(f"cannot read the tokenizer in {folder}"):
        described = describe(folder, None if is_overruled else pretokenizer)
    size = checkpoint.tensors["token_embd.weight"].shape[0]
    fields = vocabulary_fields(architecture, described, folder, size, pretokenizer)
    fields |= _special_tokens(described, config, size)
    if types := checkpoint.tensors.get("token_types.weight"):
        fields["token_type_count"] = types.shape[0] if checkpoint.settings.get("has_token_types", True) else 1
    asks_yes_or_no = checkpoint.settings.get("pooling_type") == PoolingType.RANK
    templates = described.templates | ({"rerank": _RERANKING} if asks_yes_or_no else {})
    metadata = _sampling(described.sampling) | {f"tokenizer.ggml.{name}": value for name, value in fields.items()}
    if not is_overruled:
        _check_alike(described, metadata | {"general.architecture": architecture})
    return metadata | _templates(templates)


def _special_tokens(described: Described, config: Mapping[str, Any], size: int) -> dict[str, Any]:
    frame, find = described.frame, described.backend.token_to_id
    roles = {role: find(text) for role, name in _ROLES.items() if (text := described.named_tokens.get(name))}
    roles["bos"] = frame.bos
    # Without one, llama.cpp takes an arbitrary token. A template that asks for it must still find none.
    if frame.bos is None and not any("bos_token" in source for source in described.templates.values()):
        roles["bos"] = config.get("bos_token_id")
    stops = sorted(token for token in described.stops if token < size)
    roles["eos"] = next(iter(stops), None) if frame.eos is None else frame.eos
    found_by_name = end_tokens(find, described.vocabulary.controls)
    others = [token for token in stops if token != roles["eos"] and token not in found_by_name]
    if len(others) > len(_SPARE_ENDS):
        raise ModelFileError(f"its eos_token_id has more tokens than a GGUF file has keys for: {stops!r:.100}")
    roles |= zip(_SPARE_ENDS, others, strict=False)
    if adds_separator := len(frame.separator) > len(frame.tail):
        roles["seperator"] = frame.separator[-1]
    fields: dict[str, Any] = {
        f"{role}_token_id": token for role, token in roles.items() if type(token) is int and 0 <= token < size
    }
    fields |= {"add_bos_token": bool(frame.head), "add_eos_token": bool(frame.tail), "add_sep_token": adds_separator}
    suppressed = [token for token in described.suppressed if 0 <= token < size]
    return fields | ({"suppress_tokens": suppressed} if suppressed else {})


def _sampling(sampling: Mapping[str, Any]) -> dict[str, Any]:
    for name, value in sampling.items():
        if type(value) not in ((int,) if name == "top_k" else (int, float)):
            raise ModelFileError(f"the {name} of its generation_config.json is {value!r:.40}, and must be a number")
    return sampling_to_gguf({name: value if name == "top_k" else float(value) for name, value in sampling.items()})


def _templates(by_name: Mapping[str, str]) -> dict[str, Any]:
    named = {re.sub(r"\W", "_", name, flags=re.ASCII): source for name, source in by_name.items()}
    metadata: dict[str, Any] = {_TEMPLATE: named.pop("default")} if "default" in named else {}
    metadata |= {f"{_TEMPLATE}.{name}": source for name, source in named.items()}
    return metadata | ({f"{_TEMPLATE}s": list(named)} if named else {})


def _check_alike(described: Described, metadata: Mapping[str, Any]) -> None:
    """A tokenizer.json may have steps that GGUF has no key for."""
    as_read = {key: list(value) if isinstance(value, bytes) else value for key, value in metadata.items()}
    ours, theirs = tokenizer_from_gguf(as_read), described.tokenizer()
    for text in PROBES:
        if ours.encode(text) != theirs.encode(text):
            raise ModelFileError(f"its tokenizer has a step that GGUF lacks: the tokens of {text!r} would differ")


def with_choices(converted: Converted, chat_template: str | None, pretokenizer: str | None) -> dict[str, GGUFValue]:
    """The metadata, with what was asked for in place of the model's own."""
    metadata = converted.metadata
    if chat_template is None and pretokenizer is None:
        return metadata
    if "tokenizer.ggml.tokens" not in metadata:
        given = "pretokenizer" if chat_template is None else "chat_template"
        raise ValueError(f"the model has no tokenizer, so it has no use for {given}")
    values = converted.values
    if pretokenizer is not None:
        tokenizer_from_gguf(values, pretokenizer=pretokenizer)  # which refuses one that is unknown, or does not apply
        metadata = metadata | typed({"tokenizer.ggml.pre": pretokenizer})
    if chat_template is not None:
        tokenizer = tokenizer_from_gguf(values, chat_template=chat_template, pretokenizer=pretokenizer)
        tokenizer.template_variables()  # which refuses a template that cannot be compiled
        source = Templates(Fields(values).templates(), chat_template).source(None, has_tools=False)
        metadata = {key: value for key, value in metadata.items() if not key.startswith(_TEMPLATE)}
        metadata |= typed({_TEMPLATE: source})
    return metadata
