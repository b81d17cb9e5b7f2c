import json
import os
import shutil
import subprocess
import sys
import time
import tracemalloc
from dataclasses import dataclass
from datetime import date
from functools import partial
from pathlib import Path

import pytest
import tiny

import lanewise as lw
from lanewise.cli import main
from lanewise.engine import NUMERICS
from lanewise.engine.model import Model
from lanewise.engine.sampling.options import Options
from lanewise.integrations.batch import job
from lanewise.integrations.batch.resuming import open_output
from lanewise.integrations.batch.tags import Setup, tagged_tasks

EXAMPLE = Path(__file__).parents[1] / "examples" / "prompts.jsonl"
DRAWN = "--max-tokens", 8, "--temperature", 1
HELLO = [{"role": "user", "content": "Hello"}]


def jsonl(*lines):
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines).encode()


def numbered(count):
    return jsonl(*({"id": index, "prompt": f"Hello é {index}"} for index in range(count)))


def records(data):
    return [json.loads(line) for line in data.splitlines()]


@pytest.fixture
def output(tmp_path):
    return tmp_path / "answers.jsonl"


@pytest.fixture
def batch(model, tmp_path, output, capsys):
    """Gives the exit status and the output. Its `errors` is what it wrote to standard error."""

    def batch(data, *options, over=b"", source=model.source):
        (tmp_path / "prompts.jsonl").write_bytes(data)
        output.write_bytes(over)
        with pytest.raises(SystemExit) as stop:
            main([*map(str, ["batch", source, tmp_path / "prompts.jsonl", "-o", output, *options])])
        batch.errors = capsys.readouterr().err
        return stop.value.code or 0, output.read_bytes()

    return batch


def test_the_example_runs(batch):
    status, data = batch(EXAMPLE.read_bytes(), "--max-tokens", 8)
    assert (status, [each["id"] for each in records(data) if "text" in each]) == (0, ["capital", "haiku", "größe"])


def test_answers_are_those_of_the_model_in_order(batch, model):
    own = {"temperature": 1, "seed": 5, "max_tokens": 3}
    lines = {"prompt": "Hello", "messages": None}, {"messages": HELLO, **own}, {"prompt": "the user"}
    expected = [
        "".join(model.chat(HELLO, max_tokens=8)),
        "".join(model.chat(HELLO, **own)),
        "".join(model.chat([{"role": "user", "content": "the user"}], max_tokens=8)),
    ]
    answers = records(batch(jsonl(*lines), "--max-tokens", 8)[1])
    assert [(each["index"], each["text"]) for each in answers] == list(enumerate(expected))
    continued = records(batch(jsonl(lines[0]), "--max-tokens", 8, "--raw")[1])
    assert continued[0]["text"] == "".join(model.generate("Hello", max_tokens=8))


def test_the_system_message_is_for_lines_that_have_none(batch, model):
    brief, own = ([{"role": "system", "content": text}, *HELLO] for text in ("brief", "the world"))
    data = batch(jsonl({"prompt": "Hello"}, {"messages": HELLO}, {"messages": own}), "--system", "brief", "--score")[1]
    counts = [len(model.tokenize_chat(each, add_generation_prompt=False)) - 1 for each in (brief, brief, own)]
    assert [each["tokens"] for each in records(data)] == counts


def test_fields_are_carried_and_none_is_overwritten(batch):
    line = rb'{"prompt": "Hi", "id": [1, {"a": "\ud800"}], "text": "t", "input_text": "i", "error": "e", "job": 2}'
    status, data = batch(line, "--max-tokens", 0)
    carried = {"id": [1, {"a": "\ud800"}], "input_input_text": "t", "input_text": "i", "input_error": "e"}
    [answer] = records(data)
    ours = {"job": answer["job"], "index": 0, "finish_reason": "length", "usage": answer["usage"], "numerics": NUMERICS}
    assert (status, answer) == (0, {"prompt": "Hi", "input_job": 2, "text": "", **carried, **ours})
    names = "finish_reason", "usage", "numerics", "token_ids", "token_logprobs"
    [answer] = records(batch(jsonl({"prompt": "Hi"} | dict.fromkeys(names, "mine")), *DRAWN, "--logprobs")[1])
    assert all(answer[f"input_{name}"] == "mine" != answer[name] for name in names)


