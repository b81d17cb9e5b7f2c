"""`tokenizer_from_folder`: the tokenizer of a Hugging Face model folder."""

import json
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from lanewise.files.choosing import TOKENIZER
from lanewise.files.errors import ModelFileError
from lanewise.files.json import read_json, read_small
from lanewise.text import unigram, wordpiece
from lanewise.text.defaults import sampling_from_config, suppressed_tokens
from lanewise.text.failures import BlameFile
from lanewise.text.framing import Frame
from lanewise.text.from_parts import BERT_CLASSES, backend_from_parts, tokenizer_class
from lanewise.text.growth import check_growth
from lanewise.text.templates import Templates
from lanewise.text.tokenizer import Tokenizer
from lanewise.text.vocabulary import Vocabulary, end_tokens, looks_like_control

if TYPE_CHECKING:
    import tokenizers


class Described(NamedTuple):
    """What a folder's files say of its tokenizer."""

    backend: tokenizers.Tokenizer
    vocabulary: Vocabulary
    frame: Frame
    stops: set[int]
    templates: dict[str, str]  # by name
    named_tokens: dict[str, str]
    sampling: dict[str, Any]
    suppressed: list[int]

    def tokenizer(self, chat_template: str | None = None) -> Tokenizer:
        """It takes the backend over, and adds steps to it."""
        parts: dict[str, Any] = self._asdict() | {"templates": Templates(self.templates, chat_template)}
        return Tokenizer(**parts)


def tokenizer_from_folder(
    path: Path, *, chat_template: str | None = None, pretokenizer: str | None = None
) -> Tokenizer:
    """Only the vocabulary must be there. A malformed file raises `ModelFileError`."""
    with BlameFile(f"cannot read the tokenizer in {path}"):
        return describe(path, pretokenizer).tokenizer(chat_template)


def describe(path: Path, pretokenizer: str | None) -> Described:
    from tokenizers import decoders, models

    config = _settings(path / "tokenizer_config.json")
    token_map = _settings(path / "special_tokens_map.json")
    declared = token_map | config if "added_tokens_decoder" in config else config | token_map  # as in transformers
    named = _named_tokens(token_map) | _named_tokens(config) | _named_tokens(declared)
    listed = _listed_tokens(path, config)
    kind = tokenizer_class(config, _settings(path / "config.json"))
    if is_whole := (path / TOKENIZER).exists():
        if pretokenizer is not None:
            raise ValueError(f"pretokenizer is for GGUF files and vocab.json: the {TOKENIZER} in {path} has its own")
        backend = _backend(path / TOKENIZER)
    else:
        backend, usual = backend_from_parts(path, kind, config, named, listed, pretokenizer)
        named = {name: text for name, text in usual.items() if name not in declared} | named
    _follow_class(backend, kind, config)
    _space_as_mistral_does(backend)
    _append_tokens(backend, listed)
    byte_level = isinstance(backend.decoder, decoders.ByteLevel)
    size = backend.get_vocab_size()
    roles = {name: token for name, text in named.items() if (token := backend.token_to_id(text)) is not None}

    added = backend.get_added_tokens_decoder()
    controls = {token for token, entry in added.items() if entry.special or looks_like_control(entry.content)}
    special = [*named.values(), *_other_special_tokens(declared)]
    found = {token for token in map(backend.token_to_id, special) if token is not None}
    controls |= found & added.keys() if is_whole else found
    ends = end_tokens(backend.token_to_id, controls)
    controls |= ends
    _match_before_normalising(backend, controls)
    if "eos_token" in roles:
        ends.add(roles["eos_token"])
    for name in ("generation_config.json", "config.json"):
        ends.update(_declared_ends(path / name))

    frame = _frame(backend, config, roles.get("bos_token"), roles.get("eos_token"))
    if isinstance(backend.model, models.Unigram):
        unigram.hide_controls(backend, controls)
    prefix = backend.model.continuing_subword_prefix if isinstance(backend.model, models.WordPiece) else None
    generation = _settings(path / "generation_config.json")
    return Described(
        backend,
        Vocabulary(size, backend.id_to_token, byte_level, controls | set(added), controls, prefix),
        frame,
        stops=ends,
        templates=_templates(path, config),
        named_tokens=named,
        sampling=sampling_from_config(generation),
        suppressed=suppressed_tokens(generation.get("suppress_tokens")),
    )


