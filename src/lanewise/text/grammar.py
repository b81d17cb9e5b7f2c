"""Output that follows a JSON schema, a regular expression or a grammar, through llguidance."""

import json
import re
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import any_to_lark
from numpy.typing import NDArray

from lanewise.text.failures import SchemaError
from lanewise.text.vocabulary import LEAD, Vocabulary

GAP = r"[ \t\n]{1,40}"  # with no bound, a model that would rather write prose writes spaces for ever
MAX_SIZE = 1 << 20  # characters of a schema, a regular expression or a grammar
_ABOUT_ONE_OF = re.compile(r"Enable 'coerce_one_of'.*")  # which is no option of ours

Grammar = dict[str, Any]  # one of those in llguidance's list


def answer_grammar(schema: Mapping[str, Any] | None, regex: str | None, grammar: str | None) -> Grammar | None:
    """For whichever is given."""
    if schema is not None:
        try:
            text = json.dumps(dict(schema), allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise SchemaError(f"the schema is not JSON: {error}") from None
        listed = LLMatcher.grammar_from_json_schema(_within_limit("schema", text), defaults={"whitespace_pattern": GAP})
    elif regex is not None:
        listed = LLMatcher.grammar_from_regex(_within_limit("regex", regex))
    elif grammar is not None:
        return {"lark_grammar": _as_lark(_within_limit("grammar", grammar))}
    else:
        return None
    return {**json.loads(listed)["grammars"][0]}


def _within_limit(name: str, text: str) -> str:
    if len(text) > MAX_SIZE:
        raise SchemaError(f"the {name} has {len(text):,} characters, and the limit is {MAX_SIZE:,}")
    return text


def _as_lark(grammar: str) -> str:
    try:
        return any_to_lark(grammar)
    except Exception as error:  # which is all that the converter raises
        raise SchemaError(f"the grammar is neither Lark nor GBNF: {error!s:.300}") from None


class Constraint:
    """Follows one reply, and tells which tokens may come next. `name` is what its errors blame."""

    def __init__(self, tokens: LLTokenizer, grammars: Sequence[Grammar], ends: Set[int], name: str) -> None:
        limits = LLParserLimits(verbose_errors=False)
        self._matcher = LLMatcher(tokens, json.dumps({"grammars": grammars}), log_level=0, limits=limits)
        self._size, self._ends, self._name = tokens.eos_token, ends, name
        self._check()

    @property
    def is_complete(self) -> bool:
        """Whether nothing more can follow."""
        return self._matcher.is_stopped()

    def allowed(self, size: int) -> NDArray[np.bool_]:
        """For each of a model's `size` tokens. Those that end a reply are allowed where the text could end."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=size, bitorder="little").view(np.bool_)
        allowed[self._size :] = False
        allowed[[end for end in self._ends if end < size]] = self._matcher.is_accepting()
        if not allowed.any():
            raise SchemaError(f"{self._name} cannot be followed: the model has no token for what must come next")
        return allowed

    def forced(self) -> list[int]:
        """The next tokens, as far as it leaves no choice."""
        return self._matcher.compute_ff_tokens()

    def consume(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def take_back(self, count: int) -> None:
        self._matcher.rollback(count)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = _ABOUT_ONE_OF.sub("Use anyOf", " ".join(self._matcher.get_error().split()))
            raise SchemaError(f"{self._name} cannot be followed: {cause:.300}")


class Grammars:
    """Makes constraints for one vocabulary, which it indexes on first use: that takes up to a second."""

    def __init__(self, vocabulary: Vocabulary, encode: Callable[[str], list[int]]) -> None:
        self._vocabulary, self._encode = vocabulary, encode
        self._tokens: LLTokenizer | None = None

    def constraint(self, grammars: Sequence[Grammar], ends: Set[int], name: str) -> Constraint:
        if self._tokens is None:
            wrapped = TokenizerWrapper(_Tokens(self._vocabulary, self._encode))
            self._tokens = LLTokenizer(wrapped, slices=LLTokenizer.json_slices())
        return Constraint(self._tokens, grammars, ends, name)


class _Tokens:
    """A vocabulary as llguidance asks for it. It needs an end token, and gets one of its own after the last."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, encode: Callable[[str], list[int]]) -> None:
        pieces = [vocabulary.piece(token) for token in range(vocabulary.size)]
        self.tokens = [*pieces, b"<end>"]
        self.eos_token_id = vocabulary.size
        self.special_token_ids = [*vocabulary.controls, self.eos_token_id]  # which a grammar can only name
        self._encode, self._skipped = encode, len(encode(LEAD))
        plain = ((token, piece) for token, piece in enumerate(pieces) if token not in vocabulary.controls)
        self._bytes = {piece[0]: token for token, piece in plain if len(piece) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """Tokens for exactly these bytes, even where encoding would normalise them."""
        tokens = self._encode(LEAD + text.decode())[self._skipped :]
        is_exact = b"".join(self.tokens[token] for token in tokens) == text
        return tokens if is_exact else [self._bytes[byte] for byte in text if byte in self._bytes]
