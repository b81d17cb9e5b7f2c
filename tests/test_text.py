"""Tokenizers, chat templates and streaming, on vocabularies small enough to read."""

import json
from datetime import datetime

import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from lanewise import ModelFileError
from lanewise.text import TextStream, sandbox, tokenizer_from_folder, tokenizer_from_gguf
from lanewise.text.grammar import answer_grammar
from lanewise.text.pretokenizers import PRETOKENIZERS
from lanewise.text.quoting import MARKS, Quoter

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
MARKERS = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
BOS, EOS, START, END, THINK, PAD = range(1, 7)
MERGES = ["h e", "l l", "he ll", "hell o", "Ġ hello", "1 2"]
LETTERS = [*MARKERS, "<think>", "[PAD]", *sorted(pre_tokenizers.ByteLevel.alphabet())]
LETTERS += [merge.replace(" ", "") for merge in MERGES] + ["world"]
PIECES = [*MARKERS, "<think>", "[PAD]", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abc", "bc", "ab", "▁a"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
HELLO = [{"role": "user", "content": "hello"}]


def from_fields(tokens, rest, template, fields):
    general, choices = fields.pop("general", {}), fields.pop("choices", {})
    types = [UNKNOWN, *[CONTROL] * 4, USER_DEFINED, UNUSED, *rest]
    fields = {"tokens": tokens, "token_type": types + [NORMAL] * (len(tokens) - len(types)), **fields}
    metadata = {f"tokenizer.ggml.{name}": value for name, value in fields.items() if value is not None}
    return tokenizer_from_gguf(metadata | {"tokenizer.chat_template": template} | general, **choices)


def byte_level(template=CHATML, tokens=LETTERS, **fields):
    defaults = {"model": "gpt2", "pre": "gpt-2", "merges": MERGES, "bos_token_id": BOS, "eos_token_id": EOS}
    return from_fields(tokens, [], template, defaults | fields)


def sentencepiece(template=CHATML, **fields):
    scores = [-float(token) for token in range(len(PIECES))]
    return from_fields(PIECES, [BYTE] * 256, template, {"model": "llama", "scores": scores} | fields)


def spelt(tokens, vocabulary=LETTERS):
    return [vocabulary[token] for token in tokens]


def rendered(template, messages=HELLO, **variables):
    tokenizer = byte_level(template)
    return tokenizer.decode(tokenizer.encode_chat(messages, **variables), special=True)


def streamed(stream, tokens):
    return [*map(stream.push, tokens), stream.finish()]


BOTH = pytest.mark.parametrize("tokenizer", [byte_level(), sentencepiece()], ids=["byte-level", "sentencepiece"])
AWKWARD = st.sampled_from([*MARKERS, *MARKS, *"".join(MARKS), "<think>", "<", "<|im_", " ", "a", "\n"])
TEXTS = st.lists(AWKWARD | st.characters(codec="utf-8", exclude_characters="▁")).map("".join)


@pytest.fixture
def folder(tmp_path):
    merges = [tuple(merge.split()) for merge in MERGES]
    backend = tokenizers.Tokenizer(models.BPE({text: token for token, text in enumerate(LETTERS)}, merges))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    backend.add_special_tokens([AddedToken(marker, normalized=True) for marker in MARKERS])
    backend.add_tokens(["<think>"])
    backend.enable_truncation(4)
    backend.save(str(tmp_path / "tokenizer.json"))
    config = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": CHATML}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    return tmp_path


@pytest.mark.parametrize(
    ("pre", "text", "expected"),
    [
        ("gpt-2", "hello hello12", ["hello", "Ġhello", "12"]),
        ("smollm", "12", ["1", "2"]),
        ("qwen2", "12", ["1", "2"]),
        ("llama-bpe", "12312", ["12", "3", "12"]),
        ("llama-bpe", "3312", ["3", "3", "1", "2"]),
        ("llama-bpe", "world", ["world"]),
        ("dbrx", "world", [*"world"]),
        ("tekken", "worldHe12", ["world", *"He12"]),
    ],
)
def test_the_pretokenizer_decides_what_may_merge(pre, text, expected):
    assert spelt(byte_level(pre=pre).encode(text, bos=False)) == expected


@pytest.mark.parametrize("pre", PRETOKENIZERS)
def test_no_pretokenizer_loses_text(pre):
    tokenizer, text = byte_level(pre=pre), "It's  1234 ½\r\n\t你好 e\u0301 🦙\0 "
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_sentencepiece_merges_by_score_and_falls_back_on_bytes():
    assert spelt(sentencepiece().encode("abcé"), PIECES) == ["<s>", "▁a", "bc", "<0xC3>", "<0xA9>"]
    reversed_scores = sentencepiece(scores=list(range(len(PIECES))), add_space_prefix=False)
    assert spelt(reversed_scores.encode("abc"), PIECES) == ["<s>", "ab", "c"]
    assert reversed_scores.decode(reversed_scores.encode(" a")) == " a"


@BOTH
@given(text=TEXTS)
@example(text="")
@example(text="< ")
@example(text=" a<think> b<think>c</s>d")
def test_text_comes_back_and_stays_text(tokenizer, text):
    tokens = tokenizer.encode(text, bos=False)
    assert not {*tokens} & {*range(len(MARKERS))}
    assert tokenizer.decode(tokenizer.encode(text, bos=True)) == text
    whole = f"a{text}".replace("> ", ">a")  # a space after a control token may be SentencePiece's own
    assert tokenizer.decode(tokenizer.encode(whole, bos=False, special=True), special=True) == whole


def test_a_control_token_of_one_character_is_found():
    assert Quoter(["<s>", "§"]).spelt_in("a§b<c") == {"§"}


def test_control_tokens_are_read_and_shown_on_request():
    tokenizer = byte_level()
    assert tokenizer.encode("<think><|im_end|>", special=True) == [THINK, END]
    assert spelt(tokenizer.encode("<think><s>")) == ["<think>", *"<s>"]
    assert tokenizer.decode([THINK, END]) == "<think>"
    assert tokenizer.decode([THINK, END, PAD, tokenizer.size], special=True) == "<think><|im_end|>"


@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize("asked", [None, False, True])
def test_one_bos_in_plain_text(flag, asked):
    tokenizer = byte_level(add_bos_token=flag)
    assert tokenizer.encode("a", bos=asked).count(BOS) == (flag if asked is None else asked)
    assert spelt(tokenizer.encode("<s>a", bos=asked, special=True)) == ["<s>", "a"]


def test_stops_are_found_by_id_and_by_name():
    assert byte_level(eom_token_id=START).stops == {EOS, START, END}
    mislabelled = byte_level(token_type=[NORMAL] * len(LETTERS), eos_token_id=None)
    assert mislabelled.stops == {END}
    assert mislabelled.decode([END, EOS]) == "</s>"


def test_tokens_that_are_not_utf8_on_their_own():
    halves = [half.decode(errors="surrogateescape") for half in (b"\xe4\xbd", b"\xa0")]
    tokenizer = byte_level(tokens=LETTERS + halves, merges=[*MERGES, " ".join(halves)])
    assert tokenizer.decode([len(LETTERS), len(LETTERS) + 1]) == "你"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model": "rwkv"}, "'rwkv'"),
        ({"pre": "novel"}, "'novel'"),
        ({"pre": None}, "no tokenizer.ggml.pre.*pretokenizer=.*qwen2"),
        ({"tokens": []}, "tokens is empty"),
        ({"tokens": [1, 2]}, "list of str"),
        ({"token_type": [1]}, "token_type has 1 entries"),
        ({"merges": "h e"}, "merges must be"),
        ({"merges": ["world " * 50]}, "not a token"),
        ({"merges": ["wor ld"]}, "does not fit"),
        ({"eos_token_id": "2"}, "eos_token_id must be"),
        ({"add_bos_token": "yes"}, "add_bos_token must be"),
        ({"template": 5}, "chat_template must be"),
    ],
)
def test_bad_metadata_is_named(fields, message):
    with pytest.raises(ModelFileError, match=message):
        byte_level(**fields)


