"""What a record says of a reply or a score. Nothing here may depend on what else ran, as `cached_tokens` does."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lanewise.engine.deltas import as_message
from lanewise.engine.model import Outcome
from lanewise.engine.scheduling.generation import ContextError


class Result(NamedTuple):
    fields: dict[str, Any]
    error: Exception | None = None


def of_reply(outcome: Outcome, logprobs: bool) -> Result:
    (text, error), reply = outcome, outcome.reply
    if reply is None or not isinstance(error, ContextError | None):
        return Result({"text": text} if text else {}, error)
    prompt, completion = reply.usage.prompt_tokens, reply.usage.completion_tokens
    usage = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
    details = _by_token(reply.tokens, reply.logprobs) if logprobs else {}
    message = as_message([*reply.deltas()])
    if message.keys() & {"reasoning_content", "tool_calls"}:
        details["assistant_message"] = message
    return Result({"text": text, "finish_reason": reply.finish_reason, "usage": usage, **details}, error)


def of_scores(tokens: list[int], scores: NDArray[np.float32] | Exception, logprobs: bool) -> Result:
    if isinstance(scores, Exception):
        return Result({}, scores)
    if not tokens:
        return Result({}, ValueError("it has no token to score"))
    if not np.isfinite(scores).all():
        return Result({}, ValueError("the model's logits are not finite"))
    details = _by_token(tokens, scores.tolist()) if logprobs else {}
    return Result({"log_probability": math.fsum(scores.tolist()), "tokens": len(tokens), **details})


def _by_token(tokens: list[int], logprobs: list[float]) -> dict[str, Any]:
    return {"token_ids": tokens, "token_logprobs": logprobs}
