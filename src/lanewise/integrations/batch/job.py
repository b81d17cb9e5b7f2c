"""From lines to records. A record depends on its own line alone, so any process gives the same bytes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import date, datetime, time
from functools import partial
from hashlib import blake2b
from typing import Any

from lanewise.engine.model import Drafter, Model
from lanewise.engine.sampling.options import NAMES, Options
from lanewise.integrations.batch.lines import Line, parse, windows
from lanewise.integrations.batch.records import DATE, record
from lanewise.integrations.batch.requests import Fields, Request, read_request
from lanewise.integrations.batch.results import Result, of_reply, of_scores
from lanewise.text.prompts import check_framing, frame, opening

_WINDOW_BYTES = 4 << 20


@dataclass(frozen=True, kw_only=True)
class Task:
    """What is asked of each line."""

    sampling: Options = field(default_factory=Options)
    system: str | None = None
    raw: bool = False
    special: bool = False
    score: bool = False
    logprobs: bool = False
    variables: Fields = field(default_factory=dict)  # for the chat template
    only_fields: tuple[str, ...] | None = None  # if given, a line's other fields are data, whatever their names

    def __post_init__(self) -> None:
        check_framing(self.system, self.raw)


@dataclass(frozen=True)
class _Work:
    """What the model is to do for a line."""

    prompt: Any  # to generate from; or the tokens to score
    logprobs: bool
    options: Fields = field(default_factory=dict)  # for generating
    first: int = 1  # of the tokens that are scored


class _Clock:
    """Stands at the start of a day. Once a template has read it, the line's record says which day that was."""

    def __init__(self, day: date) -> None:
        self._day, self.noted = day, dict[str, Any]()

    def __call__(self) -> datetime:
        self.noted[DATE] = self._day.isoformat()
        return datetime.combine(self._day, time())


@dataclass(frozen=True)
class Job:
    tag: str  # marks its records
    task: Task
    model: Model
    batch: int = 16
    draft: Drafter = "auto"
    today: date = field(default_factory=date.today)  # for chat templates, wherever and whenever a line is answered

    def check(self) -> None:
        """Refuses an option that would fail every line, before the output has a record and belongs to this job."""
        if self.task.variables:
            prompt = frame("", self.model.tokenizer, self.task.system, self.task.raw)
            self.model.prompt_tokens(prompt, **self.task.variables)
        if not self.task.score:
            self.model.generate([0], **vars(self.task.sampling)).cancel()

    def answer(self, lines: Iterable[Line]) -> Iterator[bytes]:
        """Each line's record, in order. A lack of memory is no fault of a line's, so it raises."""
        for window in windows(lines, _WINDOW_BYTES):
            clocks = [_Clock(self.today) for _ in window]
            prepared = [*map(self._prepare, window, clocks, strict=True)]
            works = [work for _, work in prepared if not isinstance(work, Exception)]
            results = self._score(works) if self.task.score else self._generate(works)
            for line, clock, (fields, work) in zip(window, clocks, prepared, strict=True):
                result, error = ({}, work) if isinstance(work, Exception) else next(results)
                if isinstance(error, MemoryError):
                    raise MemoryError(f"line {line.number}: {error}. Given more memory, the job resumes there")
                failure = {} if error is None else {"error": str(error), "line": line.number}
                yield record(self.tag, line.position, fields, clock.noted | result | failure)

    def _prepare(self, line: Line, clock: _Clock) -> tuple[Fields, _Work | Exception]:
        """A line's fields; and its work, or what is wrong with it."""
        fields: Fields = {}
        try:
            fields = parse(line.text)
            only = self.task.only_fields
            request = read_request({name: value for name, value in fields.items() if only is None or name in only})
            logprobs = self.task.logprobs if request.logprobs is None else request.logprobs
            if self.task.score:
                tokens, first = self._to_score(request, partial(self._tokens, request=request, clock=clock))
                return fields, _Work(tokens, logprobs, first=first)
            prompt = self._prompt(request, self.task.raw)
            options = {**self._options(request, line), **self._reading(prompt, request, clock)}
            return fields, _Work(prompt, logprobs, options)
        except (TypeError, ValueError) as error:
            return fields, error

    def _prompt(self, request: Request, raw: bool) -> str | list[Any]:
        """Text to continue, or messages."""
        texts = request.texts
        if ("prompt" in texts) == ("messages" in texts):
            raise ValueError('it needs exactly one of "prompt" and "messages"')
        own = _text(texts, "system") if "system" in texts else None
        system = self.task.system if own is None else own
        if "prompt" in texts:
            if system is not None and (self.task.raw or request.raw):
                raise ValueError('"system" needs the chat template, which is left out for text that is to be continued')
            return frame(_text(texts, "prompt"), self.model.tokenizer, system, raw or request.raw)
        match texts["messages"]:
            case [{"role": "system" | "developer"} as first, *_] as messages:
                return [*opening(None if own == first.get("content") else own), *messages]
            case [_, *_] as messages:
                return [*opening(system), *messages]
        raise TypeError('"messages" must be a list of one or more objects with a role and content')

    def _tokens(self, prompt: str | list[Any], *, request: Request, clock: _Clock, finished: bool = False) -> list[int]:
        return self.model.prompt_tokens(prompt, finished=finished, **self._reading(prompt, request, clock))

    def _reading(self, prompt: str | list[Any], request: Request, clock: _Clock) -> dict[str, Any]:
        """The keywords that say how a prompt becomes tokens."""
        variables = {**self.task.variables, **request.variables}
        if taken := [name for name in variables if name in NAMES]:
            raise ValueError(f"{taken[0]!r} is an option of generating, and not a variable of the chat template")
        return variables | ({"special": self.task.special} if isinstance(prompt, str) else {"clock": clock})

    def _options(self, request: Request, line: Line) -> Fields:
        digest = blake2b(f"{self.task.sampling.seed or 0} {line.position}".encode(), digest_size=8).digest()
        return {**vars(self.task.sampling), "seed": int.from_bytes(digest), **request.options}

    def _to_score(self, request: Request, tokenize: Callable[..., list[int]]) -> tuple[list[int], int]:
        """The tokens, and the first that counts."""
        if "completion" not in request.texts:
            return tokenize(self._prompt(request, raw=True), finished=True), 1
        prompt, completion = self._prompt(request, self.task.raw), _text(request.texts, "completion")
        both = (
            prompt + completion if isinstance(prompt, str) else [*prompt, {"role": "assistant", "content": completion}]
        )
        before, whole = tokenize(prompt), tokenize(both, finished=True)
        # A token may span the join, and then it counts as the completion's.
        differing = (index for index, (old, new) in enumerate(zip(before, whole, strict=False)) if old != new)
        return whole, max(next(differing, len(before)), 1)

    def _generate(self, works: list[_Work]) -> Iterator[Result]:
        requests = ((work.prompt, work.options) for work in works)
        outcomes = self.model.generate_each(requests, batch=self.batch, draft=self.draft)
        return map(of_reply, outcomes, (work.logprobs for work in works), strict=False)

    def _score(self, works: list[_Work]) -> Iterator[Result]:
        outcomes = self.model.score_each(((work.prompt, work.first) for work in works), batch=self.batch)
        for work, scores in zip(works, outcomes, strict=True):
            yield of_scores(work.prompt[work.first :], scores, work.logprobs)


def _text(given: Fields, name: str) -> str:
    if not isinstance(text := given[name], str):
        raise TypeError(f'"{name}" must be text, not {type(text).__name__}')
    return text