def test_bad_arguments():
    tokenizer = byte_level()
    with pytest.raises(TypeError, match="not bytes"):
        tokenizer.encode(b"a")
    with pytest.raises(ValueError, match="lone surrogate"):
        tokenizer.encode("a\ud800")
    with pytest.raises(ValueError, match="negative"):
        tokenizer.decode([-1])
    with pytest.raises(ValueError, match="empty"):
        TextStream(tokenizer, stop=[""])
    with pytest.raises(ValueError, match="no chat template"):
        byte_level("").encode_chat(HELLO)


def test_a_folder_agrees_with_gguf(folder):
    ours, theirs = tokenizer_from_folder(folder), byte_level(add_bos_token=True)
    text = " hello <think>你好<|im_end|>12"
    assert (ours.size, ours.bos, ours.adds_bos, ours.stops) == (len(LETTERS), BOS, True, {EOS, END})
    assert ours.encode(text) == theirs.encode(text)
    assert ours.encode(text, special=True) == theirs.encode(text, special=True)
    assert ours.encode_chat(HELLO) == theirs.encode_chat(HELLO)
    assert ours.decode(ours.encode(text)) == text


def test_a_folder_may_keep_its_template_and_stops_in_other_files(folder):
    (folder / "chat_template.jinja").write_text("{{ eos_token }}")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [START]}))
    tokenizer = tokenizer_from_folder(folder)
    assert tokenizer.encode_chat(HELLO) == [BOS, EOS]
    assert tokenizer.stops == {EOS, START, END}


