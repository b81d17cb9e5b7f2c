"""OpenAI's chat, completions and embeddings, through its own SDK."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
import tiny
import tiny_encoders
from serving import serving

import lanewise as lw
from lanewise.integrations.server.jobs import Job
from lanewise.integrations.server.protocols.completions import Completion

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # as the SDK has completions

HELLO = [{"role": "user", "content": "Hello"}]
DRAWN = {"temperature": 1.0, "seed": 5, "max_tokens": 30}
WEATHER = {
    "name": "weather",
    "parameters": {
        "type": "object",
        "properties": {"town": {"enum": ["Oslo", "Tromsø"]}},
        "required": ["town"],
        "additionalProperties": False,
    },
}
TOOLS = [{"type": "function", "function": WEATHER}]


@pytest.fixture(scope="module")
def models(tiny_file, tmp_path_factory):
    folders = {
        name: tiny_encoders.save_folder(name, tmp_path_factory.mktemp(name)) for name in ("bert", "bert_reranker")
    }
    return {"chat": lw.load(tiny_file("llama", "Q8_0"))} | {name: lw.load(folder) for name, folder in folders.items()}


@pytest.fixture(scope="module")
def http(models):
    with serving(models) as client:
        yield client


@pytest.fixture
def sdk(http):
    return openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="any", http_client=http, max_retries=0)


def test_models_are_listed(sdk):
    assert [each.id for each in sdk.models.list()] == ["chat", "bert", "bert_reranker"]
    assert sdk.models.retrieve("chat").max_model_len == 512
    with pytest.raises(openai.NotFoundError):
        sdk.models.retrieve("other")


def test_a_chat_is_the_librarys_streamed_or_not(sdk, model):
    expected = model.chat(HELLO, top_logprobs=3, **DRAWN)
    asked = {"model": "chat", "messages": HELLO, "logprobs": True, "top_logprobs": 3, **DRAWN}
    whole = sdk.chat.completions.create(**asked)
    with sdk.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for completion in whole, streamed:
        (choice,) = completion.choices
        assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)
        assert [each.logprob for each in choice.logprobs.content] == expected.logprobs
        tops = [[top.logprob for top in each.top_logprobs] for each in choice.logprobs.content]
        assert tops == [[*each.values()] for each in expected.top_logprobs]
        assert completion.usage.total_tokens == expected.usage.prompt_tokens + len(expected.tokens)
    assert streamed.usage.prompt_tokens_details.cached_tokens == expected.usage.prompt_tokens - 1


def test_choices_take_successive_seeds(sdk, model):
    expected = [model.chat(HELLO, **DRAWN | {"seed": seed}).text for seed in (5, 6, 7)]
    whole = sdk.chat.completions.create(model="chat", messages=HELLO, n=3, **DRAWN)
    with sdk.chat.completions.stream(model="chat", messages=HELLO, n=3, **DRAWN) as stream:
        streamed = stream.until_done().current_completion_snapshot
    assert [[choice.message.content for choice in each.choices] for each in (whole, streamed)] == [expected] * 2


def test_a_reply_is_the_same_under_load(sdk):
    def ask(seed):
        messages = [{"role": "user", "content": "Hello world " * seed}]
        choice = sdk.chat.completions.create(model="chat", messages=messages, logprobs=True, **DRAWN).choices[0]
        return choice.message.content, choice.logprobs

    alone = [*map(ask, range(12))]
    with ThreadPoolExecutor(12) as users:
        assert [*users.map(ask, range(12))] == alone


def test_a_forced_call_fits_its_schema_and_goes_back(sdk):
    asked = {"model": "gpt-4o", "tools": [*TOOLS, {"type": "web_search"}], "parallel_tool_calls": False}
    forced = asked | {"messages": HELLO, "tool_choice": "required"}
    choice = sdk.chat.completions.create(**forced).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
    assert json.loads(call.function.arguments)["town"] in ("Oslo", "Tromsø")
    chunks = list(sdk.chat.completions.create(**forced, stream=True))
    (streamed,) = [each for chunk in chunks for each in chunk.choices[0].delta.tool_calls or ()]
    assert (streamed.id, streamed.index, streamed.function.arguments) == (call.id, 0, call.function.arguments)
    assert chunks[-1].choices[0].finish_reason == "tool_calls"
    later = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
    assert sdk.chat.completions.create(**asked, messages=later, max_tokens=1).usage.prompt_tokens_details.cached_tokens


def test_structured_output(sdk):
    class Answer(pydantic.BaseModel):
        town: Literal["Oslo", "Bergen"]
        is_wet: bool

    assert sdk.chat.completions.parse(model="chat", messages=HELLO, response_format=Answer).choices[0].message.parsed
    for field, value in ("regex", r"[0-9]{3}-x"), ("grammar", 'root ::= [0-9] [0-9] [0-9] "-x"'):
        answer = sdk.chat.completions.create(model="chat", messages=HELLO, extra_body={field: value})
        assert re.fullmatch(r"\d{3}-x", answer.choices[0].message.content)


def test_a_reply_that_fills_the_context_ends_by_length_and_a_longer_prompt_is_refused(sdk):
    endless = {"model": "chat", "messages": HELLO, "extra_body": {"ignore_eos": True}}
    assert sdk.chat.completions.create(**endless).choices[0].finish_reason == "length"
    assert list(sdk.chat.completions.create(**endless, stream=True))[-1].choices[0].finish_reason == "length"
    with pytest.raises(openai.BadRequestError) as refusal:
        sdk.chat.completions.create(model="chat", messages=[{"role": "user", "content": "x" * 600}], stream=True)
    assert refusal.value.code == "context_length_exceeded"


def test_completions_of_texts_and_of_tokens(sdk, model):
    prompts = ["Hello", "<|im_start|>user"]
    tokens = [model.tokenize(each, special=True) for each in prompts]
    expected = model.generate_many(tokens, **DRAWN)
    for prompt in prompts, tokens:
        assert [each.text for each in sdk.completions.create(model="chat", prompt=prompt, **DRAWN).choices] == expected
    chunks = sdk.completions.create(model="chat", prompt=tokens[0], stream=True, echo=True, **DRAWN)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "Hello" + expected[0]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_a_prompt_as_lm_eval_asks(sdk, model, max_tokens):
    prompts = [model.tokenize("Hello world, and the user"), [7]]
    answer = sdk.completions.create(
        model="chat", prompt=prompts, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0
    )
    long, short = (choice.logprobs for choice in answer.choices)
    assert long.token_logprobs[: len(prompts[0])] == [None, *model.log_probabilities(prompts[0]).tolist()]
    assert (len(long.tokens), len(short.tokens)) == (len(prompts[0]) + max_tokens, 1 + max_tokens)
    best = model.logits(prompts[0]).astype(np.float64)
    best = (best.max(axis=1) - np.log(np.exp(best).sum(axis=1)))[: len(long.tokens) - 1]
    np.testing.assert_allclose([max(top.values()) for top in long.top_logprobs[1:]], best, atol=1e-5)


def test_embeddings(sdk, http, models):
    texts, bert = ["a b", "c"], models["bert"]
    for asked in {"input": texts}, {"input": [*map(bert.tokenize, texts)], "encoding_format": "float"}:
        answer = sdk.embeddings.create(model="text-embedding-3-small", **asked)
        assert np.array_equal(
            np.float32([each.embedding for each in answer.data]),
            bert.embed(texts, prompt=None if asked["input"] is texts else ""),
        )
        assert answer.model == "bert"
    with pytest.raises(openai.BadRequestError, match="another's: send text"):
        sdk.embeddings.create(model="bert", input=[[9, 10]])


def test_reranking(http, models):
    documents = ["a b", "c", "b a c"]
    scores = models["bert_reranker"].rerank("a", documents)
    results = http.post("/v1/rerank", json={"query": "a", "documents": documents, "top_n": 2}).json()["results"]
    assert results == [{"index": i, "relevance_score": float(scores[i])} for i in np.argsort(-scores)[:2]]


def test_tokenizing(http, model):
    for body, tokens in (
        ({"content": "Hello é"}, model.tokenize("Hello é")),
        ({"messages": HELLO}, model.tokenize_chat(HELLO)),
    ):
        assert http.post("/tokenize", json=body | {"model": "chat"}).json()["tokens"] == tokens
    assert http.post("/detokenize", json={"tokens": model.tokenize("Hello é")}).json()["content"] == "Hello é"


def test_metrics_count_requests_and_tokens(model):
    with serving(model) as http:
        http.post("/v1/completions", json={"prompt": [1, 2, 3], "max_tokens": 5, "ignore_eos": True})
        http.post("/v1/completions", json={})
        page = http.get("/metrics").text
    assert 'lanewise_prompt_tokens_total{model="llama"} 3.0' in page
    assert 'lanewise_completion_tokens_total{model="llama"} 5.0' in page
    assert 'lanewise_requests_total{path="/v1/completions",status="400"} 1.0' in page


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"mirostat": 2}, "mirostat: this field is not supported"),
        ({"audio": {"voice": "x"}}, "audio"),
        ({"best_of": 2}, "best_of"),
        ({"n": 17}, "less than or equal to 16"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_logprobs": 21, "logprobs": True}, "top_logprobs"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"stop": ["x"] * 65}, "stop"),
        ({"logit_bias": {str(len(tiny.TOKENS)): 1}}, "outside the vocabulary"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}, "image"),
        ({"tool_choice": "required"}, "tool"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "other"),
        ({"response_format": {"type": "xml"}}, "response_format"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"description": "x" * (1 << 20)}}, "the limit is"),
        ({"regex": "("}, "regex"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "not a variable"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "enable_thinking"),
        ({"model": "bert"}, "cannot generate"),
    ],
    ids=lambda each: f"{each!s:.40}",
)
def test_what_cannot_be_honoured_is_refused_by_name(http, fields, cause):
    response = http.post("/v1/chat/completions", json={"messages": HELLO, "max_tokens": 1} | fields)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_fields_that_change_nothing_are_taken(http):
    idle = {"user": "me", "store": False, "metadata": {}, "audio": None, "tools": [], "reasoning_effort": "low"}
    assert http.post("/v1/chat/completions", json={"messages": HELLO, "max_tokens": 1} | idle).status_code == 200


def test_a_name_is_never_a_path_to_load(model, tiny_file):
    with serving({"a": model, "b": model}) as http:
        assert http.post("/v1/completions", json={"prompt": "x", "model": str(tiny_file("qwen3"))}).status_code == 404


def test_half_a_surrogate_pair_is_a_replacement_character(http, model):
    body = rb'{"model": "chat", "prompt": "a\ud83d \ud83d\ude00 \\ud83d \uDE00"}'
    assert http.post("/tokenize", content=body).json()["tokens"] == model.tokenize("a\ufffd 😀 \\ud83d \ufffd")


@pytest.mark.parametrize("wrong", [{"prompt": [1.5] * 99}, {"logit_bias": dict.fromkeys(map(str, range(99)), "a")}])
def test_only_the_first_mistake_in_a_long_field_is_found(wrong):
    with pytest.raises(pydantic.ValidationError) as raised:
        Completion.parse(json.dumps({"prompt": "a"} | wrong).encode())
    assert raised.value.error_count() <= 4


def test_a_function_with_a_mistyped_type_is_not_taken_for_a_hosted_tool(sdk):
    with pytest.raises(openai.BadRequestError, match="Function"):
        sdk.chat.completions.create(model="chat", messages=HELLO, tools=[TOOLS[0] | {"type": "Function"}])


def test_offsets_count_characters(sdk):
    (choice,) = sdk.completions.create(model="chat", prompt="😀😀 a", echo=True, logprobs=0, max_tokens=0).choices
    spelt = len(choice.logprobs.tokens[0]) if choice.logprobs.tokens[0].startswith("<") else 0  # a BOS
    assert choice.logprobs.text_offset[-1] - spelt in (2, 3)


@pytest.mark.parametrize(("asked", "given"), [("none", "low"), ("medium", "medium"), ("max", "high")])
def test_a_template_gets_the_nearest_effort(tiny_file, asked, given):
    model = lw.load(tiny_file("llama", "Q8_0"), chat_template="{{ reasoning_effort }}{{ messages[0].content }}")
    job = Job(model=None, prompts=[HELLO], options={}, reasoning_effort=asked)
    assert job.template_variables(model) == {"reasoning_effort": given}
