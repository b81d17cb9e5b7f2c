"""Kinds of option that several commands share."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter, Token, validators

from lanewise.cli.reading import decode
from lanewise.engine.loading.load import check_architecture, load
from lanewise.engine.loading.sizes import parse_size
from lanewise.engine.model import Drafter, Model
from lanewise.engine.sampling.options import NAMES, Options
from lanewise.files.sources import Source, find_source

Repeatable = Parameter(negative=())
Count = Annotated[int, Parameter(validator=validators.Number(gte=1))]
Rounds = Annotated[int, Parameter(validator=validators.Number(gte=3))]
Flag = Annotated[bool, Parameter(negative=())]
Variables = Annotated[
    tuple[str, ...],
    Parameter(
        negative=(), show_default=False, help="NAME=VALUE for the chat template: enable_thinking=false. Repeatable."
    ),
]
_DRAFT_WORDS: dict[str, Drafter] = {"auto": "auto", "lookup": "lookup", "none": None}
_DRAFTS_SHARE = 0.25  # of --memory
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}


def _file_or_text(given: str) -> str:
    return decode(Path(given).read_bytes(), given) if os.path.exists(given) else given


def _json_object(_: object, tokens: Sequence[Token]) -> Any:
    try:
        return json.loads(_file_or_text(tokens[0].value))
    except json.JSONDecodeError as error:
        raise ValueError(f"it is neither a file of JSON nor JSON itself: {error}") from None


JsonObject = Annotated[dict[str, Any] | None, Parameter(converter=_json_object, accepts_keys=False, n_tokens=1)]


@Parameter(name="*", group="Generating", negative=())
@dataclass(frozen=True, kw_only=True)
class Sampling(Options):
    """The options that a command line has to spell in its own way.

    Args:
        logit_bias: JSON such as {"1734": -100}, or a file with it: what to add to these tokens' logits.
        stop: Text at which to end. It is left out. Repeatable.
        stop_token: The id of a token at which to end. Repeatable.
        schema: A JSON schema for the text to follow, or a file with one.
        grammar: A grammar for the text to follow, in Lark or GBNF, or a file with one.
    """

    logit_bias: JsonObject = None  # type: ignore[assignment]  # its keys are texts until they are checked
    stop: Annotated[tuple[str, ...], Parameter(show_default=False)] = ()
    schema: JsonObject = None
    stop_token: Annotated[tuple[int, ...], Parameter(show_default=False)] = ()

    def options(self) -> Options:
        given = {name: getattr(self, name) for name in NAMES}
        given["stop"] += self.stop_token
        given["grammar"] = self.grammar and _file_or_text(self.grammar)
        return Options(**given)


USUAL_SAMPLING = Sampling()


@Parameter(name="*", group="Tools")
@dataclass(frozen=True, kw_only=True)
class Tools:
    """What the model may call.

    Args:
        tools: A JSON list of tools in OpenAI's shape, or a file with one.
        tool_choice: auto, none, required, or a tool's name.
    """

    tools: Annotated[Any, Parameter(converter=_json_object, accepts_keys=False, n_tokens=1)] = None
    tool_choice: str | None = None

    @property
    def keywords(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


@Parameter(name="*", group="Loading")
@dataclass(frozen=True, kw_only=True)
class Loading:
    """How to load a model.

    Args:
        revision: For a hub name: a branch, a tag or a commit.
        quantize: Q8_0, Q4_K or Q4_0, for a model that is stored as floats.
        threads: The most to use. By default, the usable cores.
        context: The most tokens in a sequence. By default, the model's own limit.
        memory: The most for weights and cache, such as 8G. A draft model gets a quarter. By default, what is free.
        layout: By default, the fastest that fits in memory.
        chat_template: A Jinja template, or a file with one, in place of the model's own.
        pretokenizer: For a GGUF file that does not name its own, such as llama-bpe.
        adapter: A LoRA adapter to apply: a PEFT folder, a .gguf file, or a hub name.
        cache: The type of the keys and values: F16, which is the default, or Q8_0 for half the memory.
        assistant: For Gemma 4, the small model that guesses its next tokens.
    """

    revision: str | None = None
    quantize: str | None = None
    threads: int | None = None
    context: int | None = None
    memory: str | None = None
    layout: Literal["compact", "expanded", "mapped"] | None = None
    chat_template: str | None = None
    pretokenizer: str | None = None
    adapter: str | None = None
    cache: str | None = None
    assistant: str | None = None

    @cached_property  # since the file may be a pipe
    def template(self) -> str | None:
        return self.chat_template and _file_or_text(self.chat_template)

    def find(self, source: str) -> Source:
        return find_source(source, self.revision, check_architecture)

    def load(self, source: str, memory: int | None = None) -> Model:
        return load(
            source,
            self.threads,
            self.context,
            quantize=self.quantize,
            layout=self.layout,
            memory=memory or self.memory,
            revision=self.revision,
            chat_template=self.template,
            pretokenizer=self.pretokenizer,
            adapter=self.adapter,
            cache=self.cache,
            assistant=self.assistant,
        )

    def load_with_draft(self, source: str, draft: str) -> tuple[Model, Drafter]:
        if self.assistant and draft != "auto":
            raise ValueError("--assistant is what guesses, so it cannot go with --draft")
        if draft in _DRAFT_WORDS:
            return self.load(source), _DRAFT_WORDS[draft]
        path, named_format = find_source(draft, check=check_architecture)
        own, drafts = self._memory_shares()
        model = self.load(source, own)
        if path.is_dir():
            return model, load(draft, self.threads, memory=drafts, quantize=named_format or self.quantize)
        return model, load(draft, self.threads, memory=drafts, pretokenizer=self.pretokenizer)

    def _memory_shares(self) -> tuple[int | None, int | None]:
        """The model's, and its draft's."""
        if self.memory is None:
            return None, None
        total = parse_size("memory", self.memory)
        drafts = int(total * _DRAFTS_SHARE)
        return total - drafts, drafts


def template_variables(assignments: Iterable[str]) -> dict[str, Any]:
    """A value is JSON if it can be, and otherwise text."""
    variables = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals or not name.isidentifier():
            raise ValueError(f"--var must be NAME=VALUE, such as enable_thinking=false, not {assignment!r}")
        try:
            variables[name] = json.loads(value)
        except ValueError:
            variables[name] = _PYTHON_CONSTANTS.get(value, value)
    return variables


def parse_shape(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text)):
        raise ValueError(f"--shape must be ROWSxCOLUMNS, such as 1024x4096, not {text!r}")
    return int(match[1]), int(match[2])
