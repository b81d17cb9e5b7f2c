"""OpenAI's responses, through its own SDK."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent
from serving import serving
from test_server_messages import HELLO, TEMPLATE, TOWN, Fruit, call, delta, script, spoilt

import lanewise as lw
from lanewise.integrations.server import limits

ASKED = {"model": "gpt-of-its-own", "input": "Hello", "max_output_tokens": 20, "temperature": 0}
WEATHER = {"type": "function", "name": "weather", "parameters": TOWN, "strict": True}
PATCH = {
    "type": "custom",
    "name": "apply_patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin Patch"'},
}
GOALS = {"type": "namespace", "name": "goals", "description": "Goals", "tools": [WEATHER | {"name": "get"}]}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds", "parameters": {"type": "object"}}


@pytest.fixture(scope="module")
def model(tiny_file):
    return lw.load(tiny_file("llama", "Q8_0"), chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def http(model):
    with serving({"tiny": model}) as client:
        yield client


@pytest.fixture
def sdk(http):
    return openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="any", http_client=http, max_retries=0)


@pytest.fixture(params=["whole", "streamed"])
def ask(sdk, request):
    def ask(**changes):
        if request.param == "whole":
            return sdk.responses.create(**ASKED | changes)
        with sdk.responses.stream(**ASKED | changes) as stream:
            return [*stream][-1].response

    return ask


def events_of(http, **changes):
    lines = http.post("/v1/responses", json=ASKED | {"stream": True} | changes).text.splitlines()
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]


def shown(job):
    return [tool["function"]["name"] for tool in job.options.get("tools", ())]


def test_a_response_is_the_librarys_reply(ask, model):
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    expected = model.chat(messages, temperature=0, max_tokens=20, top_logprobs=2)
    text, count = expected.text, expected.usage.prompt_tokens
    response = ask(instructions="Be brief.", top_logprobs=2, include=["message.output_text.logprobs"])
    assert (response.model, response.output_text, response.instructions) == ("tiny", text, "Be brief.")
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    (item,) = response.output
    assert item.status == "incomplete"
    assert [each.logprob for each in item.content[0].logprobs] == expected.logprobs
    assert {len(each.top_logprobs) for each in item.content[0].logprobs} == {2}
    usage = response.usage
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (count, count - 1)
    assert (usage.output_tokens, usage.total_tokens) == (20, count + 20)


def test_deltas_add_up_to_the_text_and_its_logprobs(http):
    *events, last = events_of(http, top_logprobs=1)
    deltas = [each for each in events if each["type"] == "response.output_text.delta"]
    (part,) = last["response"]["output"][0]["content"]
    assert "".join(each["delta"] for each in deltas) == part["text"]
    assert [logprob for each in deltas for logprob in each["logprobs"]] == part["logprobs"]


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "weather"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "weather"}]},
    ],
)
def test_a_forced_call_fits_its_schema_and_can_be_answered(ask, choice):
    tools = [PATCH, WEATHER, {"type": "web_search"}]
    response = ask(tools=tools, tool_choice=choice, parallel_tool_calls=False, max_output_tokens=300)
    (item,) = response.output
    assert (response.status, item.type, item.name) == ("completed", "function_call", "weather")
    assert json.loads(item.arguments) in ({"town": "Oslo"}, {"town": "Tromsø"})
    result = {"type": "function_call_output", "call_id": item.call_id, "output": "Rain"}
    assert ask(tools=tools, input=[*HELLO, item, result]).output_text


def test_output_follows_a_schema(sdk):
    asked = ASKED | {"max_output_tokens": 200, "text_format": Fruit}
    with sdk.responses.stream(**asked) as stream:
        streamed = stream.get_final_response()
    assert streamed.output_parsed.kind == sdk.responses.parse(**asked).output_parsed.kind
    assert sdk.responses.create(**ASKED | {"input": [*HELLO, *streamed.output, *HELLO]}).output_text


def test_effort_reaches_the_template(ask, model):
    expected = model.chat(HELLO, enable_thinking=False, temperature=0, max_tokens=20)
    assert ask(reasoning={"effort": "none"}).output_text == expected.text
    assert ask(reasoning={"effort": "high", "summary": "auto"}).output_text != expected.text


CALLS = [call("goals__get", '{"town": "Oslo"}'), call("apply_patch", '{"input": "*** Begin\\n"}', "call_2")]
BUSY = delta("Let me "), delta("sée.", "I will"), delta(calls=CALLS[:1]), delta("", " look.", CALLS[1:])


def test_events_come_in_order_and_in_the_sdks_shapes(http, monkeypatch):
    script(monkeypatch, *BUSY, finish_reason="tool_calls")
    events = events_of(http, tools=[GOALS, PATCH])
    for each in events:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(each)
    assert [each["sequence_number"] for each in events] == [*range(len(events))]

    def item(*names):
        return "output_item.added", *names, "output_item.done"

    def text(name):
        return item("content_part.added", f"{name}.delta", f"{name}.delta", f"{name}.done", "content_part.done")

    assert [each["type"].removeprefix("response.") for each in events] == [
        *("created", "in_progress", *text("reasoning_text"), *text("output_text")),
        *item("function_call_arguments.delta", "function_call_arguments.done"),
        *item("custom_tool_call_input.delta", "custom_tool_call_input.done"),
        "completed",
    ]
    done = [each["item"] for each in events if each["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]


@pytest.mark.parametrize("kept", ["content", "encrypted_content"])
def test_a_reply_goes_back_as_the_model_wrote_it(ask, monkeypatch, kept):
    jobs = script(monkeypatch, *BUSY, finish_reason="tool_calls")
    response = ask(tools=[GOALS, PATCH], include=["reasoning.encrypted_content"])
    reasoning, message, function, custom = response.output
    assert (function.namespace, function.name, custom.input) == ("goals", "get", "*** Begin\n")
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens
    results = [
        {"type": "function_call_output", "call_id": "call_1", "output": [{"type": "input_text", "text": "Rain"}]},
        {"type": "custom_tool_call_output", "call_id": "call_2", "output": "Done"},
    ]
    ask(input=[*HELLO, reasoning.model_dump(include={"type", kept}), message, function, custom, *results])
    calls = [CALLS[0], call("apply_patch", {"input": "*** Begin\n"}, "call_2")]
    assert jobs[1].prompts[0][1:] == [
        {"role": "assistant", "content": "I will look.", "reasoning_content": "Let me sée.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call_1", "content": "Rain"},
        {"role": "tool", "tool_call_id": "call_2", "content": "Done"},
    ]


@pytest.mark.parametrize(("arguments", "text"), [('{"patch": "one"}', "one"), ('{"input": 1}', '{"input": 1}')])
def test_a_custom_call_in_another_shape_keeps_its_text(ask, monkeypatch, arguments, text):
    script(monkeypatch, delta(calls=[call("apply_patch", arguments)]))
    assert ask(tools=[PATCH]).output[0].input == text


def test_a_deferred_tool_is_shown_once_it_is_found(ask, monkeypatch):
    jobs = script(monkeypatch, delta(calls=[call("tool_search", '{"query": "rain"}')]))
    deferred = WEATHER | {"defer_loading": True}
    (search,) = ask(tools=[SEARCH, deferred]).output
    assert (search.type, search.arguments) == ("tool_search_call", {"query": "rain"})
    found = {"type": "tool_search_output", "call_id": search.call_id, "tools": [deferred]}
    ask(tools=[SEARCH, deferred], input=[*HELLO, search, found])
    ask(tools=[{"type": "tool_search"}, deferred])
    assert [*map(shown, jobs)] == [["tool_search"], ["tool_search", "weather"], ["weather"]]


def test_a_slow_stream_is_kept_alive(http, ask, monkeypatch):
    monkeypatch.setattr(limits, "SECONDS_SILENT", 0.01)
    script(monkeypatch, 0.1, delta(content="Hi"))
    assert {"type": "keepalive"} in events_of(http)
    assert ask().output_text == "Hi"


def test_a_failure_within_a_reply_is_raised(http, ask, monkeypatch):
    script(monkeypatch, delta(content="Hi"), MemoryError("no room"))
    assert [each["type"] for each in events_of(http)[-2:]] == ["response.failed", "error"]
    with pytest.raises(openai.APIError, match="no room"):
        ask()


# The shapes that Codex CLI 0.182 sends.
CODEX = {
    "model": "local",
    "input": [
        {"type": "message", "id": "1", "role": "developer", "content": [{"type": "input_text", "text": "Code."}]},
        *HELLO,
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "from another server"},
        {"type": "function_call", "call_id": "2", "namespace": "goals", "name": "get", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "2", "output": "None"},
    ],
    "tools": [PATCH, SEARCH, GOALS, {"type": "web_search", "external_web_access": False}],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": {"effort": "medium", "summary": "auto"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "one",
    "text": {"verbosity": "low"},
    "client_metadata": {"originator": "codex_exec"},
    "max_output_tokens": 1,
}


def test_codexs_request_is_answered(http, monkeypatch):
    assert http.post("/v1/responses", json=CODEX).status_code == 200
    jobs = script(monkeypatch)
    http.post("/v1/responses", json=CODEX)
    assert shown(jobs[0]) == ["apply_patch", "tool_search", "goals__get"]
    assert "*** Begin Patch" in json.dumps(jobs[0].options["tools"][0])
    assert "short" in jobs[0].prompts[0][0]["content"]


def test_no_wrong_value_gives_a_500(http):
    assert {http.post("/v1/responses", json=body).status_code for body in spoilt(CODEX)} == {200, 400}


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"prompt": {"id": "one"}}, "prompt"),
        ({"truncation": "auto"}, "truncation"),
        ({"context_management": [{"type": "compaction"}]}, "context_management"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:"}]}]}, "input_image"),
        ({"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "one"}]}]}, "input_file"),
        ({"input": [{"type": "item_reference", "id": "one"}]}, "item_reference"),
        ({"input": []}, "input"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "other"}}, "tool_choice"),
        ({"tools": [WEATHER, WEATHER]}, "tools"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(http, given, named):
    response = http.post("/v1/responses", json=ASKED | given)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]
