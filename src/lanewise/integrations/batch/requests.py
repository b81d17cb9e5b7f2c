"""What a line asks for. A field that would change the answer is applied, or refused by name. Any other is data."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lanewise.engine.sampling.options import NAMES
from lanewise.integrations.openai import schema_of

Fields = Mapping[str, Any]

_TEXTS = "prompt", "messages", "completion", "system"
_VARIABLES = "tools", "documents", "chat_template", "continue_final_message", "enable_thinking", "reasoning_effort"
_SYNONYMS = {
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "repeat_penalty": "repetition_penalty",
    "stop_sequences": "stop",
    "guided_json": "schema",
    "json_schema": "schema",
    "guided_regex": "regex",
    "guided_grammar": "grammar",
}
_TRANSLATED = "response_format", "stop_token_ids", "chat_template_kwargs", "tool_choice", "parallel_tool_calls"
_IDLE_VALUES: dict[str, Any] = {  # each is accepted only with the value that asks for nothing
    "n": 1,
    "best_of": 1,
    "min_tokens": 0,
    "top_logprobs": 0,
    "echo": False,
    "suffix": "",
    "functions": [],
    "function_call": "none",
    "add_generation_prompt": True,
    "modalities": ["text"],
    "verbosity": "medium",
    "web_search_options": None,
    "guided_choice": None,
    "structured_outputs": None,
}
_KNOWN = {*NAMES, *_TEXTS, *_VARIABLES, *_SYNONYMS, *_TRANSLATED, *_IDLE_VALUES, "logprobs"}
_ABOUT_DELIVERY = {  # in a request's body, these leave the answer as it is
    *("model", "user", "metadata", "store", "stream", "stream_options", "service_tier", "prediction"),
    *("safety_identifier", "prompt_cache_key", "prompt_cache_retention"),
}
_CHAT, _COMPLETION = "/v1/chat/completions", "/v1/completions"


class Request(NamedTuple):
    texts: Fields  # those of _TEXTS that it has
    options: Fields  # for generating
    variables: Fields  # for the chat template
    raw: bool
    logprobs: bool | None


def read_request(fields: Fields) -> Request:
    given = _without_gaps(fields)
    url = given.get("url") if _has_body(given) else None
    if url not in (None, _CHAT, _COMPLETION):
        raise ValueError(f'"url" must be {_CHAT} or {_COMPLETION}, not {url!r:.60}')
    if _has_body(given):
        given = _opened(given, "body")
    if "extra_body" in given:
        given = _opened(given, "extra_body")
    for name, value in given.items():
        if name in _IDLE_VALUES and value != _IDLE_VALUES[name]:
            raise ValueError(f'"{name}": {value!r:.60} is not supported. If it is data, give it another name')
    if not isinstance(logprobs := given.get("logprobs"), bool | None):
        raise TypeError(f'"logprobs" must be true or false, not {logprobs!r:.60}. If it is data, give it another name')
    return Request(_picked(given, _TEXTS), _options(given), _variables(given), url == _COMPLETION, logprobs)


def _without_gaps(fields: Fields) -> Fields:
    """Tables fill them with null."""
    return {name: value for name, value in fields.items() if value is not None}


def _picked(given: Fields, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: given[name] for name in names if name in given}


def _has_body(given: Fields) -> bool:
    """As in OpenAI's Batch API. A line with a prompt of its own may have some other kind of body, as data."""
    body = given.get("body")
    is_request = isinstance(body, dict) and not body.keys().isdisjoint({"prompt", "messages"})
    return is_request or (isinstance(body, dict) and str(given.get("url")).startswith("/v1/"))


def _opened(given: Fields, wrapper: str) -> Fields:
    """With the wrapper's fields in its place. None of those is data."""
    inner = _without_gaps(_object(given, wrapper))
    if unknown := sorted(inner.keys() - _KNOWN - _ABOUT_DELIVERY - {"extra_body"}):
        raise ValueError(f'"{unknown[0]}" in "{wrapper}" is not supported')
    merged = {name: value for name, value in given.items() if name != wrapper and name in {*_KNOWN, "extra_body"}}
    for name, value in inner.items():
        _add(merged, name, value, f"{wrapper}.{name}")
    return merged


def _options(given: Fields) -> Fields:
    options = _picked(given, NAMES) | _about_calls(given)
    if options.get("grammar") == "":  # as llama.cpp's clients say that there is none
        del options["grammar"]
    for synonym, name in _SYNONYMS.items():
        if synonym in given:
            _add(options, name, given[synonym], synonym)
    if "response_format" in given and (schema := schema_of(given["response_format"])) is not None:
        _add(options, "schema", schema, "response_format")
    if "stop_token_ids" in given:
        options["stop"] = [*_listed(options.get("stop", [])), *_listed(given["stop_token_ids"])]
    return {name: _with_integers(value) for name, value in options.items()}


def _about_calls(given: Fields) -> dict[str, Any]:
    """Those that ask for nothing are left out, since a text to continue takes none."""
    usual = {"tool_choice": ("auto", "none"), "parallel_tool_calls": (True,)}
    return {name: given[name] for name, idle in usual.items() if name in given and given[name] not in idle}


def _variables(given: Fields) -> Fields:
    variables = _picked(given, _VARIABLES)
    for name, value in _without_gaps(_object(given, "chat_template_kwargs")).items():
        _add(variables, name, value, f"chat_template_kwargs.{name}")
    if given.get("tool_choice") == "none" or variables.get("tools") == []:
        variables.pop("tools", None)
    return variables


def _add(fields: dict[str, Any], name: str, value: Any, source: str) -> None:
    if fields.setdefault(name, value) != value:
        raise ValueError(f'"{name}" and "{source}" disagree: give only one')


def _object(given: Fields, name: str) -> Fields:
    if not isinstance(value := given.get(name, {}), dict):
        raise TypeError(f'"{name}" must be an object, not {type(value).__name__}')
    return value


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _with_integers(value: Any) -> Any:
    """pandas writes 5 as 5.0 in a column that has gaps."""
    if isinstance(value, list):
        return [*map(_with_integers, value)]
    return int(value) if isinstance(value, float) and value.is_integer() else value
