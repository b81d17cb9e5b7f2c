import io
import json
import os
import sys
import threading

import numpy as np
import pytest
import tiny
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

from lanewise.cli import main, reading
from lanewise.cli.editor import typed_messages
from lanewise.cli.options import Loading
from lanewise.cli.terminal import print_stream
from lanewise.engine.model import Model
from lanewise.text import tokenizer


def typed(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), "utf-8"))


def shown(pieces, capsys):
    print_stream(pieces)
    return capsys.readouterr().out


def test_run_answers_a_prompt_or_standard_input(run, model, monkeypatch, capsys):
    options = "--max-tokens", 12, "--temperature", 1, "--seed", 3
    settings = {"max_tokens": 12, "temperature": 1, "seed": 3}
    answer = shown(model.chat([{"role": "user", "content": "Hello\nworld"}], **settings), capsys)
    assert run("run", model.source, "Hello\nworld", *options) == (0, answer)
    typed(monkeypatch, b"\xef\xbb\xbfHello\r\nworld\r\n")
    assert run("run", model.source, "--draft", "lookup", *options) == (0, answer)
    continued = shown(model.generate("Hello", **settings), capsys)
    assert run("run", model.source, "Hello", "--raw", *options) == (0, continued)
    typed(monkeypatch, b"\xff\xfeH\0")
    assert "standard input is not UTF-8" in run("run", model.source)[0]


def test_a_models_text_cannot_control_the_terminal(capsys):
    assert shown(["\x1b[2J[b]\x9b", "\r\t👩‍🔬\n"], capsys) == "\\x1b[2J[b]\\x9b\\r\t👩‍🔬\n\n"


def test_a_templates_complaint_cannot_control_the_terminal(tmp_path, monkeypatch, capsys):
    name, metadata, tensors = tiny.gguf_parts("llama")
    metadata["tokenizer.chat_template"] = "{{ raise_exception('\x1b[2J') if messages[-1].content }}"
    typed(monkeypatch, b"Hello\n")
    with pytest.raises(SystemExit):
        main(["chat", str(tiny.write_gguf(tmp_path / "model.gguf", name, metadata, tensors))])
    assert "these messages: \\x1b[2J" in capsys.readouterr().err


@pytest.fixture
def prompts(monkeypatch):
    """The text of each prompt that is answered."""
    seen, generate = [], Model.generate

    def spy(self, prompt, **options):
        reply = generate(self, prompt, **options)
        if prompt != [0]:  # by which `chat` checks its options
            seen.append(self.detokenize(reply._request.tokens, special=True))
        return reply

    monkeypatch.setattr(Model, "generate", spy)
    return seen


def test_run_gives_the_model_both_a_pipe_and_a_prompt(run, model, monkeypatch, prompts):
    for options in (), ("--stdin",), ("--no-stdin",):
        typed(monkeypatch, b"The code is 7421.\n")
        assert run("run", model.source, "What is it?", "--raw", "--max-tokens", 1, *options)[0] == 0
    assert prompts == [*["The code is 7421.\n\nWhat is it?"] * 2, "What is it?"]


@pytest.mark.parametrize(
    ("patience", "is_watched", "is_read"), [(60, False, True), (0.02, True, True), (0.02, False, False)]
)
def test_a_slow_pipe_is_read_and_an_idle_one_is_given_up(monkeypatch, capsys, patience, is_watched, is_read):
    monkeypatch.setattr(reading, "_QUIET_SECONDS", 0.01)
    monkeypatch.setattr(reading, "_UNATTENDED_SECONDS", patience)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_watched)
    reader, writer = os.pipe()
    with open(reader) as stdin, open(writer, "w") as producer:
        monkeypatch.setattr(sys, "stdin", stdin)
        if is_read:
            threading.Timer(0.3, lambda: (producer.write("late"), producer.close())).start()
        assert reading.read_input_if_piped() == ("late" if is_read else "")
    assert ("going on without standard input" in capsys.readouterr().err) != is_read


