"""Anthropic's messages, through its own SDK."""

import asyncio
from copy import deepcopy
from types import SimpleNamespace
from typing import Literal

import anthropic
import pydantic
import pytest
from serving import serving

import lanewise as lw
from lanewise.engine.deltas import Delta
from lanewise.engine.reply import Usage
from lanewise.integrations.server import limits
from lanewise.integrations.server.service import Exchange

HELLO = [{"role": "user", "content": "Hello"}]
ASKED = {"model": "claude-of-its-own", "messages": HELLO, "max_tokens": 20, "extra_body": {"temperature": 0}}
TOWN = {
    "type": "object",
    "properties": {"town": {"enum": ["Oslo", "Tromsø"]}},
    "required": ["town"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "input_schema": TOWN}
# The tiny models' own template reads neither tools nor a switch for reasoning.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}\n{% endfor %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% if enable_thinking is false %}Hm. {% endif %}{% endif %}"
)


class Fruit(pydantic.BaseModel):
    kind: Literal["apple", "pear"]


def call(name, arguments, call_id="call_1"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def delta(reasoning="", content="", calls=()):
    return Delta(reasoning, content, [*calls], ())


def script(monkeypatch, *steps, finish_reason="stop"):
    """Each reply is these deltas, pauses and errors. Gives a list that gains each request's job."""
    jobs = []

    async def deltas():
        for step in steps:
            if isinstance(step, Exception):
                raise step
            if isinstance(step, float):
                await asyncio.sleep(step)
            else:
                yield 0, step
        yield 0, None

    async def start(self, job):
        jobs.append(job)
        name, model = self.service.find(job.model, "generate")
        reply = SimpleNamespace(finish_reason=finish_reason, stop=None)
        return SimpleNamespace(name=name, model=model, deltas=deltas, usage=Usage(50, 30, 20), replies=[reply])

    monkeypatch.setattr(Exchange, "start", start)
    return jobs


def spoilt(value):
    """Copies of a body, each with one value of the wrong kind."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        for other in None, -1, "", [[]], {"type": []}, *spoilt(value[key]):
            copy = deepcopy(value)
            copy[key] = other
            yield copy


@pytest.fixture(scope="module")
def model(tiny_file):
    return lw.load(tiny_file("llama", "Q8_0"), chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def http(model):
    with serving({"tiny": model}) as client:
        yield client


@pytest.fixture
def sdk(http):
    settings = {"max_retries": 0, "_strict_response_validation": True}
    return anthropic.Anthropic(base_url=str(http.base_url), api_key="any", http_client=http, **settings)


@pytest.fixture(params=["whole", "streamed"])
def ask(sdk, request):
    def ask(**changes):
        if request.param == "whole":
            return sdk.messages.create(**ASKED | changes)
        with sdk.messages.stream(**ASKED | changes) as stream:
            return stream.get_final_message()

    return ask


def test_a_message_is_the_librarys_reply(ask, sdk, model):
    expected = model.chat([{"role": "system", "content": "Be brief."}, *HELLO], temperature=0, max_tokens=20)
    text, count = expected.text, expected.usage.prompt_tokens
    message = ask(system="Be brief.")
    assert [block.text for block in message.content] == [text]
    assert (message.model, message.stop_reason, message.stop_sequence) == ("tiny", "max_tokens", None)
    usage = message.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (1, count - 1, 20)
    assert sdk.messages.count_tokens(model="tiny", system="Be brief.", messages=HELLO).input_tokens == count


def test_a_stop_sequence_is_named(ask):
    text = ask().content[0].text
    stop = next(letter for letter in text[3:] if letter.isascii())
    message = ask(stop_sequences=["never seen", stop])
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", stop)
    assert message.content[0].text == text.partition(stop)[0]


def test_a_full_context_ends_a_reply_and_refuses_a_prompt(ask, sdk):
    assert ask(system="x" * 490, max_tokens=1000).stop_reason == "model_context_window_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        ask(system="x" * 600)
    assert sdk.messages.count_tokens(model="tiny", system="x" * 600, messages=HELLO).input_tokens > 600


def test_a_last_assistant_message_is_continued(ask, model):
    begun = [*HELLO, {"role": "assistant", "content": "It is"}]
    expected = model.chat(begun, continue_final_message=True, temperature=0, max_tokens=20)
    assert ask(messages=begun).content[0].text == expected.text
    assert ask(messages=[*HELLO, {"role": "assistant", "content": ""}]).content == ask().content


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_forced_call_fits_its_schema_and_can_be_answered(ask, choice):
    tools = [WEATHER, {"type": "web_search_20250305", "name": "web_search"}]
    message = ask(tools=tools, tool_choice=choice | {"disable_parallel_tool_use": True}, max_tokens=300)
    (use,) = message.content
    assert (message.stop_reason, use.name) == ("tool_use", "weather")
    assert use.input in ({"town": "Oslo"}, {"town": "Tromsø"})
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": use.id, "content": "Rain"}]}
    assert ask(tools=tools, messages=[*HELLO, {"role": "assistant", "content": [use]}, result]).content


def test_tools_that_cannot_be_called_are_not_shown(ask, sdk):
    def count(**given):
        return sdk.messages.count_tokens(model="tiny", messages=HELLO, **given).input_tokens

    deferred = WEATHER | {"defer_loading": True}
    assert count(tools=[WEATHER], tool_choice={"type": "none"}) == count(tools=[deferred]) == count()
    hosted_search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert count(tools=[deferred, hosted_search]) == count(tools=[WEATHER]) > count()
    assert ask(tools=[WEATHER], tool_choice={"type": "none"}).content == ask().content


def test_output_follows_a_schema(sdk):
    assert sdk.messages.parse(**ASKED | {"max_tokens": 200}, output_format=Fruit).parsed_output.kind


def test_the_billing_header_does_not_defeat_the_cache(ask):
    header = "x-anthropic-billing-header: cc_version=2.1.101.{0}; cc_entrypoint=cli; cch={0}45;"
    ask(system=[{"type": "text", "text": text} for text in (header.format("e51"), "You are an agent.")])
    assert ask(system=header.format("07b") + "You are an agent.").usage.input_tokens == 1


def test_thinking_is_switched_in_the_template(ask, model):
    expected = model.chat(HELLO, enable_thinking=False, temperature=0, max_tokens=20)
    assert ask(thinking={"type": "disabled"}).content[0].text == expected.text
    assert ask(thinking={"type": "adaptive"}).content[0].text != expected.text


@pytest.mark.parametrize(
    ("given", "effort"),
    [
        ({}, None),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "low"),
        ({"thinking": {"type": "enabled", "budget_tokens": 31999}}, "high"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}, "max"),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, "none"),
        ({"messages": [*HELLO, {"role": "system", "content": [], "output_config": {"effort": "low"}}]}, "low"),
    ],
)
def test_effort(sdk, monkeypatch, given, effort):
    jobs = script(monkeypatch)
    assert sdk.messages.create(**ASKED | given).content[0].text == ""
    assert jobs[0].reasoning_effort == effort


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_reply_goes_back_as_the_model_wrote_it(ask, monkeypatch, display):
    calls = [call("weather", '{"town": "Oslo"}'), call("weather", "{}", "call_2")]
    deltas = delta("Let me "), delta("sée.", "I will"), delta(calls=calls[:1]), delta("", " look.", calls[1:])
    jobs = script(monkeypatch, *deltas, finish_reason="tool_calls")
    blocks = ask(thinking={"type": "adaptive", "display": display}).content
    assert [block.type for block in blocks] == ["thinking", "text", "tool_use", "tool_use"]
    assert blocks[0].thinking == ("" if display == "omitted" else "Let me sée.")
    results = [
        {"type": "tool_result", "tool_use_id": "call_1", "content": [{"type": "text", "text": "Rain"}]},
        {"type": "tool_result", "tool_use_id": "call_2", "content": "no town", "is_error": True},
        {"type": "text", "text": "Go on."},
    ]
    ask(messages=[*HELLO, {"role": "assistant", "content": blocks}, {"role": "user", "content": results}])
    calls = [call("weather", {"town": "Oslo"}), call("weather", {}, "call_2")]
    assert jobs[1].prompts[0][1:] == [
        {"role": "assistant", "content": "I will look.", "reasoning_content": "Let me sée.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call_1", "content": "Rain"},
        {"role": "tool", "tool_call_id": "call_2", "content": "Error: no town"},
        {"role": "user", "content": "Go on."},
    ]


def test_a_slow_stream_is_pinged(http, ask, monkeypatch):
    monkeypatch.setattr(limits, "SECONDS_SILENT", 0.01)
    script(monkeypatch, 0.1, delta(content="Hi"))
    assert "event: ping\n" in http.post("/v1/messages", json={"messages": HELLO, "stream": True}).text
    assert ask().content[0].text == "Hi"


def test_a_failure_within_a_reply_is_raised(ask, monkeypatch):
    script(monkeypatch, delta(content="Hi"), MemoryError("no room"))
    with pytest.raises(anthropic.APIStatusError, match="no room"):
        ask()


# The shapes that Claude Code 2.1.361 sends.
CACHED = {"cache_control": {"type": "ephemeral"}}
FOUND = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "weather"}]}
CLAUDE_CODE = {
    "model": "local",
    "system": [{"type": "text", "text": "You are an agent.", **CACHED}],
    "messages": [
        *HELLO,
        {"role": "system", "content": [{"type": "text", "text": "Linux"}], "output_config": {"effort": "medium"}},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "", "signature": "lanewise:SG0u"},
                {"type": "tool_use", "id": "1", "name": "ToolSearch", "input": {"query": "weather"}},
            ],
        },
        {"role": "user", "content": [FOUND | CACHED]},
    ],
    "tools": [{"name": "ToolSearch", "description": "Finds", "input_schema": {}}, WEATHER | {"defer_loading": True}],
    "metadata": {"user_id": "someone"},
    "max_tokens": 1,
    "thinking": {"type": "adaptive", "display": "omitted"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "output_config": {"effort": "high"},
}


def test_claude_codes_request_is_answered(http, monkeypatch):
    assert http.post("/v1/messages?beta=true", json=CLAUDE_CODE).status_code == 200
    jobs = script(monkeypatch)
    http.post("/v1/messages", json=CLAUDE_CODE)
    assert [tool["function"]["name"] for tool in jobs[0].options["tools"]] == ["ToolSearch", "weather"]


def test_no_wrong_value_gives_a_500(http):
    assert {http.post("/v1/messages", json=body).status_code for body in spoilt(CLAUDE_CODE)} == {200, 400}


def said(*blocks, role="user"):
    return {"messages": [*HELLO, {"role": role, "content": [*blocks]}]}


@pytest.mark.parametrize(
    ("given", "named"),
    [
        (said({"type": "image", "source": {}}), "image"),
        (said({"type": "document", "source": {}}), "document"),
        (said({"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image"}]}), "image"),
        (said({"type": "tool_use", "id": "1", "name": "weather"}, role="assistant"), "tool_result"),
        (said({"type": "thinking", "signature": "lanewise:x"}, role="assistant"), "signature"),
        ({"container": "one"}, "container"),
        ({"mcp_servers": [{"name": "one"}]}, "mcp_servers"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management"),
        ({"output_config": {"task_budget": {"total": 5}}}, "task_budget"),
        ({"output_config": {"format": {"type": "yaml"}}}, "output_config.format"),
        ({"thinking": {"type": "between_tools"}}, "thinking.type"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool"}}, "tool_choice"),
        ({"tools": [{"type": "web_search_20250305"}], "tool_choice": {"type": "any"}}, "tool_choice"),
        ({"max_tokens": -1}, "max_tokens"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(http, given, named):
    response = http.post("/v1/messages", json={"messages": HELLO, "max_tokens": 1} | given)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]