@pytest.mark.parametrize(("scheme", "after_marker"), [("first", "a"), ("always", "▁a")])
def test_a_sentencepiece_folder_keeps_its_own_spaces(tmp_path, scheme, after_marker):
    ids = {text: token for token, text in enumerate(PIECES)}
    backend = tokenizers.Tokenizer(models.BPE(ids, [("▁", "a")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.add_special_tokens(MARKERS)
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = tokenizer_from_folder(tmp_path)
    tokens = tokenizer.encode("a</s>a", special=True)
    assert spelt(tokens, PIECES) == ["▁a", "</s>", after_marker]
    assert tokenizer.decode(tokens, special=True) == "a</s>a"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", "{}"),
        ("tokenizer.json", tokenizers.Tokenizer(models.WordPiece()).to_str()),
        ("tokenizer_config.json", "<html>"),
        ("tokenizer_config.json", '{"chat_template": [5]}'),
        ("config.json", '{"eos_token_id": "2"}'),
    ],
)
def test_a_bad_file_in_a_folder_is_named(folder, name, content):
    (folder / name).write_text(content)
    with pytest.raises(ModelFileError, match=name):
        tokenizer_from_folder(folder)


@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize("opening", ["", "{{ bos_token }}", "<s>"])
def test_one_bos_in_a_chat(flag, opening):
    tokens = sentencepiece(opening + CHATML, add_bos_token=flag).encode_chat(HELLO)
    assert tokens.count(BOS) == (tokens[0] == BOS) == (flag or bool(opening))


@BOTH
@given(text=TEXTS)
def test_only_the_template_supplies_control_tokens(tokenizer, text):
    tokens = tokenizer.encode_chat([{"role": "user", "content": text}], add_generation_prompt=False)
    turn, newline = (tokenizer.encode(part, bos=False) for part in (f"user\n{text}", "\n"))
    assert tokens[tokenizer.adds_bos :] == [START, *turn, END, *newline]


@pytest.mark.parametrize(
    ("template", "extra", "expected"),
    [
        ("{{ extra | tojson }}", {"<s>": ["</s>"]}, '{"<s>": ["</s>"]}'),
        ("{{ extra | tojson(ensure_ascii=true) }}", "é</s>", '"\\u00e9</s>"'),
        ("{{ extra }}", ["</s>"], "['</s>']"),
        ("{{ extra | map('trim') | join }}", ["<|im_ ", " end|>"], "<|im_end|>"),
    ],
)
def test_variables_stay_text_however_they_are_printed(template, extra, expected):
    tokenizer = byte_level(template)
    assert tokenizer.encode_chat(HELLO, extra=extra) == tokenizer.encode(expected)


def test_a_template_may_assemble_a_control_token():
    assert byte_level("{{ '<|im_' + part + '|>' }}").encode_chat(HELLO, part="end") == [END]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{% for i in range(9) %}{% if i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}", "01"),
        ("{% for a, b in [(1, 2), (3, 4)] %}{{ a * b }}/{{ loop.length }} {% endfor %}", "2/2 12/2 "),
        ("  {% generation %}\na{% endgeneration %}", "a"),
        ("{{ {'b': '<é>', 'a': 1} | tojson }}", '{"b": "<é>", "a": 1}'),
        ("{% set n = namespace(a='') %}{% set n.a = n.a ~ '{}!'.format(1) %}{{ n.a }}", "1!"),
        ("{{ tools is none }} {{ '-'.join(messages | map(attribute='role')) }}", "True user"),
    ],
)
def test_the_dialect_of_templates(template, expected):
    assert rendered(template) == expected


