"""What OpenAI's chat completions and completions have in common, with the fields that other servers have added."""

import time
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, FailFast, Field

from lanewise.engine.reply import Usage
from lanewise.integrations.openai import schema_of
from lanewise.integrations.server import limits
from lanewise.integrations.server.body import Body, Many, Stop, Stops, given
from lanewise.integrations.server.jobs import Answer
from lanewise.integrations.server.wire import Json, event, new_id

ABOUT_DELIVERY = frozenset(
    (
        *("user", "metadata", "store", "service_tier", "prediction", "safety_identifier", "prompt_cache_key"),
        *("prompt_cache_retention", "cache_prompt", "keep_alive"),
    )
)
_AS_THEY_ARE = (
    *("max_tokens", "temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("logit_bias", "ignore_eos", "regex"),
)


def _also(*names: str) -> Any:
    return Field(None, validation_alias=AliasChoices(*names))


class StreamOptions(Body):
    harmless = frozenset({"include_obfuscation"})
    include_usage: bool = False


class Generating(Body):
    harmless = ABOUT_DELIVERY
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=limits.CHOICES)] = 1
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = _also("repetition_penalty", "repeat_penalty")
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[dict[str, float], FailFast()] | None = None
    seed: int | None = None
    stop: Stop | Stops = []
    stop_token_ids: Annotated[Many[int], Field(max_length=limits.STOPS)] = []
    ignore_eos: bool | None = None
    response_format: Json | None = None
    json_schema: Json | None = _also("json_schema", "guided_json")
    regex: str | None = _also("regex", "guided_regex")
    grammar: str | None = _also("grammar", "guided_grammar")
    best_of: Literal[1] = 1

    def options(self) -> Json:
        schemas = [each for each in (self.json_schema, schema_of(self.response_format)) if each is not None]
        if len(schemas) > 1:
            raise ValueError("give only one of json_schema and response_format")
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return given(
            **{name: getattr(self, name) for name in _AS_THEY_ARE},
            top_k=0 if self.top_k == -1 else self.top_k,
            seed=None if self.seed is None else self.seed % 2**64,
            stop=[*filter(None, stops), *self.stop_token_ids],
            schema=next(iter(schemas), None),
            grammar=self.grammar or None,
        )


def usage_of(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def heading(prefix: str, kind: str, answer: Answer) -> Json:
    return {"id": new_id(prefix), "object": kind, "created": int(time.time()), "model": answer.name}


async def as_events(
    head: Json, choices: AsyncIterator[Json], answer: Answer, options: StreamOptions
) -> AsyncGenerator[str]:
    async for choice in choices:
        yield event(head | {"choices": [choice]})
    if options.include_usage:
        yield event(head | {"choices": [], "usage": usage_of(answer.usage)})
    yield "data: [DONE]\n\n"
