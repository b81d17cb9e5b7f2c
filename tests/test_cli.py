import json
import os
import re
import subprocess
import sys
from contextlib import nullcontext

import pytest
import tiny
from test_gguf import write

from lanewise.compiler.targets import choose_target
from lanewise.gates import verify
from lanewise.gates.speed.routes import OurRoute
from lanewise.gates.verify.report import Report
from lanewise.gates.weights import SAMPLE


def test_demo_multiplies_real_weights(run):
    status, text = run("demo")
    errors = [float(error) for error in re.findall(r"([\d.]+)%", text)]
    assert (status, len(errors)) == (0, 5)
    assert all(0.5 < error < 2 for error in errors)
    assert f"IQ3_S, compact, {choose_target().name}" in text


def test_inspect_shows_text_as_text(run, tmp_path):
    status, text = run("inspect", write(tmp_path / "a b.gguf"))
    assert status == 0
    assert r"naïve [red]\x1b[2J" in text
    assert re.search(r"IQ3_S.weight +IQ3_S +5 x 256 +550", text)


def test_bench_gives_a_cell_for_each_combination(run):
    status, text = run("bench", SAMPLE, "--format", "IQ3_S", "--format", "Q4_K", "--tokens", 1, "--tokens", 3, "--json")
    cells = json.loads(text)["cells"]
    layouts = [("IQ3_S", "compact"), ("IQ3_S", "expanded"), ("Q4_K", "compact")]
    wanted = [(place, *layout, tokens) for place in ("cache", "RAM") for layout in layouts for tokens in (1, 3)]
    assert (status, [(c["place"], c["format"], c["layout"], c["tokens"]) for c in cells]) == (0, wanted)


class StandInRoute(OurRoute):
    def __init__(self, peer, route, factor, seconds):
        super().__init__("compact", "portable", name=f"{peer.name} {route}")
        self.peer, self.route, self.factor, self.seconds = peer, route, factor, seconds

    def first_result(self):
        return super().first_result() * self.factor

    def time(self):
        return self.seconds


class StandInPeer:
    """Its faster route is wrong."""

    name = "other"

    def routes(self):
        return [StandInRoute(self, "plain", factor=2, seconds=1), StandInRoute(self, "repacked", factor=1, seconds=2)]


def test_bench_drops_a_route_that_gives_another_product(run, monkeypatch):
    monkeypatch.setattr("lanewise.cli.bench.Peer", lambda folder: nullcontext(StandInPeer()))
    command = "bench", "--peer", ".", "--format", "Q8_0", "--tokens", 1, "--shape", "8x64", "--place", "cache"
    (cell,) = json.loads(run(*command, "--json")[1])["cells"]
    assert (cell["dropped"], cell["peers"][0]["route"]) == (["other plain"], "repacked")
    status, text = run(*command)
    assert status == 0
    assert "Not timed where its Q8_0 product differs from ours: other plain." in text


def test_bench_prints_a_table_and_draws_a_chart(run, tmp_path):
    status, text = run("bench", "--format", "Q8_0", "--tokens", 2, "--shape", "33x96", "--plot", tmp_path / "a.svg")
    assert status == 0
    assert "weights in RAM" in (tmp_path / "a.svg").read_text()
    assert re.search(r"cache +Q8_0 +compact +2 +[\d,]+ +\d+\.\d", text)


def test_compare_names_the_kernels_and_adds_int8(run):
    status, text = run("compare", "fixed", "float", SAMPLE, "--threads", 2)
    assert status == 0
    assert re.findall(r"Q4_K compact, (\w+), ", text) == ["fixed", "float", "int8"] * 2
    assert all(words in text for words in ("exact regime", "x as fast as float", "Q4_K.down"))


def test_compare_proves_layouts_and_targets_by_their_bits(run):
    status, text = run("compare", "expanded", "compact:portable", "--format", "IQ2_S", "--shape", "40x512")
    assert status == 0
    assert all(words in text for words in ("bits are equal", "IQ2_S expanded", "multiply(portable, IQ2_S compact"))


