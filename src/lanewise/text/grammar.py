"""Output that follows a JSON schema, through llguidance."""

import json
from collections.abc import Callable, Mapping, Set
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from lanewise.text.failures import SchemaError
from lanewise.text.vocabulary import Vocabulary

_GAP = r"[ \t\n]{1,40}"  # with no bound, a model that would rather write prose writes spaces for ever
_LEAD = "\x02"  # it merges with nothing, and takes the space that SentencePiece puts in front of a text


class Constraint:
    """Follows one reply, and tells which tokens may come next."""

    def __init__(self, tokens: LLTokenizer, schema: Mapping[str, Any], ends: Set[int]) -> None:
        try:
            text = json.dumps(dict(schema), allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise SchemaError(f"the schema is not JSON: {error}") from None
        grammar = LLMatcher.grammar_from_json_schema(text, defaults={"whitespace_pattern": _GAP})
        self._matcher = LLMatcher(tokens, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        self._size, self._ends = tokens.eos_token, ends
        self._check()

    @property
    def is_complete(self) -> bool:
        """Whether nothing more can follow."""
        return self._matcher.is_stopped()

    def allowed(self, size: int) -> NDArray[np.bool_]:
        """For each of a model's `size` tokens. Those that end a reply are allowed where the JSON could end."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=size, bitorder="little").view(np.bool_)
        allowed[self._size :] = False
        allowed[[end for end in self._ends if end < size]] = self._matcher.is_accepting()
        if not allowed.any():
            raise SchemaError("the schema cannot be followed: the model has no token for what must come next")
        return allowed

    def consume(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise SchemaError(f"the schema cannot be followed: {' '.join(self._matcher.get_error().split()):.300}")


class Grammars:
    """Makes constraints for one vocabulary, which it indexes on first use: that takes up to a second."""

    def __init__(self, vocabulary: Vocabulary, encode: Callable[[str], list[int]]) -> None:
        self._vocabulary, self._encode = vocabulary, encode
        self._tokens: LLTokenizer | None = None

    def constraint(self, schema: Mapping[str, Any], ends: Set[int]) -> Constraint:
        if self._tokens is None:
            wrapped = TokenizerWrapper(_Tokens(self._vocabulary, self._encode))
            self._tokens = LLTokenizer(wrapped, slices=LLTokenizer.json_slices())
        return Constraint(self._tokens, schema, ends)


class _Tokens:
    """A vocabulary as llguidance asks for it. It needs an end token, and gets one of its own after the last."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, encode: Callable[[str], list[int]]) -> None:
        pieces = [b"" if token in vocabulary.controls else vocabulary.piece(token) for token in range(vocabulary.size)]
        self.tokens = [*pieces, b"<end>"]
        self.eos_token_id = vocabulary.size
        self.special_token_ids = [self.eos_token_id]
        self._encode, self._skipped = encode, len(encode(_LEAD))
        self._bytes = {piece[0]: token for token, piece in enumerate(pieces) if len(piece) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """Tokens for exactly these bytes, even where encoding would normalise them."""
        tokens = self._encode(_LEAD + text.decode())[self._skipped :]
        is_exact = b"".join(self.tokens[token] for token in tokens) == text
        return tokens if is_exact else [self._bytes[byte] for byte in text if byte in self._bytes]
