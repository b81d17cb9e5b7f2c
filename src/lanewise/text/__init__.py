"""Tokenizers, chat templates and streaming text."""

from lanewise.text.framing import Pair
from lanewise.text.from_folder import tokenizer_from_folder
from lanewise.text.from_gguf import tokenizer_from_gguf
from lanewise.text.stream import TextStream
from lanewise.text.tokenizer import Tokenizer

__all__ = ["Pair", "TextStream", "Tokenizer", "tokenizer_from_folder", "tokenizer_from_gguf"]