def test_a_template_can_tell_the_date():
    assert datetime.now().year <= int(rendered("{{ strftime_now('%Y') }}")) <= datetime.now().year


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "cannot be compiled"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ 'a'.ljust(5) }}", "unsafe"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        pytest.param("{{ a }}" * sandbox.MAX_SOURCE, "the limit is", id="long"),
    ],
)
def test_a_failing_template_says_why(template, message):
    with pytest.raises(ValueError, match=message):
        rendered(template)


@pytest.mark.parametrize(
    "template",
    [
        "{{ 'a' * 10**7 }}",
        "{{ 9 ** 99999 }}",
        "{{ '%9999999d' % 1 }}",
        "{{ '{:9999999}'.format(1) }}",
        "{{ 'a' | indent(10**7) }}",
        "{{ ('a' * 4000).replace('a', 'a' * 4000) }}",
        "{{ range(4000) | join('a' * 4000) }}",
        "{% set unused %}{% for _ in range(99999) %}twenty letters or so{% endfor %}{% endset %}",
        "{% set n = namespace(a='a') %}{% for _ in range(24) %}{% set n.a = n.a ~ n.a %}{% endfor %}",
        "{% set n = namespace(a='a' * 999) %}{% for _ in range(14) %}{% set n.a = [n.a, n.a] %}{% endfor %}",
    ],
)
def test_a_template_is_bounded_in_size(template):
    with pytest.raises(ModelFileError, match=r"limit of .* characters"):
        rendered(template)


@pytest.mark.parametrize(
    "template",
    [
        "{% set r = range(99999) %}{% for _ in r %}{% for _ in r if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n and f(n - 1) == f(n - 1) %}{% endif %}{% endmacro %}{{ f(40) }}",
    ],
)
def test_a_template_is_bounded_in_time(template, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.02)
    with pytest.raises(ModelFileError, match="seconds"):
        rendered(template)