def test_special_reads_control_tokens(run, model):
    framed, options = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n", ("--max-tokens", 8)
    answer = run("run", model.source, "Hello", *options)
    assert run("run", model.source, framed, "--special", *options) == answer
    assert run("run", model.source, framed, "--raw", "--special", *options) == answer
    assert run("run", model.source, framed, "--raw", *options) != answer


@pytest.mark.parametrize("command", ["run", "chat"])
def test_a_template_and_its_variables_can_be_given(run, model, tmp_path, monkeypatch, prompts, command):
    template = "{{ messages[-1].content }} {{ enable_thinking is false }} {{ effort }}"
    (tmp_path / "t.jinja").write_text(template, "utf-8-sig")
    for given, value in (template, "false"), (tmp_path / "t.jinja", "False"):
        typed(monkeypatch, b"Hello\n")
        options = "--chat-template", given, "--var", f"enable_thinking={value}", "--var", "effort=low"
        assert run(command, model.source, "--max-tokens", 1, *options)[0] == 0
    assert prompts == ["Hello True low"] * 2
    assert "NAME=VALUE" in run(command, model.source, "--var", "enable_thinking")[0]
    assert "enable_thnking" in run(command, model.source, "--var", "enable_thnking=false")[0]


def test_a_stop_is_text_or_a_token_and_a_schema_is_followed(run, model, tmp_path):
    first = int(model.logits("Hello")[-1].argmax())
    command = "run", model.source, "Hello", "--raw", "--max-tokens", 30
    assert run(*command, "--stop-token", first) == (0, "\n") != run(*command, "--stop", first)
    (tmp_path / "schema.json").write_text('{"const": 7421}')
    for schema in tmp_path / "schema.json", '{"const": 7421}':
        assert run(*command, "--schema", schema) == (0, "7421\n")


@pytest.mark.parametrize("command", ["run", "chat"])
def test_biases_and_penalties_apply(run, model, monkeypatch, capsys, command):
    options = {"logit_bias": {65: 30, 66: 30}, "presence_penalty": 1, "frequency_penalty": 9, "ignore_eos": True}
    answer = shown(model.chat([{"role": "user", "content": "Hello"}], max_tokens=9, **options), capsys)
    typed(monkeypatch, b"Hello\n")
    words = "--logit-bias", '{"65": 30, "66": 30}', "--presence-penalty", 1, "--frequency-penalty", 9, "--ignore-eos"
    assert run(command, model.source, "--max-tokens", 9, *words) == (0, answer)
    assert "outside the vocabulary" in run(command, model.source, "--logit-bias", '{"99999": 1}')[0]


def test_a_model_and_its_draft_keep_within_memory_together(run, model):
    limits = [each.__getstate__()["memory"] for each in Loading(memory="1G").load_with_draft(*[model.source] * 2)]
    assert limits == [3 << 28, 1 << 28]
    assert "memory is 1,024 bytes" in run("run", model.source, "Hello", "--memory", "1K")[0]


def test_chat_remembers_until_cleared(run, model, monkeypatch, prompts):
    typed(monkeypatch, b"one\n\n/help\n/hlep\ntwo\r\n/clear\n/etc/three\nexit\nfour\n")
    template = "{{ messages|map(attribute='content')|join('|') }}"
    assert (
        run("chat", model.source, "--system", "brief", "--schema", '{"const": 1}', "--chat-template", template)[0] == 0
    )
    assert prompts == ["brief|one", "brief|one|1|two", "brief|/etc/three"]


def test_a_full_context_forgets_the_oldest_turns(model, monkeypatch, capsys, prompts):
    typed(monkeypatch, b"aaaa\nbbbb\ncccc\n" + b"x" * 30 + b"\ndddd\n")
    options = "--chat-template", "{{ messages|map(attribute='content')|join }}", "--schema", '{"const": 1}'
    with pytest.raises(SystemExit):
        main(["chat", model.source, "--system", "S", "--context", "16", *options])
    assert prompts == ["Saaaa", "Saaaa1bbbb", "Sbbbb1cccc", "Scccc1dddd"]
    errors = capsys.readouterr().err
    assert errors.count("the oldest turn is forgotten") == 2 and "do not fit" in errors


