"""Each kind of vocabulary, as the keys under `tokenizer.ggml`."""

import json
from base64 import b64decode
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lanewise.files.choosing import SENTENCEPIECE
from lanewise.files.errors import ModelFileError
from lanewise.text.backends import BYTE, CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED, word_cutter
from lanewise.text.from_folder import Described
from lanewise.text.from_parts import read_sentencepiece
from lanewise.text.pretokenizers import PRETOKENIZERS, find_pretokenizer
from lanewise.text.vocabulary import BYTE_TOKEN, PRINTED_CONTROLS, SPACE
from lanewise.text.wordpiece import to_gguf_spelling

type Fields = dict[str, Any]

# Between them, these tell every known pre-tokeniser from the others, and show a normaliser.
PROBES = (
    "Hello world, it's the user's 1234567th day. WE'LL see: camelCaseWords and HTTPServer don't!",
    "def f(x):\n\treturn a/b  # 12.5%\n\n\n    .items() $HOME +=\r\n}\n/path?!\n/ \n",
    "Cafe\u0301 café \ufb01n Ünï привет नमस्ते 你好\uff0c世界abc かなカナ 한국어 🦙 ½ \uff21 end",
)
# Names with the same meaning as an earlier one, which llama.cpp's converter gives these families.
_OWN_PRETOKENIZERS = {
    "granite": "refact",
    "granitemoe": "refact",
    "lfm2": "lfm2",
    "lfm2moe": "lfm2",
    "deepseek2": "glm4",
}
_LEAST_SCORE = -1e9


def vocabulary_fields(architecture: str, described: Described, folder: Path, size: int, chosen: str | None) -> Fields:
    """With `size` tokens, one for each row of the embeddings. `chosen` names a pre-tokeniser."""
    backend = described.backend
    model, normalizers = _state(backend.model), list(_steps(_state(backend.normalizer)))
    tokens, types = _tokens(described, model, size)
    if model["type"] == "WordPiece":
        fields = _wordpiece(tokens, types, normalizers)
    elif model["type"] == "Unigram":
        fields = _unigram(described, model, size, normalizers)
    elif described.vocabulary.byte_level:
        fields = {"model": "gpt2", "pre": _pretokenizer(architecture, described, chosen), "merges": _merges(model)}
        fields["clean_spaces"] = False  # or llama.cpp may drop those before punctuation, as it decodes
        fields |= {"normalizer.nfc": True} if {"type": "NFC"} in normalizers else {}
    elif architecture == "gemma4":
        fields = {"model": "gemma4", "merges": _merges(model), "add_space_prefix": False}
    else:
        scores = _scores(tokens, model, folder / SENTENCEPIECE)
        fields = {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": _adds_space(described)}
    return {"model": fields["model"], "tokens": tokens, "token_type": types} | fields


def _state(step: Any) -> Any:
    return json.loads(step.__getstate__()) if step else {}


def _steps(normalizer: Fields) -> Iterator[Fields]:
    yield normalizer
    for each in normalizer.get("normalizers", ()):
        yield from _steps(each)


def _tokens(described: Described, model: Fields, size: int) -> tuple[list[str], list[int]]:
    """Added tokens that have no row are left out, as Gemma 3's for images is from its smallest model."""
    vocabulary = described.vocabulary
    if not vocabulary.added >= set(range(size, vocabulary.size)):
        raise ModelFileError(f"its tokenizer has {vocabulary.size:,} tokens, and its embeddings only {size:,} rows")
    spellings = [vocabulary.spell(token) for token in range(size)]
    has_spaces = not vocabulary.byte_level and model["type"] != "WordPiece"
    unknown = model.get("unk_id", described.backend.token_to_id(model.get("unk_token") or "")) if has_spaces else None

    def type_of(token: int, spelling: str | None) -> int:
        if not spelling:
            return UNUSED
        if token == unknown:
            return UNKNOWN
        if token in vocabulary.controls:
            return USER_DEFINED if spelling in PRINTED_CONTROLS else CONTROL
        if has_spaces and BYTE_TOKEN.fullmatch(spelling):
            return BYTE
        # llama.cpp prints a token that is found whole just as it is spelt.
        return USER_DEFINED if token in vocabulary.added and not (has_spaces and SPACE in spelling) else NORMAL

    types = [type_of(token, spelling) for token, spelling in enumerate(spellings)]
    return [spelling or f"[PAD{token}]" for token, spelling in enumerate(spellings)], types


def _merges(model: Fields) -> list[str]:
    return [" ".join(pair) for pair in model["merges"]]


def _pretokenizer(architecture: str, described: Described, chosen: str | None) -> str:
    """The one that cuts text as the folder's does, and if there is a choice, that treats whole words alike."""
    if chosen is not None:
        find_pretokenizer(chosen, "", "")
        return chosen

    def words(cutter: Any) -> list[list[str]]:
        return [[word for word, _ in cutter.pre_tokenize_str(text)] for text in PROBES] if cutter else []

    own = words(described.backend.pre_tokenizer)
    alike = [name for name, family in PRETOKENIZERS.items() if words(word_cutter(family)) == own]
    if not alike:
        find_pretokenizer(None, "", "its tokenizer cuts text into words in a way that lanewise knows no GGUF name for")
    whole_words, usual = described.backend.model.ignore_merges, _OWN_PRETOKENIZERS.get(architecture)
    return max(alike, key=lambda name: (PRETOKENIZERS[name].whole_words == whole_words, name == usual))


def _scores(tokens: list[str], model: Fields, original: Path) -> list[float]:
    """SentencePiece's own if the merges follow them, or else ones that put the merges in the same order."""
    merged = [left + right for left, right in model["merges"]]
    scores = {piece.piece: piece.score for piece in read_sentencepiece(original).pieces} if original.exists() else {}
    in_turn = [scores.get(token, _LEAST_SCORE) for token in merged]
    if not scores or in_turn != sorted(in_turn, reverse=True):
        scores = {token: float(-rank) for rank, token in enumerate(dict.fromkeys(merged))}
    return [scores.get(token, _LEAST_SCORE) for token in tokens]


def _adds_space(described: Described) -> bool:
    backend = described.backend
    first = backend.encode("a", add_special_tokens=False).ids[0]
    return described.vocabulary.piece(first).startswith(b" ")


def _wordpiece(tokens: list[str], types: list[int], normalizers: list[Fields]) -> Fields:
    spelt = [text if type == CONTROL else to_gguf_spelling(text) for text, type in zip(tokens, types, strict=True)]
    switches = next((step for step in normalizers if step.get("type") == "BertNormalizer"), {})
    lowercase, strip_accents = switches.get("lowercase", False), switches.get("strip_accents")
    return {
        "model": "bert",
        "tokens": spelt,
        "normalizer.lowercase": lowercase,
        "normalizer.strip_accents": lowercase if strip_accents is None else strip_accents,
    }


def _unigram(described: Described, model: Fields, size: int, normalizers: list[Fields]) -> Fields:
    scores = [float(score) for _, score in model["vocab"][:size]]
    one_space, two_spaces = (described.backend.encode(text).ids for text in ("a a", "a  a"))
    fields = {
        "model": "t5",
        "pre": "default",
        "scores": scores + [0.0] * (size - len(scores)),
        "add_space_prefix": _adds_space(described),
        "remove_extra_whitespaces": one_space == two_spaces,
    }
    charsmap = next(filter(None, (step.get("precompiled_charsmap") for step in normalizers)), None)
    return fields | ({"precompiled_charsmap": b64decode(charsmap)} if charsmap else {})
