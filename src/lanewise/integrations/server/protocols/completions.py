"""OpenAI's `/v1/completions`."""

import asyncio
import codecs
from collections.abc import AsyncIterator, Sequence
from math import nan
from typing import Annotated, NamedTuple

from pydantic import Field, StrictInt

from lanewise.engine.model import Model
from lanewise.engine.sampling.logprobs import MAX_TOP_LOGPROBS, Logprob
from lanewise.integrations.server.body import Many, given
from lanewise.integrations.server.jobs import Answer, Job
from lanewise.integrations.server.protocols.openai import Generating, as_events, heading, usage_of
from lanewise.integrations.server.service import Exchange
from lanewise.integrations.server.wire import Json, Stream, finite
from lanewise.text import Tokenizer

type Tokens = Many[StrictInt]


class Completion(Generating):
    prompt: str | Tokens | Many[str] | Many[Tokens]
    max_tokens: int | None = 16
    suffix: str | None = None
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    special: bool = True  # editors spell out a model's control tokens here, and a client could send their ids anyway

    @property
    def prompts(self) -> Sequence[str | Tokens]:
        match self.prompt:
            case [str() | list(), *_] as several:
                return several  # type: ignore[return-value]
        return [self.prompt]  # type: ignore[list-item]

    def job(self) -> Job:
        if self.echo and self.suffix:
            raise ValueError("echo cannot go with suffix")
        reading = {"suffix": self.suffix} if self.suffix else {"special": self.special}
        options = self.options() | reading | given(top_logprobs=self.logprobs)
        return Job(model=self.model, prompts=self.prompts, options=options, n=self.n)


class _Echo(NamedTuple):
    text: str = ""
    logprobs: Sequence[Logprob] = ()


async def answer(exchange: Exchange, completion: Completion) -> Json | Stream:
    job = completion.job()
    echoes = [_Echo()] * len(job.prompts)
    if completion.echo:  # first, so that generating then finds each prompt in the cache
        _, model = exchange.service.find(job.model, "generate")
        exchange.reserve(len(job.prompts) * job.n)
        prompts = await asyncio.to_thread(_tokens, model, completion, job)
        echoes = await asyncio.gather(
            *(_echo(model, completion, *each) for each in zip(completion.prompts, prompts, strict=True))
        )
    started = await exchange.start(job)
    head, tokenizer = heading("cmpl-", "text_completion", started), started.model.tokenizer
    choices = [_Choice(index, tokenizer, completion, echoes[index // job.n]) for index in range(len(started.replies))]
    if completion.stream:
        return Stream(as_events(head, _chunks(started, choices), started, completion.stream_options))
    results = zip(choices, await started.results(), strict=True)
    whole = [choice.more(each.message["content"], each.logprobs, each.finish_reason) for choice, each in results]
    return head | {"choices": whole, "usage": usage_of(started.usage)}


def _tokens(model: Model, completion: Completion, job: Job) -> list[list[int]]:
    model.generate([0], **job.keywords(model)).cancel()  # a bad option is refused before the work of scoring
    return [model.prompt_tokens(prompt, special=completion.special) for prompt in completion.prompts]


async def _echo(model: Model, completion: Completion, prompt: str | Tokens, tokens: list[int]) -> _Echo:
    text = prompt if isinstance(prompt, str) else model.detokenize(tokens, special=True)
    if completion.logprobs is None or not tokens:
        return _Echo(text)
    return _Echo(text, [Logprob(tokens[0], nan, {}), *await model.prompt_logprobs(tokens, completion.logprobs)])


class _Choice:
    """Its first piece starts with any echo."""

    def __init__(self, index: int, tokenizer: Tokenizer, completion: Completion, echo: _Echo) -> None:
        self._index, self._tokenizer, self._echo = index, tokenizer, echo
        self._has_logprobs, self._offset = completion.logprobs is not None, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def more(self, text: str, logprobs: Sequence[Logprob], finish_reason: str | None = None) -> Json:
        echo, self._echo = self._echo, _Echo()
        described = self._described([*echo.logprobs, *logprobs]) if self._has_logprobs else None
        if described and echo.logprobs:  # nothing comes before the first token
            described["token_logprobs"][0] = described["top_logprobs"][0] = None
        return {"index": self._index, "text": echo.text + text, "logprobs": described, "finish_reason": finish_reason}

    def _described(self, logprobs: Sequence[Logprob]) -> Json:
        tokens, offsets = [self._spelling(each.token) for each in logprobs], []
        for each in logprobs:
            offsets.append(self._offset)
            self._offset += len(self._decoder.decode(self._tokenizer.piece(each.token)))
        tops = [{**each.top, each.token: each.logprob} for each in logprobs]
        return {
            "tokens": tokens,
            "token_logprobs": [finite(each.logprob) for each in logprobs],
            "top_logprobs": [{self._spelling(token): finite(value) for token, value in top.items()} for top in tops],
            "text_offset": offsets,
        }

    def _spelling(self, token: int) -> str:
        """Parts of characters are escaped, so that no two have the same key."""
        return self._tokenizer.piece(token).decode(errors="backslashreplace")


async def _chunks(started: Answer, choices: list[_Choice]) -> AsyncIterator[Json]:
    async for index, delta in started.deltas():
        if delta is None:
            yield choices[index].more("", (), started.replies[index].finish_reason)
        else:
            yield choices[index].more(delta.content, delta.logprobs)