def test_verify_passes_on_every_target(run):
    status, text = run("verify", *(f"--format={name}" for name in ("IQ3_S", "IQ3_XXS", "IQ2_S", "Q4_K")), "--seed", 7)
    assert (status, text.count("caught by")) == (0, 4)
    assert text.startswith("Seed 7.")
    assert sum(int(n.replace(",", "")) for n in re.findall(r"parity .* ([\d,]+) *$", text, re.MULTILINE)) > 1000


def test_verify_fails_aloud(run, monkeypatch):
    monkeypatch.setattr(verify, "verify", lambda *_: [[Report("parity", "Q4_K", 1, ["it is wrong"])]])
    status, text = run("verify")
    assert status == 1
    assert "parity of Q4_K: it is wrong" in text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["inspect", "missing.gguf"], "no such file"),
        (["inspect", __file__], "not a GGUF file"),
        (["bench", "--format", "Q9"], "no kernel for the format 'Q9'"),
        (["bench", "--shape", "big"], "ROWSxCOLUMNS"),
        (["bench", "--format", "Q4_K", "--shape", "8x100"], "100 columns are not a whole number"),
        (["bench", "--format", "Q4_K", "--peer", "."], "not a build of ggml"),
        (["bench", "--plot", "chart.gif"], "must be a .svg or .png"),
        (["compare", "fixed", "flaot"], "'flaot' is neither"),
        (["compare", "fixed", "float", "--format", "Q6_K"], "Q6_K has no fixed precision"),
        (["verify", "--target", "sse"], "unknown target 'sse'"),
    ],
)
def test_a_mistake_gives_one_line_that_names_it(run, arguments, cause):
    status, _ = run(*arguments)
    assert status.startswith("lanewise: ")
    assert cause in status


def test_help_leads_with_running_a_model(run):
    text = run("--help")[1]
    assert text.index("lanewise run ") < text.index("Hold a conversation") < text.index("batch") < text.index("bench")


@pytest.mark.parametrize(
    ("environment", "shown"),
    [
        ({"PYTHONIOENCODING": "cp1252"}, b"\xe9\\U0001f600"),
        ({"PYTHONIOENCODING": "ascii"}, b"\\xe9\\U0001f600"),
        ({"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}, "é😀".encode()),
    ],
)
def test_any_encoding_of_standard_output_serves(tmp_path, environment, shown):
    path = tiny.write_gguf(tmp_path / "a.gguf", "llama", {"general.name": "é😀"}, {})
    command = [sys.executable, "-m", "lanewise", "inspect", path]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, check=True)
    assert shown in done.stdout


@pytest.mark.parametrize("command", ["--help", "inspect {}", "run {} Hello --max-tokens 9", "chat {} --max-tokens 9"])
def test_a_closed_pipe_ends_a_command_quietly(model, command):
    reader, writer = os.pipe()
    os.close(reader)
    words = [sys.executable, "-m", "lanewise", *(word.format(model.source) for word in command.split())]
    done = subprocess.run(words, input=b"Hello\n", stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert done.stderr == b""


def test_ctrl_c_leaves_no_traceback(run, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(verify, "verify", interrupted)
    assert run("verify")[0] == 130
    monkeypatch.setattr("lanewise.cli.import_module", interrupted)
    assert run("verify")[0] == 130


def test_nothing_slow_is_imported_before_ctrl_c_is_handled(python):
    code = "import sys\nbefore = set(sys.modules)\nimport lanewise.cli\n"
    code += "print(sorted(n for n in set(sys.modules) - before if n.split('.')[0] not in sys.stdlib_module_names))"
    assert python(code) == "['lanewise', 'lanewise.cli']"


def test_a_names_first_use_imports_all_that_go_with_it(python):
    code = "import sys, lanewise as lw\nlw.load\nbefore = set(sys.modules)\n"
    assert python(code + "from lanewise import *\nprint(set(sys.modules) - before)") == "set()"
