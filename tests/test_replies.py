"""Reasoning and tool calls: parsed, constrained and written back, through small templates in each family's syntax."""

import json
import random
import time
from itertools import groupby, pairwise

import numpy as np
import pytest
from jsonschema import validate
from test_text import CONTROL, LETTERS, NORMAL, byte_level

from lanewise.text.grammar import answer_grammar
from lanewise.text.replies import Call, Content, Reasoning, syntaxes
from lanewise.text.replies.style import Stage
from lanewise.text.replies.writing import write_calls


def template(call="", before="", after="", between="", words="", opening=""):
    """`call` has NAME and JSON in it. With no `call`, the template writes none."""
    call = call.replace("NAME", "{{ c.function.name }}").replace("JSON", "{{ c.function.arguments | tojson }}")
    loop = f"{{% for c in m.tool_calls %}}{call}{{{{ {between!r} if not loop.last }}}}{{% endfor %}}"
    calls = f"{{% if m.tool_calls %}}{before}{loop}{after}{{% endif %}}" if call else ""
    return (
        f"{{# {words} #}}{{{{ tools | tojson if tools }}}}"
        f"{{% for m in messages %}}<|turn|>{{{{ m.role }}}}:{{{{ m.content }}}}{calls}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|turn|>assistant:{opening}{{% endif %}}"
    )


def pairs(body):
    return f"{{% for k, v in c.function.arguments.items() %}}{body}{{% endfor %}}"


def wide(text):
    return text.replace("|", "\uff5c").replace("_", "▁")


OBJECT = '{"name": "NAME", "arguments": JSON}'
BEGIN, SEP, END, ALL_BEGIN, ALL_END = (
    wide(f"<|tool_{word}|>") for word in ("call_begin", "sep", "call_end", "calls_begin", "calls_end")
)
XML = (
    "<tool_call>\n<function=NAME>\n"
    + pairs("<parameter={{ k }}>\n{{ v }}\n</parameter>\n")
    + "</function>\n</tool_call>"
)
GLM = "<tool_call>NAME" + pairs("<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>") + "</tool_call>"
TEMPLATES = {
    "HERMES": template(f"<tool_call>\n{OBJECT}\n</tool_call>", between="\n", words="</think>"),
    "QWEN_XML": template(XML, opening="<think>\n"),
    "GLM": template(GLM, opening="<think>"),
    "GEMMA": template(
        "<|tool_call>call:NAME{{ '{' }}" + pairs("{{ k }}:{{ v }}") + "}<tool_call|>", words="<channel|>"
    ),
    "MISTRAL": template("[TOOL_CALLS]NAME[ARGS]JSON", words="[THINK]"),
    "MISTRAL_IDS": template("[TOOL_CALLS]NAME[CALL_ID]{{ c.id }}[ARGS]JSON"),
    "MISTRAL_LIST": template(OBJECT, "[TOOL_CALLS][", "]", ", "),
    "NEMOTRON": template(OBJECT, "<TOOLCALL>[", "]</TOOLCALL>", ", "),
    "DEEPSEEK": template(f"{BEGIN}function{SEP}NAME\n```json\nJSON\n```{END}", ALL_BEGIN, ALL_END),
    "DEEPSEEK_3_1": template(f"{BEGIN}NAME{SEP}JSON{END}", ALL_BEGIN, ALL_END),
    "LLAMA": template('{"name": "NAME", "parameters": JSON}'),
    "HARMONY": template(words="<|channel|> <|message|>"),
    "LFM": template(words="List of tools: "),
    "PHI": template(words="<|/tool|>"),
    "GRANITE": template(words="<|tool_call|> thinking"),
    "GRANITE_3_1": template(words="<|tool_call|>"),
    "GENERIC": template(),
}
MARKERS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|tool_call|>", "<|/tool_call|>"),
    *("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]", BEGIN, SEP, END, ALL_BEGIN, ALL_END),
    *("<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|tool_call_start|>", "<|tool_call_end|>"),
    *("<|end|>", "<|return|>", "<|call|>"),
]


