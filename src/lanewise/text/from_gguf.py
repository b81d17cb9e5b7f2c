"""`tokenizer_from_gguf`: the tokenizer that a GGUF file's metadata describes."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lanewise.files.errors import ModelFileError
from lanewise.text import backends, unigram, wordpiece
from lanewise.text.defaults import sampling_from_gguf, suppressed_tokens
from lanewise.text.failures import BlameFile
from lanewise.text.framing import Frame
from lanewise.text.gguf_fields import END_ROLES, Fields, Tokens
from lanewise.text.growth import check_growth
from lanewise.text.pretokenizers import find_pretokenizer
from lanewise.text.templates import Templates
from lanewise.text.tokenizer import Tokenizer
from lanewise.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    import tokenizers

MAX_ADDED_TEXT = 8_000_000  # `tokenizers` takes about 100 bytes for each character, to search for them

_Built = tuple["tokenizers.Tokenizer", Frame]

_KINDS = {
    "gpt2": "byte-level BPE",
    "llama": "SentencePiece",
    "gemma4": "Gemma 4's",
    "bert": "WordPiece",
    "t5": "Unigram",
}
_TEMPLATE_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_MERGES = "tokenizer.ggml.merges"
_PHI3_KEEPS_SPACE_AFTER = "<unk>", "<s>", "<|endoftext|>"


def tokenizer_from_gguf(
    metadata: Mapping[str, Any], *, chat_template: str | None = None, pretokenizer: str | None = None
) -> Tokenizer:
    """Metadata that is malformed, or of an unknown kind of tokenizer, raises `ModelFileError`."""
    fields = Fields(metadata)
    model = fields.value("ggml.model", str)
    if model not in _KINDS:
        raise ModelFileError(f"the tokenizer model is {model!r:.40}, and lanewise knows {', '.join(map(repr, _KINDS))}")
    if pretokenizer is not None and model != "gpt2":
        raise ValueError(f"pretokenizer is for byte-level BPE, and this file's tokenizer is {_KINDS[model]}")
    tokens = Tokens(fields, model)
    if sum(len(tokens.spellings[token]) for token in tokens.added) > MAX_ADDED_TEXT:
        raise ModelFileError(f"its special tokens are longer together than the limit of {MAX_ADDED_TEXT:,} characters")
    if model == "gpt2":
        backend, frame = _byte_level(fields, tokens, pretokenizer)
    else:
        build = {"llama": _sentencepiece, "gemma4": _gemma4, "bert": _wordpiece, "t5": _unigram}[model]
        backend, frame = build(fields, tokens)

    roles, prefix = tokens.roles, wordpiece.PREFIX if model == "bert" else None
    return Tokenizer(
        backend,
        Vocabulary(len(tokens.spellings), tokens.speller(), model == "gpt2", tokens.added, tokens.controls, prefix),
        frame,
        stops=tokens.ends | {roles[role] for role in END_ROLES if role in roles},
        templates=Templates(fields.templates(), chat_template),
        named_tokens={name: tokens.spellings[roles[role]] for name, role in _TEMPLATE_ROLES.items() if role in roles},
        sampling=sampling_from_gguf(metadata),
        suppressed=suppressed_tokens(metadata.get("tokenizer.ggml.suppress_tokens")),
    )


def _byte_level(fields: Fields, tokens: Tokens, chosen: str | None) -> _Built:
    name = fields.value("ggml.pre", str, "") if chosen is None else chosen
    problem = f"the pre-tokeniser is {name!r:.40}" if name else "the file has no tokenizer.ggml.pre"
    family = find_pretokenizer(chosen, name, problem)
    if chosen is None and fields.architecture == "smollm3":  # the converter cannot tell its tokenizer from Smaug's
        family = family._replace(whole_words=True)
    nfc = fields.value("ggml.normalizer.nfc", bool, False)
    backend = backends.byte_level(tokens.ids, fields.merges(), _MERGES, family, nfc)
    _add_whole_tokens(backend, tokens)
    return backend, _frame(fields, tokens, family.adds_bos, is_roberta=family.is_roberta)


def _sentencepiece(fields: Fields, tokens: Tokens) -> _Built:
    adds_space = fields.value("ggml.add_space_prefix", bool, not fields.architecture.startswith("gemma"))
    scores = _scores(fields, tokens)
    backend = backends.sentencepiece(tokens.spellings, tokens.ids, scores, tokens.types, tokens.unknown, adds_space)
    _add_whole_tokens(backend, tokens, is_phi3=fields.architecture == "phi3")
    return backend, _frame(fields, tokens, adds_bos=True)


def _gemma4(fields: Fields, tokens: Tokens) -> _Built:
    backend = backends.gemma4(tokens.ids, fields.merges(), _MERGES, tokens.unknown)
    _add_whole_tokens(backend, tokens)
    # The first files asked for no BOS, by mistake.
    return backend, _frame(fields, tokens, adds_bos=True)._replace(adds_bos=True)


def _wordpiece(fields: Fields, tokens: Tokens) -> _Built:
    roles = tokens.roles
    first, last = roles.get("cls", roles.get("bos")), roles.get("seperator", roles.get("eos"))
    if tokens.unknown is None or first is None or last is None:
        raise ModelFileError("the file's WordPiece vocabulary lacks one of [UNK], [CLS] and [SEP]")
    # Older files do not say, but only a cased vocabulary has capitals.
    lowercase = fields.value("ggml.normalizer.lowercase", bool, "A" not in tokens.ids)
    strip_accents = fields.value("ggml.normalizer.strip_accents", bool, lowercase)
    backend = wordpiece.wordpiece(tokens.ids, tokens.unknown, lowercase, strip_accents)
    _add_whole_tokens(backend, tokens)
    # llama.cpp frames every text so, and converters have differed on what to put in the add_*_token keys.
    return backend, Frame(first, True, last, True, (last,))


def _unigram(fields: Fields, tokens: Tokens) -> _Built:
    from tokenizers import Tokenizer, models

    if tokens.unknown is None:
        raise ModelFileError("the file's Unigram vocabulary has no unknown token")
    # Added tokens take their ids from the model, and the real one is not to know the control tokens.
    whole = {spelling: token for token in tokens.added if (spelling := tokens.spellings[token]) in tokens.ids}
    backend = Tokenizer(models.WordLevel(whole, tokens.unknown))
    _add_whole_tokens(backend, tokens)
    pieces = zip(tokens.spellings, _scores(fields, tokens), strict=True)
    adds_space = fields.value("ggml.add_space_prefix", bool, False)
    merges_spaces = fields.value("ggml.remove_extra_whitespaces", bool, False)
    with BlameFile("cannot read the file's Unigram vocabulary"):
        backend.model = unigram.text_model(pieces, tokens.roles["unknown"], tokens.controls | tokens.unused)
        unigram.add_steps(backend, fields.charsmap(), adds_space, merges_spaces)
    check_growth(backend, "the file's tokenizer")
    return backend, _frame(fields, tokens, adds_bos=True, is_roberta=True)


def _scores(fields: Fields, tokens: Tokens) -> list[float]:
    return fields.array("ggml.scores", float, int, like=[0.0] * len(tokens.spellings))


def _add_whole_tokens(backend: tokenizers.Tokenizer, tokens: Tokens, is_phi3: bool = False) -> None:
    """Phi-3's take the whitespace after them, which GGUF has no key for."""
    from tokenizers import AddedToken

    whole = [spelling for token in tokens.added if (spelling := tokens.spellings[token]) in tokens.ids]
    backend.add_tokens(
        [AddedToken(text, normalized=False, rstrip=is_phi3 and text not in _PHI3_KEEPS_SPACE_AFTER) for text in whole]
    )


def _frame(fields: Fields, tokens: Tokens, adds_bos: bool, is_roberta: bool = False) -> Frame:
    """`adds_bos` and `is_roberta` decide what the file does not."""
    eos = tokens.roles.get("eos")
    adds_eos = fields.value("ggml.add_eos_token", bool, is_roberta)
    adds_separator = fields.value("ggml.add_sep_token", bool, is_roberta)
    between = eos if adds_eos else None, tokens.roles.get("seperator", eos) if adds_separator else None
    return Frame(
        bos=tokens.roles.get("bos"),
        adds_bos=fields.value("ggml.add_bos_token", bool, adds_bos),
        eos=eos,
        adds_eos=adds_eos,
        separator=tuple(token for token in between if token is not None),
    )