def test_the_size_limit_grows_with_the_conversation(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SIZE", 10)
    assert rendered(CHATML, HELLO * 100).count("hello") == 100


@pytest.mark.parametrize(
    ("messages", "error", "message"),
    [
        ("hello", TypeError, "list of dicts"),
        ([], ValueError, "at least one"),
        (["hello"], TypeError, "must be a dict"),
        ([{"content": "a"}], ValueError, "role"),
        ([{"role": "user"}], ValueError, "content"),
        ([{"role": "user", "content": 5}], TypeError, "must be text"),
        ([{"role": "user", "content": [b"a"]}], TypeError, "not bytes"),
        ([{"role": "user", "content": None}], ValueError, "content"),
        ([{"role": "user", "content": [{"type": "text"}]}], TypeError, "needs a str"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}], ValueError, "'image_url'"),
        ([{"role": "tool", "content": [{"type": "input_audio", "input_audio": {}}]}], ValueError, "'input_audio'"),
        ([{"role": "user", "content": "a", "images": ["AAAA"]}], ValueError, "has images"),
        ([{"role": "assistant", "tool_calls": [{}]}], ValueError, "'name'"),
        ([{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]}], ValueError, "not valid JSON"),
        ([{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "[1]"}]}], ValueError, "JSON object"),
        ([{"role": "user", "content": "\udc80"}], ValueError, "surrogate"),
    ],
)
def test_bad_messages(messages, error, message):
    with pytest.raises(error, match=message):
        byte_level().encode_chat(messages)


@BOTH
def test_characters_split_at_every_byte(tokenizer):
    tokens = tokenizer.encode("你🦙", bos=False)
    assert [piece for piece in streamed(TextStream(tokenizer), tokens) if piece] == ["你", "🦙"]
    for end in range(len(tokens)):
        assert "".join(streamed(TextStream(tokenizer), tokens[:end])) == tokenizer.decode(tokens[:end])


@BOTH
@given(prompt=TEXTS, data=st.data())
def test_a_stream_continues_its_prompt(tokenizer, prompt, data):
    after, tokens = tokenizer.encode(prompt), data.draw(st.lists(st.integers(0, tokenizer.size)))
    before, whole = (tokenizer.decode(each, special=True) for each in (after, after + tokens))
    assert before + "".join(streamed(TextStream(tokenizer, after=after), tokens)) == whole


def test_a_leading_space_is_text_only_after_text():
    tokenizer, word = sentencepiece(), PIECES.index("▁a")
    assert TextStream(tokenizer, after=[BOS]).push(word) == "a"
    assert TextStream(tokenizer, after=[BOS, word]).push(word) == " a"


@pytest.mark.parametrize(
    ("text", "stop", "pieces", "stopped"),
    [
        ("xaabc", ["ab"], ["x", "", "a", "", "", ""], True),
        ("axa", ["ab"], ["", "ax", "", "a"], False),
        ("hellox", ["hello", "l"], ["he", "", ""], True),
        ("a你", ["\ufffd"], ["a", "", "", "你", ""], False),
    ],
)
def test_stop_strings(text, stop, pieces, stopped):
    tokenizer = byte_level()
    stream = TextStream(tokenizer, stop=stop)
    assert streamed(stream, tokenizer.encode(text)) == pieces
    assert stream.stopped == stopped


@BOTH
@given(text=TEXTS, most=st.integers(0, 40), special=st.booleans())
@example(text="<s>", most=3, special=True)
def test_the_first_tokens_are_those_of_the_whole(tokenizer, text, most, special):
    text *= 2000 // (len(text) + 1)
    assert tokenizer.encode(text, special=special, most=most) == tokenizer.encode(text, special=special)[:most]


def test_the_first_tokens_allow_for_a_far_end_of_line():
    tokenizer = byte_level(tokens=[*LETTERS, "ĊĠ"], merges=[*MERGES, "Ċ Ġ"], pre="qwen2")
    starts = [tokenizer.encode("\n" + " " * 9999 + end, most=1) for end in "\na"]
    assert starts == [[len(LETTERS)], [LETTERS.index("Ċ")]]


def test_gemma_has_no_space_in_front_unless_its_file_says():
    gemma = {"general.architecture": "gemma3"}
    assert spelt(sentencepiece(general=gemma).encode("a"), PIECES) == ["<s>", "a"]
    assert spelt(sentencepiece(general=gemma, add_space_prefix=True).encode("a"), PIECES) == ["<s>", "▁a"]