def tokenizer_with(controls=(), words=()):
    words = [*words, "\n</parameter>"]  # or a random walk would never end a value
    tokens = [*LETTERS, "<|turn|>", "<|im_end|>", *controls, *words]
    types = [NORMAL] * len(LETTERS) + [CONTROL] * (2 + len(controls)) + [4] * len(words)
    return byte_level(tokens=tokens, token_type=types, merges=[], eos_token_id=len(LETTERS) + 1)


WITH_CONTROLS = tokenizer_with(MARKERS)
WITH_WORDS = tokenizer_with(words=[marker for marker in MARKERS if marker not in ("<|end|>", "<|call|>", "<|return|>")])


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TEXT, COUNT = {"type": "string"}, {"type": "integer", "minimum": 2, "maximum": 40}
POINT = {"type": "object", "properties": {"y": COUNT, "tag": TEXT}, "required": ["y"]}
TOOLS = [
    tool("sky", ["town"], town=TEXT, days=COUNT, exact={"type": "boolean"}),
    tool("sky_at", ["points"], unit={"enum": ["1", "c"]}, points={"type": "array", "items": POINT}),
    tool("now"),
    tool(
        "odd.one",
        ["code", "note", "either", "short", "same"],
        code={"type": "string", "pattern": "^[0-9]{2}$"},
        note={"anyOf": [TEXT, {"type": "null"}]},
        either={"anyOf": [TEXT, COUNT]},
        short={"type": "string", "minLength": 1, "maxLength": 3},
        same={"type": "array", "items": {"$ref": "#/properties/code"}, "maxItems": 2},
    ),
]
SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
ASK = {"role": "user", "content": "Is <think> a tag?"}
OSLO, NOW = Call("sky", '{"town": "Oslo"}'), Call("now", "{}")
HERMES_OSLO = '<tool_call>\n{"name": "sky", "arguments": {"town": "Oslo"}}\n</tool_call>'


def form_of(family, tokenizer=WITH_CONTROLS, tools=TOOLS, **options):
    prompt = tokenizer.encode_chat([ASK], chat_template=TEMPLATES[family])
    return tokenizer.reply_form(prompt, tools, chat_template=TEMPLATES[family], **options)


def parsed(form, *pieces):
    parser = form.parser()
    parts = [part for piece in pieces for part in parser.push(piece)] + parser.finish()
    joined = []
    for kind, run in groupby(parts, type):
        alike = list(run)
        joined += alike if kind is Call else [kind("".join(part.text for part in alike))]
    return joined


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_template_picks_its_syntax(family):
    assert form_of(family).style.syntax is getattr(syntaxes, family)


