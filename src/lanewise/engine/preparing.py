"""From a prompt and the keywords of `generate` to a request."""

import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from math import inf
from numbers import Integral
from typing import Any

from lanewise.engine.graph.rows import Rows
from lanewise.engine.prompts import Prompt, PromptReader, is_chat
from lanewise.engine.sampling.logprobs import MAX_TOP_LOGPROBS
from lanewise.engine.sampling.options import NAMES, Options, check_number, split_options
from lanewise.engine.scheduling.generation import Generation
from lanewise.text.grammar import Constraint, answer_grammar
from lanewise.text.replies import ReplyForm

_FOR_CHATS = "tool_choice", "parallel_tool_calls", "reason_first"


@dataclass(frozen=True, kw_only=True)
class _Wishes:
    """The keywords that are neither for sampling nor for the chat template."""

    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reason_first: bool = False
    top_logprobs: int = 0
    suffix: str | None = None

    def __post_init__(self) -> None:
        check_number("top_logprobs", self.top_logprobs, Integral, 0, MAX_TOP_LOGPROBS)
        for name, kind in ("parallel_tool_calls", bool), ("reason_first", bool), ("suffix", str):
            if not isinstance(value := getattr(self, name), kind) and value is not None:
                raise TypeError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")


KEYWORDS = (*NAMES, *(field.name for field in fields(_Wishes)))  # any other is for the chat template


def prepare(
    reader: PromptReader, logits: Rows, defaults: Mapping[str, Any], prompt: Prompt, given: Mapping[str, Any]
) -> Generation:
    options, reading = split_options(given)
    asked = {field.name: value for field in fields(_Wishes) if (value := reading.pop(field.name, None)) is not None}
    wishes, options = _Wishes(**asked), _completed(options, defaults, reader)
    if misplaced := [name for name in asked if name in _FOR_CHATS and not is_chat(prompt)]:
        raise TypeError(f"{misplaced[0]} goes with messages, and not with a text or tokens")
    if wishes.tool_choice == "none":
        reading.pop("tools", None)  # a model that is shown tools would call them
    if wishes.suffix is None:
        tokens = reader.read(prompt, False, reading.pop("special", False), reading)
    else:
        tokens, stops = reader.read_gap(prompt, wishes.suffix, reading)
        options = replace(options, stop=[*options.stop, *stops])
    if not tokens:
        raise ValueError("the prompt is empty, and the model needs a token to start from")
    form = _form(reader, tokens, options, wishes, reading) if is_chat(prompt) else None
    constrain = _constrainer(reader, options, form)
    request = Generation(tokens, options, reader.tokenizer, logits, reader.context, constrain, wishes.top_logprobs)
    request.form = form
    return request


def _completed(options: Options, defaults: Mapping[str, Any], reader: PromptReader) -> Options:
    options = options.with_defaults(defaults)
    if options.seed is None:
        options = replace(options, seed=secrets.randbits(64))
    if suppressed := reader.tokenizer.suppressed:
        options = replace(options, logit_bias={**dict.fromkeys(suppressed, -inf), **(options.logit_bias or {})})
    reader.check_ids([*(options.logit_bias or ()), *(each for each in options.stop if isinstance(each, int))])
    return options


def _form(
    reader: PromptReader, tokens: list[int], options: Options, wishes: _Wishes, variables: Mapping[str, Any]
) -> ReplyForm | None:
    """A constrained answer is the whole text, unless reasoning or a call may take its place."""
    tools, template = variables.get("tools") or None, variables.get("chat_template")
    form = reader.tokenizer.reply_form(tokens, tools, wishes.tool_choice, wishes.parallel_tool_calls, template)
    return form if tools or wishes.reason_first or not options.constraint else None


def _constrainer(reader: PromptReader, options: Options, form: ReplyForm | None) -> Callable[[], Constraint] | None:
    answer = answer_grammar(options.schema, options.regex, options.grammar)
    around = form.grammar(has_answer=answer is not None) if form else None
    grammars = [{"lark_grammar": around}] if around else []
    grammars += [answer | {"name": "answer"}] if answer else []
    if not grammars:
        return None
    if options.ignore_eos:
        raise ValueError("ignore_eos cannot go with a forced call, or with strict tools")
    name = f"the {options.constraint}" if options.constraint else "the tools' parameters"
    return partial(reader.tokenizer.constraint, grammars, name)