def test_a_turns_opening_is_a_control_token_whatever_its_file_says():
    tokenizer = byte_level(token_type=[NORMAL] * len(LETTERS))
    assert tokenizer.encode_chat(HELLO)[0] == START not in tokenizer.encode("<|im_start|>")


def test_ids_past_the_vocabulary_do_no_harm(folder):
    assert sentencepiece(eos_token_id=len(PIECES), padding_token_id=2**32 - 1).stops == {EOS, END}
    (folder / "config.json").write_text(json.dumps({"eos_token_id": [len(LETTERS), -1]}))
    tokenizer = tokenizer_from_folder(folder)
    assert tokenizer.stops == {EOS, END, len(LETTERS)} and tokenizer.encode_chat(HELLO)


def test_a_pretokenizer_can_be_named(folder):
    for pre in None, "default", "gpt-2":
        assert spelt(byte_level(pre=pre, choices={"pretokenizer": "qwen2"}).encode("12")) == ["1", "2"]
    with pytest.raises(ValueError, match=r"pretokenizer must be one of .* not 'novel'"):
        byte_level(choices={"pretokenizer": "novel"})
    with pytest.raises(ValueError, match="is SentencePiece"):
        sentencepiece(choices={"pretokenizer": "qwen2"})
    with pytest.raises(ValueError, match="is for GGUF files"):
        tokenizer_from_folder(folder, pretokenizer="qwen2")


def configure(folder, **settings):
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    return tokenizer_from_folder(folder)


def test_a_folders_templates_are_found_wherever_they_are(folder):
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "{{ eos_token }}"}))
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/rag.jinja").write_text("{{ '<|im_end|>' }}")
    assert tokenizer_from_folder(folder).encode_chat(HELLO)[1] == START
    tokenizer = configure(folder, chat_template=None)
    assert tokenizer.encode_chat(HELLO) == [BOS, EOS]
    assert tokenizer.encode_chat(HELLO, chat_template="rag") == [BOS, END]


def test_a_folders_other_files_may_add_tokens(folder):
    new = len(LETTERS)
    (folder / "added_tokens.json").write_text(json.dumps({"<a>": new}))
    assert tokenizer_from_folder(folder).encode("<a>") == [BOS, new]
    tokenizer = configure(folder, additional_special_tokens=["<a>"])
    assert tokenizer.encode("<a>", special=True) == [BOS, new] != tokenizer.encode("<a>")
    tokenizer = configure(folder, added_tokens_decoder={new: {"content": "<b>", "special": True}}, eos_token="<b>")
    assert tokenizer.encode("<b>", special=True) == [BOS, new] and new in tokenizer.stops


def test_a_folder_may_ask_for_an_eos(folder):
    assert configure(folder, add_eos_token=True).encode("") == [BOS, EOS]
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", EOS)])
    backend.save(str(folder / "tokenizer.json"))
    assert configure(folder, add_eos_token=None).encode("") == [EOS]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"temperature": 0.6}, {}),
        ({"top_k": 5, "repetition_penalty": 1.1}, {"repetition_penalty": 1.1}),
        ({"do_sample": True, "top_p": None}, {"temperature": 1, "top_k": 50}),
        ({"do_sample": True, "top_k": -1, "min_p": 0.1}, {"temperature": 1, "top_k": 0, "min_p": 0.1}),
    ],
)
def test_a_folders_sampling_is_as_transformers_applies_it(folder, config, expected):
    (folder / "generation_config.json").write_text(json.dumps(config))
    assert tokenizer_from_folder(folder).sampling == expected