REPLIES = [
    ("GLM", "</think><tool_call>sky<arg_key>town</arg_key><arg_value>Oslo</tool_call>", [OSLO]),
    (
        "QWEN_XML",
        "</think><function=sky>\n<parameter=town>\nOslo\n<parameter=days>\n3\n</function>\n</tool_call>",
        [Call("sky", '{"town": "Oslo", "days": 3}')],
    ),
    ("MISTRAL", "So[TOOL_CALLS]", [Content("So")]),
    (
        "HERMES",
        f"<think>\nHm\n</think>\n\nWait\n{HERMES_OSLO}\n{HERMES_OSLO}\n",
        [Reasoning("Hm"), Content("Wait"), OSLO, OSLO],
    ),
    ("HERMES", f"<think>{HERMES_OSLO}</think> a", [Reasoning(HERMES_OSLO), Content(" a")]),
    ("HERMES", r"""<tool_call>{"arguments": "{\"town\": \"Oslo\"}", "name": "sky"}</tool_call>""", [OSLO]),
    ("HERMES", f"<tool_call> oops {HERMES_OSLO}", [Content("<tool_call> oops "), OSLO]),
    (
        "QWEN_XML",
        "Hm\n</think>\n\n<tool_call>\n<function=sky>\n<parameter=town>\n 12</parameter>.\n\n</parameter>\n"
        "<parameter=days>\n12\n</parameter>\n<parameter=exact>\nTrue\n</parameter>\n</function>\n</tool_call>",
        [Reasoning("Hm"), Call("sky", r'{"town": " 12</parameter>.\n", "days": 12, "exact": true}')],
    ),
    ("QWEN_XML", "Hm\n<tool_call>\n<function=now>\n</function>\n</tool_call>", [Reasoning("Hm"), NOW]),
    ("GLM", "</think><tool_call>sky<arg_key>town</arg_key><arg_value>Oslo</arg_value></tool_call>", [OSLO]),
    (
        "GEMMA",
        '<|channel>thought\nHm\n<channel|><|tool_call>call:sky{town:<|"|>Oslo<|"|>}<tool_call|>',
        [Reasoning("Hm"), OSLO],
    ),
    ("MISTRAL", "[THINK]Hm[/THINK]So\n[TOOL_CALLS]now[ARGS]{}", [Reasoning("Hm"), Content("So\n"), NOW]),
    ("MISTRAL_IDS", "[TOOL_CALLS]now[CALL_ID]a12345678[ARGS]{}[TOOL_CALLS]now[ARGS]{}", [NOW, NOW]),
    ("MISTRAL_LIST", '[TOOL_CALLS] [{"name": "now", "arguments": {}}, {"na', [NOW, Content(', {"na')]),
    ("DEEPSEEK", f"{ALL_BEGIN}{BEGIN}function{SEP}now\n```json\n{{}}\n```{END}{ALL_END}", [NOW]),
    ("LLAMA", '{"name": "sky", "parameters": {"town": "Oslo"}}', [OSLO]),
    ("LLAMA", "[sky(town='Oslo'), now()]", [OSLO, NOW]),
    ("LFM", r"<|tool_call_start|>[sky(town='O\x73lo')]<|tool_call_end|>Wait", [OSLO, Content("Wait")]),
    ("GRANITE_3_1", '<tool_call>[{"name": "now", "arguments": {}}]', [NOW]),
    ("GENERIC", 'Wait\n{"name": "now", "arguments": {}}', [Content("Wait"), NOW]),
    ("GENERIC", '```json\n{"name": "now", "arguments": {}}\n```', [NOW]),
    (
        "HARMONY",
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
        '<|channel|>commentary to=functions.sky <|constrain|>json<|message|>{"town":"Oslo"}',
        [Reasoning("Hm"), OSLO],
    ),
    ("HARMONY", "<|channel|>final<|message|>Hi", [Content("Hi")]),
]


@pytest.mark.parametrize(("family", "text", "expected"), REPLIES)
def test_replies_are_parsed(family, text, expected):
    assert parsed(form_of(family), text) == parsed(form_of(family), *text) == expected


@pytest.mark.parametrize("family", sorted(TEMPLATES.keys() - {"QWEN_XML", "GLM"}))
@pytest.mark.parametrize(
    "text",
    ["\n a <b> \n\n", " ", "[]", "[1] x", '{"name": "sky"}', "```json\n[]\n```", "[" * 500, HERMES_OSLO[:-20],
     HERMES_OSLO.replace("sky", "sea"), '{"name": "sky", "arguments": ' + "[" * 5000],
)  # fmt: skip
def test_what_is_no_call_comes_back_whole(family, text):
    assert parsed(form_of(family), text) == [Content(text)]


def test_the_options_limit_the_calls():
    twice = f"{HERMES_OSLO}\n{HERMES_OSLO}"
    for options in {"tools": None}, {"tool_choice": "none"}, {"tool_choice": "now"}:
        assert parsed(form_of("HERMES", **options), twice) == [Content(twice)]
    assert parsed(form_of("HERMES", parallel_tool_calls=False), twice) == [OSLO, Content(f"\n{HERMES_OSLO}")]


