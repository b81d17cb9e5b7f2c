"""What each token stands for, and the way back from tokens to bytes."""

import re
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, field

SPACE = "▁"  # as SentencePiece writes it
LEAD = "\x02"  # it merges with nothing, and takes the space that SentencePiece puts in front of a text

# Files often declare one end token and use another, so these count wherever they are found, as in llama.cpp.
_END_NAMES = (
    *("<|endoftext|>", "<|end_of_text|>", "<eos>", "[EOS]", "<\uff5cend▁of▁sentence\uff5c>"),
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<end_of_utterance>"),
    *("<EOT>", "_<EOT>", "[EOT]", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<|fim_repo|>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
)

# Control tokens that some GGUF files call plain text. Gemma 4's are marked so only to make llama.cpp print them.
PRINTED_CONTROLS = "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>'
MISLABELLED_CONTROLS = "<start_of_turn>", "<|im_start|>", *PRINTED_CONTROLS

# Byte-level BPE spells a byte that is visible in Latin-1 as itself, and the others in order from U+0100.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_LETTER_BYTES = {chr(byte): bytes([byte]) for byte in range(256) if byte not in _INVISIBLE} | {
    chr(0x100 + index): bytes([byte]) for index, byte in enumerate(_INVISIBLE)
}
BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


def end_tokens(find: Callable[[str], int | None], controls: Set[int]) -> set[int]:
    """The tokens whose names say that they end a text or a reply."""
    ends = {token for name in _END_NAMES if (token := find(name)) is not None}
    if find("<|return|>") is not None and find("<|call|>") is not None:
        ends -= {find("<|end|>")}  # gpt-oss: it ends one message of a reply, such as the reasoning
    # Qwen and Gemma have this one as a plain HTML tag.
    return ends | {token for token in controls & {find("</s>")} if token is not None}


def looks_like_control(added: str) -> bool:
    """For a folder's added tokens: DeepSeek's do not call even the one that opens a user's turn special."""
    return added in MISLABELLED_CONTROLS or (added.startswith("<\uff5c") and added.endswith("\uff5c>"))


@dataclass(frozen=True)
class Vocabulary:
    size: int
    spell: Callable[[int], str | None]  # a token as the file writes it; None for padding
    byte_level: bool  # or else SentencePiece or WordPiece
    added: Set[int]  # found whole in text, before the rest is split
    controls: Set[int]  # the added tokens that are not text
    subword_prefix: str | None = None  # WordPiece's, on each piece that does not start a word
    _pieces: dict[int, bytes] = field(default_factory=dict, init=False, repr=False, compare=False)

    def piece(self, token: int) -> bytes:
        if token not in self._pieces:
            self._pieces[token] = self._find_piece(token)
        return self._pieces[token]

    def _find_piece(self, token: int) -> bytes:
        if token < 0:
            raise ValueError(f"a token id cannot be negative, and this one is {token}")
        spelling = (self.spell(token) if token < self.size else None) or ""
        if token in self.controls or (self.byte_level and token in self.added):
            return _utf8(spelling)
        if self.byte_level:
            return b"".join([_LETTER_BYTES.get(letter) or _utf8(letter) for letter in spelling])
        if spelling and (prefix := self.subword_prefix) is not None:
            return _utf8(spelling.removeprefix(prefix) if spelling.startswith(prefix) else f" {spelling}")
        if byte := BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        return _utf8(spelling.replace(SPACE, " "))


@dataclass
class Reader:
    """Turns successive tokens into bytes, less the spaces that SentencePiece put in front when encoding."""

    vocabulary: Vocabulary
    special: bool = False
    space_due: bool = False
    space_after_added: bool = False

    def read(self, tokens: Iterable[int]) -> bytes:
        vocabulary, pieces = self.vocabulary, []
        for token in tokens:
            piece = vocabulary.piece(token)
            if token in vocabulary.controls:
                piece = piece if self.special else b""
                self.space_due = self.space_after_added or (self.space_due and not piece)
            elif token in vocabulary.added:
                self.space_due = self.space_after_added
            elif piece and self.space_due:
                piece, self.space_due = piece.removeprefix(b" "), False
            pieces.append(piece)
        return b"".join(pieces)


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
