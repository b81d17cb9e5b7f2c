"""`Tokenizer`: text and conversations to tokens, and back."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from datetime import datetime
from functools import lru_cache, partial
from itertools import groupby
from operator import index, itemgetter
from typing import TYPE_CHECKING, Any

from lanewise.text.failures import BlameFile
from lanewise.text.framing import Frame, Pair
from lanewise.text.infill import Infill
from lanewise.text.quoting import MARKS, OWED_SPACE, Quoter, escape
from lanewise.text.replies.form import ReplyForm
from lanewise.text.replies.lark import Alphabet
from lanewise.text.replies.offer import checked_offer
from lanewise.text.replies.style import PLAIN_STYLE, Style
from lanewise.text.templates import Templates
from lanewise.text.vocabulary import LEAD, Reader, Vocabulary

if TYPE_CHECKING:
    import tokenizers

    from lanewise.text.grammar import Constraint, Grammar

_CHARACTERS_TO_TRY = 2  # for each token that is wanted
_MARGIN = 256  # tokens; cutting a text short changes only the last few
_WHITESPACE = re.compile(r"\s+")


class Tokenizer:
    """Made by `tokenizer_from_gguf` or `tokenizer_from_folder`. Threads may share one."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        vocabulary: Vocabulary,
        frame: Frame,
        *,
        stops: Iterable[int],
        templates: Templates,
        named_tokens: Mapping[str, str],  # for templates: "bos_token" and the like
        sampling: dict[str, Any],  # the model's own defaults, which are in the same files
        suppressed: Iterable[int] = (),
    ) -> None:
        # Not at the top, for a quick start; nor later, since a child that is forked during an import hangs on it.
        from tokenizers import models, normalizers

        from lanewise.text import conversation, grammar

        self.size = vocabulary.size
        self.bos, self.adds_bos = frame.bos, bool(frame.head)
        self.eos, self.adds_eos = frame.eos, bool(frame.tail)
        self.sampling = sampling
        self.suppressed = [token for token in suppressed if 0 <= token < self.size]
        self.stops = frozenset(stops)
        self.has_chat_template = bool(templates)
        self._backend, self._vocabulary = backend, vocabulary
        self._frame, self._templates = frame, templates

        controls = [vocabulary.spell(token) or "" for token in sorted(vocabulary.controls)]
        self._alphabet = Alphabet(dict(zip(controls, sorted(vocabulary.controls), strict=True)), grammar.GAP)
        self._quoter = quoter = Quoter(controls)
        ends = {spelling for token in self.stops if token < self.size and (spelling := vocabulary.spell(token))}
        prompter = partial(conversation.Prompter, named_tokens=named_tokens, quoter=quoter, ends=ends)
        self._prompter = lru_cache(maxsize=8)(prompter)
        # llguidance would never let go of a method of this object, which would then never be freed.
        self._grammars = grammar.Grammars(vocabulary, lambda text: _split(backend, quoter.quote(text)))

        # An owed space goes after the file's own steps, so that they add that space even if nothing follows it.
        unbreak, unescape = (normalizers.Replace(mark, meaning) for mark, meaning in MARKS.items())
        own = [backend.normalizer] if backend.normalizer else []
        backend.normalizer = normalizers.Sequence([unbreak, *own, normalizers.Replace(OWED_SPACE, ""), unescape])

        if not isinstance(backend.model, models.WordPiece):
            backend.model._resize_cache(0)  # each thread's cache of words would outlive the tokenizer, with megabytes
        # Files have several ways to ask for a space in front of text, so see what this one does.
        self._space_first = self._comes_back("a").startswith(b" ")
        # Where spaces only part words, one after a control token is all that keeps two texts apart.
        is_exact = self._space_first and b"  " in self._comes_back("a  a")
        control = next((each for each in controls if each.isprintable()), None) if is_exact else None
        self._space_after_added = control is not None and self._comes_back(f"{control}a").startswith(b" ")
        self._doubles_space = control is not None and self._comes_back(f"{control} a").startswith(b"  ")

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
        _check_text(text)
        protect = (lambda text: self._spaced(escape(text))) if special else self._quoter.quote
        tokens = self._with_one_bos(self._first_tokens(text, protect, most), self.adds_bos if bos is None else bos)
        if self.eos is not None and (self.adds_eos if eos is None else eos):
            tokens.append(self.eos)
        return tokens[:most]

    def encode_cut(self, text: str, most: int) -> list[int]:
        """As `encode(text)`, but a text of more than `most` tokens loses its end. The BOS and the EOS stay."""
        frame = self._frame
        return [*frame.head, *self._bare(text, frame.room(most)), *frame.tail]

    def encode_pair(self, first: str, second: str, most: int) -> Pair:
        """Two texts, framed as the model expects. To fit in `most` tokens, the longer loses its end first."""
        room = self._frame.room(most, is_pair=True)
        enough = most + 1
        return self._frame.pair(self._bare(first, enough), self._bare(second, enough), room)

    def encode_parts(self, parts: Sequence[tuple[str, bool]], most: int | None = None) -> list[int]:
        """The parts as one text, with no BOS or EOS added. Control tokens count only in those marked True, as trusted.

        `most` is as for `encode`.
        """
        for text, _ in parts:
            _check_text(text)
        runs = [("".join(text for text, _ in run), trusted) for trusted, run in groupby(parts, itemgetter(1))]

        def protect(start: str) -> str:
            protected, done = [], 0
            for text, trusted in runs:
                part = start[done : done + len(text)]
                protected.append(escape(part) if trusted else self._quoter.quote(part))
                done += len(text)
            return self._spaced("".join(protected))

        return self._first_tokens("".join(text for text, _ in runs), protect, most)[:most]

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | str = False,
        chat_template: str | None = None,
        clock: Callable[[], datetime] = datetime.now,
        most: int | None = None,
        **variables: Any,
    ) -> list[int]:
        """A conversation through a chat template, which also gets `variables`, such as `tools`.

        Args:
            add_generation_prompt: ends by opening a reply. That is the default, unless the last message is continued.
            continue_final_message: leaves the last message open. It may name a field, such as "reasoning_content".
            chat_template: a template's text or name, in place of the model's.
            clock: is called if the template asks for the date.
            most: as for `encode`.
        """
        if add_generation_prompt and continue_final_message:
            raise ValueError("add_generation_prompt opens a new message, so it cannot go with continue_final_message")
        continued = continue_final_message if isinstance(continue_final_message, str) else "content"
        opens_reply = not continue_final_message if add_generation_prompt is None else add_generation_prompt
        prompter = self._prompter(self._templates.source(chat_template, bool(variables.get("tools"))))
        text = prompter.prompt(messages, variables, opens_reply, continued if continue_final_message else None, clock)
        return self._with_one_bos(self._first_tokens(text, self._spaced, most), self.adds_bos)[:most]

    def encode_infill(self, prefix: str, suffix: str, most: int | None = None) -> tuple[list[int], frozenset[int]]:
        """A prompt for the text between the two, and the tokens that end that text. `most` is as for `encode`."""
        infill = Infill(self._backend.token_to_id)
        before = self._bare(prefix, most) if infill.spaces_prefix else self._unspaced(prefix, most)
        tokens = self._frame.head + infill.frame(before, self._unspaced(suffix, most))
        return tokens[:most], self.stops | infill.stops

    def template_variables(self, has_tools: bool = False) -> Set[str]:
        """The names that the model's chat template reads."""
        return self._prompter(self._templates.source(None, has_tools)).variables

    def reply_form(
        self,
        prompt_tokens: Sequence[int],
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = "auto",
        parallel_tool_calls: bool = True,
        chat_template: str | None = None,
    ) -> ReplyForm:
        """The parser and the grammar for the reply to a prompt from `encode_chat`. The options are OpenAI's."""
        offer = checked_offer(tools, tool_choice, parallel_tool_calls)
        style = PLAIN_STYLE
        if self.has_chat_template or chat_template is not None:
            style = self._prompter(self._templates.source(chat_template, bool(tools))).style
        return ReplyForm(style, style.stage(self._reply_so_far(prompt_tokens, style)), offer, self._alphabet)

    def decode(self, tokens: Iterable[int], *, special: bool = False) -> str:
        """Control tokens are left out, unless `special`. Bytes that are not UTF-8 become U+FFFD."""
        return self.reader(special=special).read(map(index, tokens)).decode(errors="replace")

    def reader(self, *, special: bool = False) -> Reader:
        return Reader(self._vocabulary, special, self._space_first, self._space_after_added)

    def constraint(self, grammars: Sequence[Grammar], name: str = "the grammar") -> Constraint:
        """For one reply. The first of the grammars may refer to the others by their names.

        One that is wrong, or that cannot be enforced, raises `ValueError`.
        """
        return self._grammars.constraint(grammars, self.stops, name)

    def piece(self, token: int) -> bytes:
        """A token's own bytes, which may be only part of a character. A control token is spelt out."""
        return self._vocabulary.piece(token)

    def _spaced(self, text: str) -> str:
        """SentencePiece models are trained with one space after a control token, written or not."""
        return self._quoter.owe_spaces(text) if self._doubles_space else text

    def _reply_so_far(self, prompt: Sequence[int], style: Style) -> str:
        if style.thinking is None:
            return ""  # only reasoning depends on it
        role = self._last_turn(_split(self._backend, style.header), style)
        turn = self._last_turn(prompt, style)
        if turn.startswith(role):
            return turn.removeprefix(role)
        return turn.rpartition(role)[2] if role.strip() else turn  # the turns are framed by plain text

    def _last_turn(self, tokens: Sequence[int], style: Style) -> str:
        """The text after the last control token that frames a turn."""
        for position in reversed(range(len(tokens))):
            token = tokens[position]
            if token in self._vocabulary.controls and not style.is_within_reply(self._vocabulary.spell(token) or ""):
                return self.decode(tokens[position + 1 :], special=True)
        return self.decode(tokens, special=True)

    def _unspaced(self, text: str, most: int | None) -> list[int]:
        """Without the space that SentencePiece would put in front."""
        _check_text(text)
        lead = LEAD if self._space_first else ""
        skipped = len(self._bare(lead, None))
        return self._bare(lead + text, None if most is None else most + skipped)[skipped:]

    def _bare(self, text: str, most: int | None) -> list[int]:
        return self.encode(text, bos=False, eos=False, most=most)

    def _first_tokens(self, text: str, protect: Callable[[str], str], most: int | None) -> list[int]:
        """All its tokens, or enough of them that the first `most` are those of the whole."""
        if most is not None and most < 0:
            raise ValueError(f"most must be at least 0, not {most}")
        enough = len(text) if most is None else most + _MARGIN
        length = _CHARACTERS_TO_TRY * enough
        while True:
            tokens = _split(self._backend, protect(_start(text, length)))
            # Several BOS at the start may yet become one.
            if length >= len(text) or len(self._with_one_bos(tokens, False)) >= enough:
                return tokens
            length *= 2

    def _with_one_bos(self, tokens: list[int], wanted: bool) -> list[int]:
        spelt = next((position for position, token in enumerate(tokens) if token != self.bos), len(tokens))
        return [self.bos, *tokens[spelt:]] if self.bos is not None and (wanted or spelt) else tokens

    def _comes_back(self, text: str) -> bytes:
        return Reader(self._vocabulary).read(_split(self._backend, text))


def _check_text(text: object) -> None:
    if not isinstance(text, str):
        raise TypeError(f"text must be a str, not {type(text).__name__}")


def _split(backend: tokenizers.Tokenizer, text: str) -> list[int]:
    with BlameFile("the model's tokenizer fails on this text"):
        text.encode()  # the user's text has been checked, but not what a template adds
        tokens: list[int] = backend.encode(text, add_special_tokens=False).ids
    return tokens


def _start(text: str, length: int) -> str:
    """How a run of whitespace is cut into words depends on whether a line ends in it, however far on."""
    run = _WHITESPACE.match(text, length)
    ends_line = run and any(text.find(end, *run.span()) >= 0 for end in "\r\n")
    return text[:length] + "\n" if ends_line else text[:length]