def test_only_what_may_begin_a_marker_is_held_back():
    parser = form_of("HERMES").parser()
    assert parser.push("a <b\n<to") == [Content("a <b")]
    assert parser.push("p ") == [Content("\n<top ")]
    assert parser.push(HERMES_OSLO) == [OSLO]


def test_the_prompt_shows_where_the_reply_is():
    source = TEMPLATES["HERMES"]
    for begun, kind in ("<think>\nHm", Reasoning), ("<think>Hm</think>So", Content), ("So", Content):
        messages = [ASK, {"role": "assistant", "content": begun}]
        prompt = WITH_CONTROLS.encode_chat(messages, chat_template=source, continue_final_message=True)
        assert parsed(WITH_CONTROLS.reply_form(prompt, chat_template=source), "<think>") == [kind("<think>")]


def test_no_cutting_changes_the_parts():
    rng = random.Random(0)
    for family, text, _ in REPLIES:
        form = form_of(family)
        for _ in range(60):
            start, end = sorted(rng.choices(range(len(text) + 1), k=2))
            damaged = text[:end] + rng.choice(["", "\n", '"', *MARKERS]) + text[rng.choice([start, end, len(text)]) :]
            cuts = [0, *sorted(rng.choices(range(len(damaged) + 1), k=8)), len(damaged)]
            pieces = [damaged[start:end] for start, end in pairwise(cuts)]
            assert parsed(form, damaged) == parsed(form, *pieces) == parsed(form, *damaged)


@pytest.mark.parametrize("start", ["", '<tool_call>{"name": "sky", "arguments": {"town": "'])
@pytest.mark.parametrize("piece", ["word", " ", "<tool_call>"])
def test_time_is_linear(start, piece):
    def seconds(count):
        began = time.process_time()
        parsed(form_of("HERMES"), start, *[piece] * count)
        return time.process_time() - began

    assert seconds(16_000) < 24 * seconds(2000) + 0.1


def walk(tokenizer, grammars, rng):
    """A random text of the grammar. It favours markers and punctuation, which end things or might confuse."""
    constraint, tokens = tokenizer.constraint(grammars), []
    pieces = [tokenizer.piece(token) for token in range(tokenizer.size)]
    weights = np.array([12 if len(piece) > 1 else 25 if piece in b'"]}<\n' else 1 for piece in pieces])
    for _ in range(5000):
        allowed = np.flatnonzero(constraint.allowed(tokenizer.size))
        (token,) = rng.choices(allowed.tolist(), weights[allowed].tolist())
        if token in tokenizer.stops:
            return tokenizer.decode(tokens, special=True)
        constraint.consume(token)
        tokens.append(token)
    return None


def accepts(tokenizer, grammars, text):
    constraint = tokenizer.constraint(grammars)
    for token in tokenizer.encode(text, special=True):
        if not constraint.allowed(tokenizer.size)[token]:
            return False
        constraint.consume(token)
    return constraint.allowed(tokenizer.size)[tokenizer.eos]