def _backend(file: Path) -> tokenizers.Tokenizer:
    from tokenizers import Tokenizer

    text = _text(file)
    try:
        json.loads(text, object_pairs_hook=_refuse_subword_prefix)
    except (ValueError, RecursionError) as error:
        raise ModelFileError(f"cannot read {file}: {error}") from None
    with BlameFile(f"cannot read {file}"):
        backend = Tokenizer.from_str(text)
    check_growth(backend, str(file))
    _check_model(backend, file)
    backend.no_truncation()
    backend.no_padding()
    return backend


def _check_model(backend: tokenizers.Tokenizer, file: Path) -> None:
    from tokenizers import decoders, models

    model = backend.model
    if isinstance(model, models.WordPiece):
        if model.token_to_id(model.unk_token) is None:
            raise ModelFileError(f"{file} lacks its own unknown token, {model.unk_token!r:.40}")
    elif isinstance(model, models.BPE):
        if not (isinstance(backend.decoder, decoders.ByteLevel) or model.byte_fallback):
            raise ModelFileError(f"{file} holds BPE that is not byte-level and does not fall back on bytes")
    elif not isinstance(model, models.Unigram):
        raise ModelFileError(f"{file} holds a {type(model).__name__} model, not BPE, WordPiece or Unigram")


def _follow_class(backend: tokenizers.Tokenizer, kind: str, config: dict[str, Any]) -> None:
    """These classes of transformers replace some of the steps in a tokenizer.json."""
    from tokenizers import models

    if kind in BERT_CLASSES:
        wordpiece.follow_settings(backend, config)
    is_xlm_roberta = kind == "XLMRobertaTokenizer" and isinstance(backend.model, models.Unigram)
    if is_xlm_roberta and config.get("add_prefix_space") is not False:
        unigram.cut_at_whitespace(backend)


def _frame(backend: tokenizers.Tokenizer, config: dict[str, Any], bos: int | None, eos: int | None) -> Frame:
    """What the post-processor adds counts over the tokens that the settings name: Qwen3-Embedding's EOS differs."""
    head, *_, tail = _added_around(backend.encode("a"))
    _, *between, _ = _added_around(backend.encode("a", "a"))
    bos = head[0] if len(head) == 1 else bos
    eos = tail[0] if len(tail) == 1 else eos
    return Frame(
        bos=bos,
        adds_bos=config.get("add_bos_token") is True or head[:1] == [bos],
        eos=eos,
        adds_eos=config.get("add_eos_token") is True or tail[-1:] == [eos],
        separator=tuple(chain(*between)),
    )


def _added_around(encoding: tokenizers.Encoding) -> list[list[int]]:
    """The post-processor's tokens, in runs that each token of the text parts. There are at least two."""
    runs: list[list[int]] = [[]]
    for token, is_added in zip(encoding.ids, encoding.special_tokens_mask, strict=True):
        if is_added:
            runs[-1].append(token)
        else:
            runs.append([])
    return runs if len(runs) > 1 else [*runs, []]


def _space_as_mistral_does(backend: tokenizers.Tokenizer) -> None:
    from tokenizers import pre_tokenizers

    is_mistral = backend.token_to_id("[INST]") in backend.get_added_tokens_decoder()
    if (
        is_mistral
        and isinstance(spaces := backend.pre_tokenizer, pre_tokenizers.Metaspace)
        and spaces.prepend_scheme == "first"
    ):
        spaces.prepend_scheme = "always"  # Mistral encodes each text apart, and its older templates write no space


def _refuse_subword_prefix(pairs: list[tuple[str, Any]]) -> None:
    """In BPE, the library cuts that many bytes from each merge, and ends the process if that splits a character."""
    has_prefix = any(key == "continuing_subword_prefix" and isinstance(value, str) and value for key, value in pairs)
    if has_prefix and any(key == "merges" for key, _ in pairs):
        raise ValueError("lanewise does not support a continuing_subword_prefix in BPE")


