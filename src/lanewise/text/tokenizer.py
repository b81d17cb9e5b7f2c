"""`Tokenizer`: text and conversations to tokens, and back."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from operator import index
from typing import TYPE_CHECKING, Any

from lanewise.text.failures import BlameFile
from lanewise.text.messages import check_conversation
from lanewise.text.quoting import MARKS, Quoter, escape
from lanewise.text.vocabulary import Reader, Vocabulary

if TYPE_CHECKING:
    import llguidance
    import tokenizers

    from lanewise.text.grammar import Constraint

_CHARACTERS_TO_TRY = 4  # for each token that is wanted
_MARGIN = 256  # tokens; cutting a text short changes only the last few


class Tokenizer:
    """Made by `tokenizer_from_gguf` or `tokenizer_from_folder`. Threads may share one."""

    def __init__(
        self,
        backend: "tokenizers.Tokenizer",
        vocabulary: Vocabulary,
        *,
        bos: int | None,
        adds_bos: bool,
        eos: int | None,
        adds_eos: bool,
        stops: Iterable[int],
        templates: Mapping[str, str],  # by name: "default", "tool_use"
        named_tokens: Mapping[str, str],  # for templates: "bos_token" and the like
        sampling: dict[str, Any],  # the model's own defaults, which are in the same files
    ) -> None:
        from tokenizers import normalizers

        self.size = vocabulary.size
        self.bos = bos
        self.adds_bos = adds_bos and bos is not None
        self.eos, self.adds_eos, self.sampling = eos, adds_eos, sampling
        self._indexed_tokens: llguidance.LLTokenizer | None = None
        self.stops = frozenset(stops)
        self.has_chat_template = "default" in templates
        self._backend, self._vocabulary = backend, vocabulary
        self._templates, self._named_tokens = templates, named_tokens

        controls = [vocabulary.spell(token) or "" for token in sorted(vocabulary.controls)]
        self._quoter = Quoter(controls)
        unquote = [normalizers.Replace(mark, meaning) for mark, meaning in MARKS.items()]
        backend.normalizer = normalizers.Sequence(unquote + ([backend.normalizer] if backend.normalizer else []))

        backend.model._resize_cache(0)  # each thread's cache of words would outlive the tokenizer, with megabytes in it
        # Files have several ways to ask for a space in front of text, so see what this one does.
        self._space_first = self._adds_space("a")
        control = next((each for each in controls if each.isprintable()), None)
        self._space_after_added = self._space_first and control is not None and self._adds_space(control + "a")

    def __repr__(self) -> str:
        return f"<Tokenizer, {self.size:,} tokens>"

    def encode(
        self,
        text: str,
        *,
        bos: bool | None = None,
        eos: bool | None = None,
        special: bool = False,
        most: int | None = None,
    ) -> list[int]:
        """Text that spells a control token stays text, unless `special`. A `bos` or `eos` of None is as the file asks.

        With `most`, it gives only the first that many tokens, and reads little more of the text than they cover.
        """
        if not isinstance(text, str):
            raise TypeError(f"text must be a str, not {type(text).__name__}")
        tokens = self._split_start(text, escape if special else self._quoter.quote, most)
        if self.eos is not None and (self.adds_eos if eos is None else eos):
            tokens.append(self.eos)
        return self._with_one_bos(tokens, self.adds_bos if bos is None else bos)[:most]

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        clock: Callable[[], datetime] = datetime.now,
        most: int | None = None,
        **variables: Any,
    ) -> list[int]:
        """A conversation through the model's chat template, which alone can supply control tokens.

        `clock` is called if the template asks for the date.
        """
        from lanewise.text.chat import render

        if not self.has_chat_template:
            raise ValueError("this model has no chat template: give it a plain prompt, or use an instruct model")
        check_conversation(messages)
        name = "tool_use" if variables.get("tools") and "tool_use" in self._templates else "default"
        given = self._quoter.quote_all(
            {"messages": list(messages), "add_generation_prompt": add_generation_prompt, **variables}
        )
        text = render(self._templates[name], {"tools": None, "documents": None, **self._named_tokens, **given}, clock)
        return self._with_one_bos(self._split_start(text, str, most), self.adds_bos)[:most]

    def decode(self, tokens: Iterable[int], *, special: bool = False) -> str:
        """Control tokens are left out, unless `special`. Bytes that are not UTF-8 become U+FFFD."""
        return self.reader(special=special).read(map(index, tokens)).decode(errors="replace")

    def reader(self, *, special: bool = False) -> Reader:
        return Reader(self._vocabulary, special, self._space_first, self._space_after_added)

    def constraint(self, schema: Mapping[str, Any]) -> "Constraint":
        """For one reply. A schema that is wrong, or that cannot be enforced, raises `ValueError`."""
        from lanewise.text.grammar import Constraint, index_tokens

        if self._indexed_tokens is None:
            self._indexed_tokens = index_tokens(self._vocabulary, lambda text: self.encode(text, bos=False, eos=False))
        return Constraint(self._indexed_tokens, schema, self.stops)

    def _split_start(self, text: str, protect: Callable[[str], str], most: int | None) -> list[int]:
        """All its tokens, or enough of them that the first `most` are those of the whole."""
        if most is not None:
            if most < 0:
                raise ValueError(f"most must be at least 0, not {most}")
            enough = most + _MARGIN
            length = _CHARACTERS_TO_TRY * enough
            while length < len(text):
                if len(tokens := self._split(protect(text[:length]))) >= enough:
                    return tokens
                length *= 2
        return self._split(protect(text))

    def _split(self, text: str) -> list[int]:
        with BlameFile("the model's tokenizer fails on this text"):
            text.encode()  # the user's text has been checked, but not what a template adds
            tokens: list[int] = self._backend.encode(text, add_special_tokens=False).ids
        return tokens

    def _with_one_bos(self, tokens: list[int], wanted: bool) -> list[int]:
        spelt = next((position for position, token in enumerate(tokens) if token != self.bos), len(tokens))
        return [self.bos, *tokens[spelt:]] if self.bos is not None and (wanted or spelt) else tokens

    def _adds_space(self, text: str) -> bool:
        return Reader(self._vocabulary).read(self._split(text)).startswith(b" ")