@pytest.mark.parametrize("tokenizer", [WITH_CONTROLS, WITH_WORDS], ids=["controls", "words"])
@pytest.mark.parametrize("family", TEMPLATES)
def test_any_text_of_the_grammar_is_valid_calls(family, tokenizer):
    if family == "HARMONY" and tokenizer is WITH_WORDS:
        pytest.skip("a random walk would never spell out the end of a message")
    rng = random.Random(family)
    for choice in "required", *SCHEMAS:
        is_parallel = choice == "required"
        form = form_of(family, tokenizer, tool_choice=choice, parallel_tool_calls=is_parallel)
        for _ in range(4):
            text = walk(tokenizer, [{"lark_grammar": form.grammar(False)}], rng)
            calls = [part for part in parsed(form, text) if not isinstance(part, Reasoning)]
            assert len(calls) == 1 or (calls and is_parallel), text
            for call in calls:
                assert isinstance(call, Call) and choice in ("required", call.name), text
                validate(json.loads(call.arguments), SCHEMAS[call.name])


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_reply_is_the_answer_or_calls(family):
    form = form_of(family)
    assert form.grammar(False) is None
    schema = {"properties": {"n": COUNT}, "type": "object", "required": ["n"], "additionalProperties": False}
    grammars = [{"lark_grammar": form.grammar(True)}, answer_grammar(schema, None, None) | {"name": "answer"}]
    rng, kinds = random.Random(1), set()
    for _ in range(200):
        last = parsed(form, walk(WITH_CONTROLS, grammars, rng))[-1]
        if isinstance(last, Content):
            validate(json.loads(last.text), schema)
        kinds.add(type(last))
        if len(kinds) > 1:
            break
    assert kinds == {Content, Call}


@pytest.mark.parametrize("tokenizer", [WITH_CONTROLS, WITH_WORDS], ids=["controls", "words"])
@pytest.mark.parametrize("family", TEMPLATES)
def test_strict_tools_leave_text_free_and_hold_calls_to_their_schema(family, tokenizer):
    if "DEEPSEEK" in family and tokenizer is WITH_WORDS:
        pytest.skip("its markers are always control tokens")
    strict = [{**TOOLS[0], "function": TOOLS[0]["function"] | {"strict": True}}]
    form = form_of(family, tokenizer, strict)
    grammars = [{"lark_grammar": form.grammar(False)}]
    syntax = form.style.syntax
    opening = form.style.thinking.closing + form.style.thinking.after_closing if form.stage is Stage.REASONING else ""

    def call(days):
        if syntax is syntaxes.GEMMA:
            return f'<|tool_call>call:sky{{days:{days},town:<|"|>Oslo<|"|>}}<tool_call|>'
        return write_calls(syntax, [{"name": "sky", "arguments": {"town": "Oslo", "days": days}}])

    prose = "If a < b, [see] {this} <tool <b>"
    assert accepts(tokenizer, grammars, opening + (syntaxes.FINAL if syntax is syntaxes.HARMONY else "") + prose)
    assert accepts(tokenizer, grammars, opening + call(3))
    assert not accepts(tokenizer, grammars, opening + call(99))
    if syntax.opening:
        assert accepts(tokenizer, grammars, opening + prose + call(3))
        assert not accepts(tokenizer, grammars, opening + prose + call(99))


@pytest.mark.parametrize(
    ("value", "is_allowed"),
    [
        ("a < b </param <<", True),
        ("<parameter>", True),
        ("", False),
        ("a</parameter>b", False),
        ("<<parameter=", False),
    ],
)
def test_a_bare_string_may_hold_anything_but_its_own_tags(value, is_allowed):
    tools = [tool("f", a={"type": "string", "minLength": 1, "maxLength": 100_000})]
    grammars = [{"lark_grammar": form_of("QWEN_XML", WITH_WORDS, tools, tool_choice="f").grammar(False)}]
    text = f"</think>\n\n<tool_call>\n<function=f>\n<parameter=a>\n{value}\n</parameter>\n</function>\n</tool_call>"
    assert accepts(WITH_WORDS, grammars, text) == is_allowed