def test_a_record_has_the_replys_details(batch, model):
    lines = {"messages": HELLO, "logprobs": True}, {"messages": HELLO, "logprobs": False}, {"messages": HELLO}
    reply = model.chat(HELLO, max_tokens=8)
    asked, _, plain = records(batch(jsonl(*lines), "--max-tokens", 8)[1])
    count = len(model.tokenize_chat(HELLO))
    assert plain["usage"] == {"prompt_tokens": count, "completion_tokens": 8, "total_tokens": count + 8}
    assert (asked["token_ids"], asked["token_logprobs"]) == (reply.tokens, reply.logprobs)
    assert plain["finish_reason"] == "length" and "token_ids" not in plain
    answers = records(batch(jsonl(*lines), "--logprobs", "--stop-token", reply.tokens[0])[1])
    assert [each.get("token_ids") for each in answers] == [reply.tokens[:1], None, reply.tokens[:1]]
    assert answers[0]["finish_reason"] == "stop"
    [scored], tokens = records(batch(jsonl({"prompt": "Hi you"}), "--score", "--logprobs")[1]), model.tokenize("Hi you")
    assert (scored["token_ids"], scored["token_logprobs"]) == (tokens[1:], model.log_probabilities(tokens).tolist())


@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty", "logit_bias", "ignore_eos"])
def test_penalties_and_biases_come_from_the_command_and_the_line(batch, model, name):
    end = min(model.tokenizer.stops)
    value = {"logit_bias": {"65": 100}, "ignore_eos": True}.get(name, -50)
    base = {"max_tokens": 8} | ({"logit_bias": {str(end): 100}} if name == "ignore_eos" else {})
    line, option = {"messages": HELLO, "logprobs": True, **base}, f"--{name.replace('_', '-')}"
    words = [option] if value is True else [option, json.dumps(value)]
    cases = (jsonl(line | {name: value}),), (jsonl(line), *words), (jsonl(line),)
    own, commanded, plain = (records(batch(*case)[1])[0] for case in cases)
    assert own["token_ids"] == commanded["token_ids"] == model.chat(HELLO, **base, **{name: value}).tokens
    assert commanded["token_ids"] != plain["token_ids"] and commanded["job"] != plain["job"]


def test_an_infinity_is_applied_and_the_output_stays_json(batch, model):
    best = model.chat(HELLO, max_tokens=1).tokens
    data = batch(jsonl({"messages": HELLO, "logit_bias": {best[0]: -float("inf")}}), "--max-tokens", 1, "--logprobs")[1]
    assert json.loads(data, parse_constant=pytest.fail)["token_ids"] != best


def test_scoring_shares_passes(batch, monkeypatch):
    schedulers, score_each = [], Model.score_each

    def spy(self, *arguments, **options):
        schedulers.append(self._scheduler)
        return score_each(self, *arguments, **options)

    monkeypatch.setattr(Model, "score_each", spy)
    assert batch(numbered(16), "--score")[0] == 0
    assert schedulers[0].passes < 8


@pytest.mark.parametrize("options", [DRAWN, ("--score",)])
def test_a_lack_of_memory_stops_the_job_and_is_not_recorded(batch, model, options):
    with pytest.raises(MemoryError, match="needs at least") as refusal:
        lw.load(model.source, memory=model.nbytes + 1, layout="compact")
    least = str(refusal.value).split()[-1].replace(",", "")
    lines = jsonl({"prompt": "Hi"}, {"prompt": "é" * 100}, {"prompt": "Hi"})
    status, data = batch(lines, *options, "--raw", "--memory", least, "--layout", "compact")
    assert "line 2: " in status and "more memory" in status and len(records(data)) == 1
    assert batch(lines, *options, "--raw", "--memory", "1G", over=data) == (0, batch(lines, *options, "--raw")[1])


