"""Replies under a regular expression, a grammar or a forced call; and guessing under those."""

import io
import json
import re
import sys

import pytest
from test_server import HELLO, TOOLS

import lanewise as lw

LONG_KEYS = {
    "type": "object",
    "properties": {"a rather long key": {"type": "boolean"}, "and another such": {"type": "string", "maxLength": 30}},
    "required": ["a rather long key", "and another such"],
    "additionalProperties": False,
}
CONSTRAINTS = [
    {"regex": r"(Hello|world)( (the|and|of)){20}\.[a-z]{0,9}"},
    {"grammar": 'start: "(" /[0-9]{9}/ ")" | "[" start "]"'},
    {"schema": LONG_KEYS},
    {"tools": TOOLS, "tool_choice": "weather", "max_tokens": 60},
]


@pytest.mark.parametrize("grammar", ['root ::= "no" | "yes" [0-9]', 'start: "no" | "yes" /[0-9]/'])
def test_a_grammar_is_lark_or_gbnf(model, grammar):
    texts = {model.generate("Hello", grammar=grammar, temperature=9, seed=seed).text for seed in range(12)}
    assert len(texts) > 2 and all(re.fullmatch(r"no|yes\d", text) for text in texts)


def test_a_pattern_never_matches_a_control_token(model):
    favoured = dict.fromkeys(model.tokenize("<|im_start|>", special=True), 100)
    assert not favoured.keys() & model.generate("Hello", regex=".{20}", logit_bias=favoured).tokens


@pytest.mark.parametrize("constraint", CONSTRAINTS, ids=lambda each: next(iter(each)))
@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_neither_forced_tokens_nor_guesses_change_a_bit(name, constraint, tiny_file, monkeypatch):
    def replies(**options):
        model = lw.load(tiny_file(name))
        made = [
            model.chat(HELLO, temperature=0.5, seed=seed, top_logprobs=2, **constraint, **options) for seed in range(4)
        ]
        return [(each.tokens, each.logprobs, each.top_logprobs, each.message) for each in made], model.status.passes

    with monkeypatch.context() as patch:
        patch.setattr("lanewise.text.grammar.Constraint.forced", lambda _: [])
        expected, one_by_one = replies(draft=None)
    for draft in None, "lookup", lw.load(tiny_file(name, "Q8_0")):
        found, passes = replies(draft=draft)
        assert found == expected and passes <= one_by_one
    assert passes < one_by_one or "grammar" in constraint  # whose digits are neither forced nor guessed


def test_forced_tokens_are_fed_together(model):
    reply = model.generate("Hello", regex="a long text that leaves the model no choice at all")
    assert reply.finish_reason == "stop" and model.status.passes <= len(reply.tokens) // 8 + 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"regex": "a", "schema": {}}, "only one of schema and regex"),
        ({"regex": 5}, "regex must be a str"),
        ({"regex": "(?<=a)b"}, "the regex cannot be followed"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": 'root ::= ("a"'}, "grammar"),
        ({"tool_choice": "required"}, "tool_choice goes with messages"),
        ({"suffix": "x"}, "suffix"),
    ],
    ids=str,
)
def test_bad_constraints_are_refused(model, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        model.generate("Hello", **options)


def test_a_choice_of_none_hides_the_tools(model):
    assert model.chat(HELLO, tools=TOOLS, tool_choice="none", max_tokens=5).usage.prompt_tokens == len(
        model.tokenize_chat(HELLO)
    )


def test_commands_constrain_and_call(run, model, tmp_path, monkeypatch):
    assert re.fullmatch(r"\d{4}\n", run("run", model.source, "Hello", "--regex", "[0-9]{4}")[1])
    (grammar := tmp_path / "g.gbnf").write_text('\ufeffroot ::= "yes"\r\n', encoding="utf-8")
    assert run("run", model.source, "Hello", "--grammar", grammar)[1] == "yes\n"
    forced = "--tools", json.dumps(TOOLS), "--tool-choice", "weather"
    expected = model.chat(HELLO, tools=TOOLS, tool_choice="weather").message
    assert json.loads(run("run", model.source, "Hello", *forced)[1]) == expected

    (lines := tmp_path / "in.jsonl").write_text(
        json.dumps({"prompt": "Hello", "tools": TOOLS, "tool_choice": "weather"})
    )
    assert run("batch", model.source, lines, "-o", tmp_path / "out.jsonl")[0] == 0
    record = json.loads((tmp_path / "out.jsonl").read_text("utf-8"))
    assert (record["assistant_message"], record["finish_reason"]) == (expected, "tool_calls")

    prompts, generate = [], lw.Model.generate
    monkeypatch.setattr(
        lw.Model,
        "generate",
        lambda self, prompt, **options: prompts.append(prompt) or generate(self, prompt, **options),
    )
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hello\nRain\n")))
    assert run("chat", model.source, *forced)[0] == 0
    result = {"role": "tool", "tool_call_id": expected["tool_calls"][0]["id"], "content": "Rain"}
    assert prompts[-1] == [*HELLO, expected, result]