def test_the_grammar_closes_reasoning_that_the_prompt_opened():
    grammars = [{"lark_grammar": form_of("GLM", tool_choice="now").grammar(False)}]
    assert accepts(WITH_CONTROLS, grammars, "Hm</think>\n\n<tool_call>now</tool_call>")
    assert not accepts(WITH_CONTROLS, grammars, "<tool_call>now</tool_call>")


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"tool_choice": "sea"}, ValueError, "'sea', which is not among"),
        ({"tool_choice": 3}, TypeError, "tool_choice must be"),
        ({"tools": [], "tool_choice": "required"}, ValueError, "no tools"),
        ({"tools": TOOLS * 2}, ValueError, "two tools have the name 'sky'"),
        ({"tools": [tool(f"f{number}") for number in range(513)]}, ValueError, "limit is 512"),
        ({"tools": [tool("a b")]}, ValueError, "'a b'"),
        ({"tools": [{"type": "web_search"}]}, ValueError, "'web_search'"),
        ({"tools": "sky"}, TypeError, "list of dicts"),
        ({"tools": [tool("f", ["a>"])], "tool_choice": "f"}, ValueError, "cannot write the parameter 'a>'"),
    ],
)
def test_bad_options_are_named(options, error, cause):
    with pytest.raises(error, match=cause):
        form_of("GLM", **options).grammar(False)


def prompt_text(source, messages, **options):
    return WITH_CONTROLS.decode(WITH_CONTROLS.encode_chat(messages, chat_template=source, **options), special=True)


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("GRANITE_3_1", '<tool_call>[{"name": "now", "arguments": {}}, {"name": "sky", "arguments": {"town": "Å"}}]'),
        ("LFM", '<|tool_call_start|>[sky(town="Oslo", exact=True)]<|tool_call_end|>'),
        ("GENERIC", '{"name": "now", "arguments": {}}'),
    ],
)
def test_calls_go_back_as_written_through_a_template_that_writes_none(family, text):
    calls = [{"id": "1", "type": "function", "function": vars(call)} for call in parsed(form_of(family), text)]
    messages = [ASK, {"role": "assistant", "content": None, "tool_calls": calls}, {"role": "tool", "content": "rain"}]
    assert f"assistant:{text}<|turn|>tool:rain" in prompt_text(TEMPLATES[family], messages, tools=TOOLS)


def test_reasoning_goes_back_as_written_through_a_template_with_no_field_for_it():
    messages = [ASK, {"role": "assistant", "content": "So", "reasoning_content": "Hm"}, ASK]
    assert "assistant:<think>\nHm\n</think>\n\nSo" in prompt_text(template(words="<think>"), messages)


def test_a_template_that_never_reads_tools_gets_them_in_the_system_message():
    source = "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}{% endfor %}"
    text = prompt_text(source, [{"role": "system", "content": "Be brief."}, ASK], tools=TOOLS)
    assert text.startswith('<|turn|>system:Be brief.\n\nYou can call these tools:\n{"name": "sky"')
    assert '{"name": "tool_name", "arguments": {"parameter": "value"}}' in text
    phi = source.replace("{{ m.content }}", "{{ m.content }}{{ '<|tool|>' + m.tools + '<|/tool|>' if m.tools }}")
    assert prompt_text(phi, [ASK], tools=TOOLS).startswith('<|turn|>system:<|tool|>[{"name": "sky"')


@pytest.mark.parametrize(
    ("markers", "expected"),
    [
        (
            ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
            "<|fim_prefix|>a<|turn|><|fim_suffix|>b<|fim_middle|>",
        ),
        (["[PREFIX]", "[SUFFIX]"], "[SUFFIX]b[PREFIX]a<|turn|>"),
    ],
)
def test_infill(markers, expected):
    tokenizer = tokenizer_with(markers)
    tokens, stops = tokenizer.encode_infill("a<|turn|>", "b", 100)
    assert tokenizer.decode(tokens, special=True) == expected
    assert tokenizer.decode(tokens).count("<|turn|>") == 1  # it stays text
    assert stops == {tokenizer.eos, *tokenizer.encode("".join(markers), special=True)}
    assert tokenizer.encode_infill("a<|turn|>", "b", 3)[0] == tokens[:3]


def test_infill_needs_its_tokens():
    with pytest.raises(ValueError, match="suffix"):
        WITH_CONTROLS.encode_infill("a", "b", 100)