@pytest.mark.parametrize(
    ("keys", "messages"),
    [
        (["\x1b[200~one\rtwo\r\rthree\x1b[201~\r"], ["one\ntwo\n\nthree"]),
        (["one\rtwo\r"], ["one\ntwo"]),
        (["one\x1b\rtwo\r/clear\r"], ["one\ntwo", "/clear"]),
        (["half\x03\x03whole\r"], ["whole"]),
        (["ac\x1b[Db\r", "\x1b[Ad\r"], ["abc", "abcd"]),
    ],
    ids=["marked paste", "plain paste", "Alt-Enter", "Ctrl-C", "history"],
)
def test_typing(keys, messages):
    with create_pipe_input() as keyboard, create_app_session(keyboard, DummyOutput()):
        editor, got = typed_messages(), []
        for each in keys:
            threading.Timer(0.1, keyboard.send_text, [each]).start()  # once the prompt is up
            got.append(next(editor))
        keyboard.send_text("\x04")
        assert [*got, *editor] == messages


def test_perplexity_tokenises_only_what_it_scores(run, model, tmp_path, monkeypatch):
    lengths, split = [], tokenizer._split
    monkeypatch.setattr(tokenizer, "_split", lambda backend, text: lengths.append(len(text)) or split(backend, text))
    (tmp_path / "text").write_text("Hello world " * 400_000)
    status, printed = run("perplexity", model.source, tmp_path / "text", "--chunks", 2, "--chunk-size", 32, "--json")
    assert (status, json.loads(printed)["chunks"]) == (0, 2) and sum(lengths) < 20_000


def test_a_perplexity_that_is_not_a_number_is_an_error(run, tmp_path):
    name, metadata, tensors = tiny.gguf_parts("llama")
    tensors["output_norm.weight"][:] = 3e38
    (tmp_path / "text").write_text("Hello world " * 20)
    path = tiny.write_gguf(tmp_path / "model.gguf", name, metadata, tensors)
    status, printed = run("perplexity", path, tmp_path / "text", "--chunk-size", 32, "--json")
    assert "not finite" in status and not printed