def _listed_tokens(path: Path, config: dict[str, Any]) -> dict[int, tokenizers.AddedToken]:
    """The added tokens that the settings list, by id."""
    from tokenizers import AddedToken

    listed = {
        token: AddedToken(text, normalized=False)
        for text, token in _settings(path / "added_tokens.json").items()
        if type(token) is int
    }
    if isinstance(entries := config.get("added_tokens_decoder"), dict):
        listed = {
            int(token): AddedToken(
                entry["content"],
                normalized=False,
                **{flag: entry.get(flag) is True for flag in ("special", "lstrip", "rstrip", "single_word")},
            )
            for token, entry in entries.items()
            if token.isdecimal() and isinstance(entry, dict) and isinstance(entry.get("content"), str)
        }
    return listed


def _append_tokens(backend: tokenizers.Tokenizer, listed: dict[int, tokenizers.AddedToken]) -> None:
    """Those that a fine-tune added after the end of the vocabulary."""
    for token, entry in sorted(listed.items()):
        if backend.token_to_id(entry.content) is None and token == backend.get_vocab_size():
            backend.add_tokens([entry])


def _match_before_normalising(backend: tokenizers.Tokenizer, controls: set[int]) -> None:
    """Quoting depends on it."""
    from tokenizers import AddedToken

    added = backend.get_added_tokens_decoder()
    entries = [added.get(token) or AddedToken(backend.id_to_token(token)) for token in controls]
    backend.add_special_tokens(
        [AddedToken(old.content, lstrip=old.lstrip, rstrip=old.rstrip, normalized=False) for old in entries]
    )


def _text(file: Path) -> str:
    try:
        return read_small(file).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ModelFileError(f"cannot read {file}: {error}") from None


def _settings(file: Path) -> dict[str, Any]:
    return read_json(file) if file.exists() else {}


def _spelling(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    extra = settings.get("extra_special_tokens")
    texts = {name: _spelling(value) for name, value in (settings | (extra if isinstance(extra, dict) else {})).items()}
    return {name: text for name, text in texts.items() if name.endswith("_token") and isinstance(text, str)}


def _other_special_tokens(settings: dict[str, Any]) -> list[str]:
    listed = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    return [text for text in map(_spelling, listed if isinstance(listed, list) else []) if isinstance(text, str)]


def _declared_ends(file: Path) -> list[int]:
    """One may lie past the tokenizer's last token, since a model's vocabulary is often padded."""
    settings = _settings(file)
    declared = settings.get("eos_token_id")
    if declared is None and isinstance(text_settings := settings.get("text_config"), dict):
        declared = text_settings.get("eos_token_id")
    ends = [] if declared is None else declared if isinstance(declared, list) else [declared]
    if not all(type(token) is int for token in ends):
        raise ModelFileError(
            f"the eos_token_id of {file} is {declared!r:.40}, and must be a token id or a list of them"
        )
    return [token for token in ends if token >= 0]


def _templates(path: Path, config: dict[str, Any]) -> dict[str, str]:
    """A template's own file comes first, then the tokenizer's settings, then those of a model's processor."""
    file = path / ("tokenizer_config.json" if config.get("chat_template") else "chat_template.json")
    listed = config.get("chat_template") or _settings(file).get("chat_template") or []
    if not isinstance(entries := listed, list):
        by_name = listed if isinstance(listed, dict) else {"default": listed}
        entries = [{"name": name, "template": source} for name, source in by_name.items()]
    templates = {}
    for entry in entries:
        match entry:
            case {"name": str(name), "template": str(source)}:
                templates[name] = source
            case _:
                raise ModelFileError(f"the chat_template of {file} is {listed!r:.40}")
    files = {"default": path / "chat_template.jinja"}
    files |= {each.stem: each for each in sorted(path.glob("additional_chat_templates/[!.]*.jinja"))}
    return templates | {name: _text(each) for name, each in files.items() if each.exists()}