def test_scores_are_those_of_the_model(batch, model):
    reply = [*HELLO, {"role": "assistant", "content": " world"}]
    lines = {"prompt": "Hello world"}, {"prompt": "Hello", "completion": " world"}
    cases = [
        (model.tokenize("Hello world"), 1),
        (model.tokenize("Hello world"), len(model.tokenize("Hello"))),
        (model.tokenize("Hello world"), 1),
        (model.tokenize_chat(reply, add_generation_prompt=False), len(model.tokenize_chat(HELLO))),
    ]
    answers = records(batch(jsonl(*lines), "--score", "--raw")[1] + batch(jsonl(*lines), "--score")[1])
    for answer, (tokens, first) in zip(answers, cases, strict=True):
        assert answer["tokens"] == len(tokens) - first
        assert answer["log_probability"] == pytest.approx(model.log_probabilities(tokens, first).sum())
    assert "no token to score" in records(batch(jsonl({"prompt": ""}), "--score")[1])[0]["error"]


def test_each_line_has_its_own_repeatable_draws(batch, monkeypatch):
    same = jsonl(*[{"prompt": "Hello"}] * 6)
    first = batch(same, *DRAWN)
    texts = {each["text"] for each in records(first[1])}
    assert len(texts) == 6
    assert texts.isdisjoint(each["text"] for each in records(batch(same, *DRAWN, "--seed", 1)[1]))
    monkeypatch.setattr(job, "_WINDOW_BYTES", 4000)
    assert batch(same, *DRAWN, "--batch", 2, "--threads", 1, "--draft", "lookup", "--layout", "compact") == first


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "Hi"', "not one whole JSON object"),
        (b'"Hi"', "not a JSON object"),
        (b"null", "not a JSON object"),
        (b'{"prompt": "\xe9"}', "not UTF-8"),
        (b'{"question": "Hi"}', 'exactly one of "prompt" and "messages"'),
        (b'{"prompt": "Hi", "messages": []}', "exactly one of"),
        (b'{"prompt": [1]}', '"prompt" must be text'),
        (b'{"messages": "Hi"}', '"messages" must be a list'),
        (b'{"messages": [{"content": "Hi"}]}', "role"),
        (b'{"prompt": "Hi", "top_p": 2}', "top_p must be"),
        (jsonl({"prompt": "é" * 500}).strip(), "do not fit in the context"),
        (b'{"prompt": "Hi", "a": ' + b"[" * 64 + b"]" * 64 + b"}", "nested"),
        (b"[" * 100_000, "nested"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_reported_in_its_place(batch, line, cause):
    good, options = b'{"prompt": "Hi"}\n', ("--max-tokens", 4, "--context", 64)
    status, data = batch(good + b"\n" + line + b"\n" + good, *options)
    before, bad, after = records(data)
    assert before["text"] == after["text"]
    assert (bad["line"], "text" in bad) == (3, False) and cause in bad["error"]
    assert "1 of 3 lines failed" in status and f"line 3: {bad['error']}" in batch.errors
    assert batch(good + b"\n" + line + b"\n" + good, *options, over=data) == (status, data)


def test_a_reply_that_fills_the_context_keeps_its_text(batch, model):
    [answer] = records(batch(jsonl({"prompt": "Hello"}), "--raw", "--context", 12)[1])
    assert "filled the context" in answer["error"] and answer["finish_reason"] == "length"
    assert answer["text"] and "".join(model.generate("Hello", max_tokens=20)).startswith(answer["text"])


def test_files_as_people_save_them_give_the_same_bytes(batch):
    clean = jsonl({"prompt": "你好\u2028\x85é"}, {"prompt": "Hello"})
    expected, mark = batch(clean, *DRAWN), b"\xef\xbb\xbf"
    assert (expected[0], len(records(expected[1]))) == (0, 2)
    for ending in b"\r\n", b"\r", b" \n\n\t\n", b"\n" + mark:
        assert batch(mark + clean.replace(b"\n", ending), *DRAWN) == expected
    assert batch(b"\n" + clean.strip(), *DRAWN) == expected
    assert batch(clean.replace("é".encode(), rb"\u00e9").replace(b": ", b":"), *DRAWN) == expected
    assert batch(b"\n") == (0, b"")


def test_a_file_of_another_kind_gets_one_error(batch):
    assert "line 1: it is not UTF-8" in batch(numbered(3).decode().encode("utf-16"))[0]
    status, data = batch(json.dumps([{"prompt": "Hello"}], indent=2).encode())
    assert "is not JSONL" in status and not data


def test_it_resumes_from_any_byte_without_repeating_work(batch, monkeypatch):
    prompts = numbered(2) + b"bad\n" + numbered(1)
    whole = batch(prompts, *DRAWN)
    ends = [index + 1 for index, byte in enumerate(whole[1]) if byte == ord("\n")]
    seen, parse = [], job.parse
    monkeypatch.setattr(job, "parse", lambda text: seen.append(text) or parse(text))
    for cut in 1, 30, whole[1].index("é".encode()) + 1, *(end + step for end in ends for step in (-1, 0, 5)):
        seen.clear()
        assert batch(prompts, *DRAWN, over=whole[1][:cut]) == whole
        assert len(seen) == sum(end > cut for end in ends)


def test_a_killed_run_resumes(batch, model, tmp_path):
    whole, killed = batch(numbered(500), *DRAWN)[1], tmp_path / "killed.jsonl"
    arguments = "batch", model.source, tmp_path / "prompts.jsonl", "-o", killed, *DRAWN, "--batch", 1
    command = [sys.executable, "-m", "lanewise", *map(str, arguments)]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not (killed.exists() and killed.stat().st_size):
            time.sleep(0.002)
        process.kill()
    subprocess.run(command, check=True)
    assert killed.read_bytes() == whole


def test_another_jobs_output_is_refused_and_left_alone(batch, model, tiny_file, tmp_path):
    whole = batch(numbered(3), *DRAWN)[1]
    first, second, third = whole.splitlines(keepends=True)

    def refusal(*options, over=first + second[:70], count=3, **rest):
        status, data = batch(numbered(count), *DRAWN, *options, over=over, **rest)
        assert data == over
        return status

    assert "a job with other prompts." in refusal(count=4)
    assert "a job with another model." in refusal(source=tiny_file("llama"))
    for options in ("--seed", 1), ("--score",), ("--raw",), ("--context", 64), ("--system", "brief"):
        assert "a job with other options." in refusal(*options)
    for foreign in b"notes", b"\nnotes\n", numbered(3):
        assert "is not an output of" in refusal(over=foreign)
    for damaged in first + third, first + first, first + b"notes", first + second[:70] + b"\n" + third:
        assert "changed or damaged at its line 2" in refusal(over=damaged)
    assert "changed or damaged at its line 1" in refusal(over=second)
    moved = shutil.copy(model.source, tmp_path / "moved.gguf")
    assert batch(numbered(3), *DRAWN, over=first, source=moved) == (0, whole)


def test_a_model_counts_by_its_contents(batch, model, tmp_path):
    path = Path(shutil.copy(model.source, tmp_path / "model.gguf"))
    data, weights = batch(numbered(1), *DRAWN, source=path)[1], bytearray(path.read_bytes())
    weights[-100] ^= 1
    (changed := tmp_path / "changed.gguf").write_bytes(weights)
    assert "another model" in batch(numbered(1), *DRAWN, over=data, source=changed.replace(path))[0]


def test_the_output_must_be_a_file_of_its_own(run, model, tmp_path):
    (prompts := tmp_path / "prompts.jsonl").write_bytes(numbered(1))
    os.link(prompts, tmp_path / "link")
    for name in prompts, tmp_path / "link":
        assert "is the input" in run("batch", model.source, prompts, "-o", name)[0]
    assert "ordinary file" in run("batch", model.source, prompts, "-o", tmp_path)[0]
    assert prompts.read_bytes() == numbered(1)


def test_a_second_run_on_one_output_is_refused(batch, output):
    with open_output(output, ["tag"]):
        status, data = batch(numbered(1), *DRAWN)
    assert "another run is writing" in status and not data


@pytest.mark.parametrize("most", [0, 1])
def test_memory_does_not_grow_with_the_input(most, run, model, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "_WINDOW_BYTES", 100_000)

    def peak(count):
        (prompts := tmp_path / f"{count}.jsonl").write_bytes(jsonl({"prompt": "Hi", "notes": "x" * 10_000}) * count)
        tracemalloc.start()
        try:
            assert run("batch", model.source, prompts, "-o", f"{prompts}.out", "--raw", "--max-tokens", most)[0] == 0
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(100) + 2e6 > peak(1000)  # which has 9 MB more text


def test_options_that_do_not_go_together(batch):
    assert "--workers needs --ray" in batch(numbered(1), "--workers", 2)[0]
    assert "--raw leaves out" in batch(numbered(1), "--raw", "--system", "brief")[0]
    assert "--layout cannot go with --ray" in batch(numbered(1), "--ray", "--layout", "mapped")[0]


def test_only_the_ray_option_needs_ray(python, model, output):
    arguments = ["batch", model.source, str(EXAMPLE), "-o", str(output), "--max-tokens", "1"]
    printed = python(
        "import sys\nsys.modules['ray'] = None\nfrom lanewise.cli import main\n"
        "for extra in [], ['--ray']:\n"
        f"    try: main({arguments} + extra)\n"
        "    except SystemExit as stop: print(stop.code or 0)"
    )
    assert printed.startswith("0\n") and 'pip install ".[ray]"' in printed


@pytest.mark.parametrize("options", [(), ("--raw",), ("--score",)])
def test_a_vast_line_is_refused_from_its_start(batch, options):
    status, data = batch(jsonl({"prompt": "the user " * 500_000}, {"prompt": "Hello you"}), *DRAWN, *options)
    vast, small = records(data)
    assert status and "or more tokens do not fit" in vast["error"] and "error" not in small


def test_a_job_keeps_one_date_for_a_template_that_asks(batch, tmp_path):
    name, metadata, tensors = tiny.gguf_parts("llama")
    dated = "{{ strftime_now('%F') if messages|length == 1 }}"
    metadata["tokenizer.chat_template"] = dated + "{{ messages|join(attribute='content') }}"
    source, lines = tiny.write_gguf(tmp_path / "m.gguf", name, metadata, tensors), numbered(3)
    job = partial(batch, lines, "--score", "--system", "", source=source)
    assert not any("template_date" in each for each in records(job()[1]))
    job = partial(batch, jsonl(*[{"messages": HELLO}] * 3), "--score", source=source)
    (status, dated), now = job("--date", "2001-02-03"), records(job()[1])[0]
    assert (status, {each["template_date"] for each in records(dated)}) == (0, {"2001-02-03"})
    assert records(dated)[0]["log_probability"] == pytest.approx(
        lw.load(source).log_probabilities("2001-02-03Hello").sum()
    )
    assert abs(date.fromisoformat(now["template_date"]) - date.today()).days <= 1
    start = dated[: len(dated) // 2]
    assert job(over=start) == (0, dated)
    status, left = job("--date", "2001-02-04", over=start)
    assert "begun with the date 2001-02-03" in status and left == start


def texts(batch, lines, *options):
    return [each.get("error") or each["text"] for each in records(batch(jsonl(*lines), *options)[1])]


def test_openais_fields_are_applied(batch, model):
    def answer(messages=HELLO, **options):
        return "".join(model.chat(messages, **{"max_tokens": 8} | options))

    brief, schema = [{"role": "system", "content": "brief"}, *HELLO], {"const": {"a": 1}}
    idle = {"n": 1, "logprobs": False, "presence_penalty": 0, "tool_choice": "auto", "model": "x", "body": "data"}
    body = {"model": "x", "messages": HELLO, "max_completion_tokens": 2}
    formatted = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    cases = [
        ({"prompt": "Hello", "system": "brief"}, answer(brief)),
        ({"messages": HELLO, "system": "brief"}, answer(brief)),
        ({"prompt": "Hello", "max_completion_tokens": 2}, answer(max_tokens=2)),
        ({"prompt": "Hello", "response_format": {"type": "text"}, **idle}, answer()),
        ({"prompt": "Hello", "response_format": {"type": "json_object"}}, answer(schema={"type": "object"})),
        ({"prompt": "Hello", "response_format": formatted}, answer(schema=schema)),
        ({"prompt": "Hello", "tools": [{"type": "function"}], "tool_choice": "none"}, answer()),
        ({"prompt": "Hello", "stop_token_ids": [int(model.logits(HELLO)[-1].argmax())]}, ""),
        ({"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}, answer(max_tokens=2)),
        ({"url": "/v1/completions", "body": {"prompt": "Hello"}}, "".join(model.generate("Hello", max_tokens=8))),
    ]
    assert texts(batch, [line for line, _ in cases], "--max-tokens", 8) == [text for _, text in cases]


def test_a_field_that_cannot_be_applied_fails_its_line_by_name(batch):
    fields = {
        "n": 2,
        "tool_choice": "required",
        "logprobs": 5,
        "top_logprobs": 2,
        "reasoning_effort": "low",
        "response_format": {"type": "xml"},
        "chat_template_kwargs": [],
        "max_completion_tokens": 2,
        "system": 1,
        "grammar": "root ::= 'a'",
    }
    lines = {name: {"prompt": "Hello", "max_tokens": 1, name: value} for name, value in fields.items()}
    lines["mirostat"] = {"body": {"messages": HELLO, "mirostat": 2}}
    lines["embeddings"] = {"url": "/v1/embeddings", "body": {"input": "Hello"}}
    answers = records(batch(jsonl(*lines.values()))[1])
    assert [name for name, each in zip(lines, answers, strict=True) if name not in each.get("error", "")] == []


def test_a_templates_variables_come_from_the_command_and_the_line(batch, model):
    template = "{{ messages[0].content }}{{ ' the user' if enable_thinking }}"
    lines = [{"prompt": "Hello"}, {"prompt": "Hello", "chat_template_kwargs": {"enable_thinking": False}}]
    options = "--max-tokens", 4, "--chat-template", template, "--var"
    expected = ["".join(model.generate(text, max_tokens=4)) for text in ("Hello the user", "Hello")]
    assert texts(batch, lines, *options, "enable_thinking=true") == expected
    status, data = batch(jsonl(*lines), *options, "enable_thnking=true")
    assert "enable_thnking" in status and not data


def test_special_reads_control_tokens(batch):
    framed = {"prompt": "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"}
    assert texts(batch, [framed], *DRAWN, "--special") == texts(batch, [{"prompt": "Hello"}], *DRAWN)


def test_a_table_from_pandas_gives_the_same_answers(batch):
    clean = {"prompt": "Hello", "max_tokens": 5, "seed": 3}, {"prompt": "Hello"}
    gaps = dict.fromkeys(["max_tokens", "seed", "system", "messages"], float("nan"))
    table = {"prompt": "Hello", "max_tokens": 5.0, "seed": 3.0}, {"prompt": "Hello", **gaps}
    assert texts(batch, table, *DRAWN) == texts(batch, clean, *DRAWN)
    assert b"NaN" not in batch(jsonl(*table), *DRAWN)[1]
    assert "must be an integer" in texts(batch, [{"prompt": "Hello", "max_tokens": 5.5}])[0]


def test_an_output_that_an_editor_saved_resumes(batch):
    whole = batch(numbered(3), *DRAWN)[1]
    first, second, _ = whole.splitlines(keepends=True)
    for over in whole + b"\n", first + b"\n \n", first + second[:70] + b"\n", first + second.strip(), b"\n":
        assert batch(numbered(3), *DRAWN, over=over) == (0, whole)
    status, data = batch(numbered(3), *DRAWN, over=b"\xef\xbb\xbf" + (first + second + b"\n").replace(b"\n", b"\r\n"))
    assert (status, records(data)) == (0, records(whole))


def test_a_vast_system_message_fails_its_line_alone(batch):
    vast, small = texts(batch, [{"prompt": "Hello", "system": "the user " * 1_100_000}, {"prompt": "Hello"}], *DRAWN)
    assert "or more tokens do not fit" in vast and "do not fit" not in small


def test_a_job_of_version_0_2_resumes_as_it_began(batch):
    """Its model asks for a temperature, which that version did not read; nor did it read a line's "n" or "system"."""
    folder = Path(__file__).parent / "data" / "batch-0.2.1"
    prompts, begun = ((folder / name).read_bytes() for name in ("prompts.jsonl", "half-done.jsonl"))
    job = partial(batch, prompts, source=folder / "model.gguf")
    status, data = job("--max-tokens", 8, over=begun)
    chat = partial(lw.load(folder / "model.gguf").chat, [{"role": "user", "content": "the user"}], max_tokens=8)
    assert (status, len(records(data))) == (0, 4) and data.startswith(begun[: begun.rindex(b"\n")])
    assert [each.get("numerics") for each in records(data)] == [None, None, NUMERICS, NUMERICS]
    assert f"records of numerics 1. It goes on with {NUMERICS}" in batch.errors
    assert records(data)[2]["text"] == "".join(chat(temperature=0)) != "".join(chat(seed=0))
    assert job("--max-tokens", 8, over=begun[:40])[1].count(b"\n") == 4
    assert "a job with other options" in job("--max-tokens", 9, over=begun)[0]
    assert "a job with other options" in job("--max-tokens", 8, "--stop-token", 1, over=begun)[0]


def test_a_job_of_version_0_2_resumes_though_its_quantize_is_now_refused(batch, tiny_file):
    source, lines = Path(tiny_file("llama", "Q8_0")), numbered(2)
    task, read = job.Task(sampling=Options(max_tokens=2, seed=0)), enumerate(lines.decode().splitlines())
    _, old_tag = tagged_tasks([job.Line(at, at + 1, text) for at, text in read], source, task, Setup("Q4_0"))
    begun = jsonl({"job": old_tag, "index": 0, "numerics": NUMERICS, "text": "a line's own field is no version"})
    resume = partial(batch, lines, "--max-tokens", 2, "--quantize", "Q4_0", source=source)
    status, data = resume(over=begun)
    assert (status, len(records(data))) == (0, 2) and "records of numerics 1" in batch.errors
    assert "quantised already" in resume()[0]


def test_a_new_option_changes_no_tag(model):
    @dataclass(frozen=True, kw_only=True)
    class Later(Options):
        novelty: float = 0.0

    def tag(options):
        return next(iter(tagged_tasks([], Path(model.source), job.Task(sampling=options), Setup())))

    assert tag(Options(top_k=3)) == tag(Later(top_k=3)) != tag(Later(top_k=3, novelty=1))