@pytest.mark.parametrize("spaces", ["gguf", "first", "legacy"])
@pytest.mark.parametrize("gap", ["", " "], ids=["old template", "new template"])
def test_mistral_has_one_space_after_each_control_token(tmp_path, spaces, gap):
    pieces = [*PIECES, "[INST]", "[/INST]"]
    template = (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }}[/INST]"
        "{% else %}GAP{{ m.content }}</s>{% endif %}{% endfor %}"
    ).replace("GAP", gap)
    if spaces == "gguf":
        types = [BYTE] * 256 + [NORMAL] * 7 + [CONTROL] * 2
        tokenizer = from_fields(pieces, types, template, {"model": "llama"})
    else:
        ids = {text: token for token, text in enumerate(pieces)}
        backend = tokenizers.Tokenizer(models.BPE(ids, [("▁", "a")], byte_fallback=True))
        if spaces == "first":
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        else:
            backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.add_special_tokens([*MARKERS, *pieces[-2:]])
        backend.save(str(tmp_path / "tokenizer.json"))
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "chat_template": template}))
        tokenizer = tokenizer_from_folder(tmp_path)
    messages = [{"role": role, "content": text} for role, text in [("user", "a"), ("assistant", "a"), ("user", " a")]]
    tokens = tokenizer.encode_chat(messages)
    assert " ".join(spelt(tokens, pieces)) == "<s> [INST] ▁a [/INST] ▁a </s> [INST] ▁ ▁a [/INST]"
    assert tokenizer.encode(f"<s>[INST] a[/INST]{gap}a</s>[INST]  a[/INST]", special=True) == tokens


@BOTH
def test_a_schema_is_followed_in_either_kind_of_vocabulary(tokenizer):
    constraint, tokens = tokenizer.constraint([answer_grammar({"const": {"a b": "é▁"}}, None, None)]), []
    while not constraint.is_complete:
        tokens.append(int(constraint.allowed(tokenizer.size + 9).nonzero()[0][-1]))
        constraint.consume(tokens[-1])
    assert json.loads(tokenizer.decode(tokens)) == {"a b": "é▁"}


def test_whitespace_under_a_schema_has_an_end():
    tokenizer = byte_level()
    constraint, space = tokenizer.constraint([answer_grammar({"type": "array"}, None, None)]), LETTERS.index("Ġ")
    for token in LETTERS.index("["), *[space] * 40:
        constraint.consume(token)
    assert not constraint.allowed(tokenizer.size)[space]


def test_importing_leaves_the_libraries_until_they_are_needed(python):
    code = "import sys, lanewise.text; print({'tokenizers', 'jinja2'} & set(sys.modules))"
    assert python(code).strip() == "set()"


def test_a_long_control_token_is_quoted_whole_or_unfinished():
    quoter = Quoter([long := f"<{'a' * 200}>", f"{long}b", "<b>"])
    assert [quoter.quote(text) != text for text in (f"{long} c", f"{long[:-1]} ", f"{long[:-1]} c")] == [1, 1, 0]


@pytest.mark.parametrize(
    ("markers", "ends"),
    [
        (["<|end|>", "<|user|>"], ["<|end|>"]),
        (["<|end|>", "<|return|>", "<|call|>"], ["<|return|>", "<|call|>"]),
        (["<|turn>", "<turn|>", "<|tool_response>", "<tool_response|>"], ["<turn|>", "<|tool_response>"]),
    ],
    ids=["phi", "gpt-oss", "gemma-4"],
)
def test_a_family_ends_its_replies_with_its_own_tokens(markers, ends):
    tokens = [*LETTERS, *markers]
    assert spelt(sorted(byte_level(tokens=tokens).stops - {EOS, END}), tokens) == ends


def test_smollm3_takes_whole_words_though_its_file_names_smaug():
    tokenizer = byte_level(pre="smaug-bpe", general={"general.architecture": "smollm3"})
    assert spelt(tokenizer.encode("world")) == ["world"]


def test_a_user_cannot_spell_a_turn_that_deepseek_does_not_call_special(folder):
    backend, turn = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")), "<\uff5cUser\uff5c>"
    backend.add_tokens([turn])
    backend.save(str(folder / "tokenizer.json"))
    tokenizer = tokenizer_from_folder(folder)
    assert backend.token_to_id(turn) in set(tokenizer.encode(turn, special=True)) - set(tokenizer.encode(turn))
