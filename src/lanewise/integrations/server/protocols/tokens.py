"""`/tokenize` and `/detokenize`, with the fields of both llama-server and vLLM."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Annotated

from pydantic import AliasChoices, Field, StrictInt

from lanewise.engine.model import Model
from lanewise.engine.preparing import KEYWORDS
from lanewise.integrations.server import limits
from lanewise.integrations.server.body import Body, Many, given
from lanewise.integrations.server.jobs import Job
from lanewise.integrations.server.service import Exchange
from lanewise.integrations.server.wire import Json

_FOR_TEXT = {"add_special", "parse_special"}
_FOR_MESSAGES = {"tools", "add_generation_prompt", "chat_template_kwargs"}


class Tokenizing(Body):
    model: str | None = None
    prompt: str | None = Field(None, validation_alias=AliasChoices("prompt", "content"))
    add_special: bool = Field(True, validation_alias=AliasChoices("add_special_tokens", "add_special"))
    parse_special: bool = True
    messages: Annotated[Many[Json], Field(min_length=1)] | None = None
    tools: Many[Json] | None = None
    add_generation_prompt: bool | None = None
    chat_template_kwargs: Json = {}


class Detokenizing(Body):
    model: str | None = None
    tokens: Annotated[Many[StrictInt], Field(max_length=limits.TOKENIZED)]


async def tokenize(exchange: Exchange, body: Tokenizing) -> Json:
    _, model = exchange.service.find(body.model, None)
    if (body.prompt is None) == (body.messages is None):
        raise ValueError("give either prompt or messages")
    if misplaced := sorted(body.model_fields_set & (_FOR_MESSAGES if body.messages is None else _FOR_TEXT)):
        raise ValueError(f"{misplaced[0]} does not go with {'prompt' if body.messages is None else 'messages'}")
    if body.messages:
        options = given(tools=body.tools, add_generation_prompt=body.add_generation_prompt)
        tokens = await chat_tokens(
            model, Job(model=None, prompts=[body.messages], options=options, variables=body.chat_template_kwargs)
        )
    else:
        framed = None if body.add_special else False
        tokens = await _all_of(
            partial(model.tokenizer.encode, body.prompt or "", bos=framed, eos=framed, special=body.parse_special)
        )
    return {"tokens": tokens, "count": len(tokens), "max_model_len": model.context}


async def detokenize(exchange: Exchange, body: Detokenizing) -> Json:
    _, model = exchange.service.find(body.model, None)
    text = await asyncio.to_thread(model.detokenize, body.tokens, special=True)
    return {"prompt": text, "content": text}


async def chat_tokens(model: Model, job: Job) -> list[int]:
    """Those that the job would start from, even if they are more than the context."""
    options = {name: value for name, value in job.options.items() if name not in KEYWORDS}
    if job.options.get("tool_choice") == "none":
        options.pop("tools", None)
    return await _all_of(partial(model.tokenize_chat, job.prompts[0], **options, **job.template_variables(model)))  # type: ignore[arg-type]


async def _all_of(encode: Callable[..., list[int]]) -> list[int]:
    if len(tokens := await asyncio.to_thread(encode, most=limits.TOKENIZED + 1)) > limits.TOKENIZED:
        raise ValueError(f"it has more than {limits.TOKENIZED:,} tokens")
    return tokens