def test_perplexity_scores_the_second_half_of_each_chunk(run, model, tmp_path):
    text = "Hello world, é and the user\n" * 9 + "end"
    (tmp_path / "text").write_text(text + "\n", "utf-8-sig", newline="\r\n")
    status, printed = run("perplexity", model.source, tmp_path / "text", "--chunk-size", 32, "--json")
    tokens, losses = model.tokenize(text), []
    for chunk in np.reshape(tokens[: len(tokens) // 32 * 32], (-1, 32)):
        logits = model.logits(chunk).astype(float)
        losses += [np.logaddexp.reduce(logits[i]) - logits[i, chunk[i + 1]] for i in range(16, 31)]
    assert (status, json.loads(printed)["tokens"]) == (0, len(losses))
    assert json.loads(printed)["perplexity"] == pytest.approx(np.exp(np.mean(losses)), rel=1e-5)
    assert "less than one chunk" in run("perplexity", model.source, tmp_path / "text")[0]


@pytest.fixture
def perplexity(run, tmp_path):
    """Runs the command on two short chunks."""
    (tmp_path / "text").write_text("Hello world, and the user of the system\n" * 20)
    return lambda source, *options: run(
        "perplexity", source, tmp_path / "text", "--chunk-size", 32, "--chunks", 2, *options
    )


def test_perplexity_against_an_original_measures_the_quantisation(perplexity, tmp_path):
    folder = tiny.save_folder("llama", tmp_path / "model")
    options = "--quantize", "Q4_0", "--against", folder
    figures = json.loads(perplexity(folder, *options, "--json")[1])
    alone = json.loads(perplexity(folder, "--quantize", "Q4_0", "--json")[1])
    original = json.loads(perplexity(folder, "--json")[1])
    assert {key: figures[key] for key in alone} == pytest.approx(alone, rel=1e-5)
    assert figures["original"]["perplexity"] == pytest.approx(original["perplexity"], rel=1e-5)

    models = Loading().load(folder), Loading(quantize="Q4_0").load(folder)
    chunks = np.reshape(models[0].tokenize((tmp_path / "text").read_text())[:64], (2, 32))
    logits = np.float64([np.concatenate([each.logits(chunk)[16:31] for chunk in chunks]) for each in models])
    p, q = logits - np.logaddexp.reduce(logits, axis=2, keepdims=True)
    expected = (np.exp(p) * (p - q)).sum(axis=1)
    assert figures["kl_divergence"] == pytest.approx(
        {
            "mean": expected.mean(),
            "standard_error": expected.std(ddof=1) / 30**0.5,
            "median": np.median(expected),
            "percentile_99": np.percentile(expected, 99),
            "maximum": expected.max(),
        },
        rel=1e-3,
    )
    assert figures["top_agreement"] == np.mean(p.argmax(axis=1) == q.argmax(axis=1))
    assert f"KL divergence {figures['kl_divergence']['mean']:.6f} +/-" in perplexity(folder, *options)[1]


def test_an_original_takes_only_the_options_that_leave_it_as_it_is(perplexity, tiny_file, monkeypatch):
    loaded, load = [], Loading.load

    def watched(self, source, memory):
        loaded.append((self, memory))
        return load(self, source, memory)

    monkeypatch.setattr(Loading, "load", watched)
    path = tiny_file("qwen3")
    options = "--threads", 1, "--context", 64, "--pretokenizer", "gpt-2", "--memory", "200M", "--cache", "Q8_0"
    assert perplexity(path, "--against", path, *options)[0] == 0
    (own, own_memory), (originals, originals_memory) = loaded
    assert (own.cache, originals) == ("Q8_0", Loading(threads=1, context=64, pretokenizer="gpt-2"))
    assert own_memory == originals_memory == 100 << 20


def test_perplexity_refuses_an_original_with_another_vocabulary(perplexity, model, changed):
    _, metadata, tensors = tiny.gguf_parts("llama")
    first, second, *rest = metadata["tokenizer.ggml.tokens"]
    swapped = changed(metadata={"tokenizer.ggml.tokens": [second, first, *rest]})
    status, printed = perplexity(model.source, "--against", swapped)
    assert f"{model.source} and {swapped} cannot be compared" in status and "token 0 is" in status and not printed
    tables = {name: np.pad(tensors[name], [(0, 3), (0, 0)]) for name in ("token_embd.weight", "output.weight")}
    longer = changed({"vocab_size": None}, tables)
    assert f"{model.vocabulary} and {model.vocabulary + 3} tokens" in perplexity(model.source, "--against", longer)[0]


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in peer is a shell script")
def test_end_to_end_bench_takes_a_peers_fastest_setting(run, model, tmp_path):
    peer = tmp_path / "llama-bench"
    peer.write_text(
        '#!/bin/sh\ncase "$*" in *"-fa 0 --repack 1") r=8;; *) r=2;; esac\nprintf \'[\\n{"avg_ts": %s}]\' $r\n'
    )
    peer.chmod(0o755)
    status, printed = run("bench", model.source, "--end-to-end", "--peer", tmp_path, "--json")
    results = json.loads(printed)["results"]
    assert (status, [each["work"] for each in results]) == (0, ["prompt of 512", "generate 64 after 0"])
    for each in results:
        assert each["peers"] == [{"name": "llama.cpp", "setting": "-fa 0 --repack 1", "tokens_per_second": 8}]
        assert each["ratio"] == each["tokens_per_second"] / 8
