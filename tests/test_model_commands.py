import io
import json
import sys

import numpy as np
import pytest
import tiny

from lanewise.cli import main
from lanewise.cli.terminal import print_stream
from lanewise.engine.model import Model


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


def test_chat_remembers_until_cleared(run, model, monkeypatch):
    seen, chat = [], Model.chat
    monkeypatch.setattr(
        Model, "chat", lambda self, messages, **rest: seen.append(messages) or chat(self, messages, **rest)
    )
    typed(monkeypatch, b"one\n\ntwo\r\n/clear\nthree\n")
    assert run("chat", model.source, "--system", "brief", "--max-tokens", 4)[0] == 0
    contents = [[message["content"] for message in messages] for messages in seen]
    answer = "".join(model.chat(seen[0], max_tokens=4))
    assert contents == [["brief", "one"], ["brief", "one", answer, "two"], ["brief", "three"]]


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
