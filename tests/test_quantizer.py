"""`lanewise quantize`, and its parts."""

import json
import shutil
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import tiny
import tiny_encoders
import tiny_prediction
import writing
from test_architectures import TOKENS, error

import lanewise as lw
from lanewise.compiler.targets import choose_target
from lanewise.conversion import convert
from lanewise.engine.loading.checkpoint import read_gguf
from lanewise.files.locking import lock
from lanewise.files.stored import Stored
from lanewise.quantizer import corpus, output, walk
from lanewise.quantizer.budget import Option, allocate
from lanewise.quantizer.machine import Machine
from lanewise.quantizer.rounding.matrices import rounded
from lanewise.quantizer.rounding.objective import Objective
from lanewise.quantizer.rounding.triangular import Triangle

MACHINE = Machine(choose_target(), 2)
# Between them, they have each kind of node, and each way in which a file fuses matrices.
FAMILIES = "llama_tied", "gemma4", "gemma4moe", "gpt_oss", "phi3", "deepseek_v3", "qwen35", "lfm2", "nemotron_h_latent"


@pytest.fixture(autouse=True)
def _short_texts(monkeypatch):
    monkeypatch.setattr(walk, "LONGEST_TEXT", 48)


@pytest.fixture
def quantize(run, tmp_path):
    """Gives the command's report, or its complaint."""

    def quantize(source, *options, name="out.gguf"):
        status, printed = run("quantize", source, "-o", tmp_path / name, "--json", *options)
        return status or SimpleNamespace(path=tmp_path / name, **json.loads(printed))

    return quantize


def round_to(format, weights, guide):
    tensor = Stored.of("w", "F32", weights.shape, weights.astype(np.float32).view(np.uint8))
    return lw.Matrix(rounded(tensor, 0, format, guide, MACHINE), format).dequantize()


def correlated(rng, tokens, cols):
    common = rng.standard_normal((tokens, 16)) @ rng.standard_normal((16, cols))
    return ((0.5 * common + rng.standard_normal((tokens, cols))) * np.exp(0.3 * rng.standard_normal(cols))).astype("f")


def test_a_triangle_factors_its_hessian_and_solves_with_it(rng):
    x, sides = correlated(rng, 400, 160), rng.standard_normal((160, 5), np.float32)
    triangle, solved = Triangle(x.T @ x, 32), sides.copy()
    lower = np.tril(triangle.lower)
    triangle.solve_transposed(solved, triangle.whole)
    assert error(lower.T @ lower, x.T @ x) < 1e-5
    assert error(lower.T @ solved, sides) < 1e-4


@pytest.mark.parametrize("format", ["Q4_0", "Q4_1", "Q3_K", "Q4_K", "IQ3_XXS", "IQ1_S", "TQ1_0"])
def test_feedback_keeps_the_outputs_on_unseen_inputs_better_than_importance_does(format, rng):
    weights, (x, unseen) = rng.standard_normal((21, 768)), np.split(correlated(rng, 8000, 768), [7500])
    fed, weighted = (round_to(format, weights, guide) for guide in (Objective(x), np.square(x).sum(0)))
    assert np.square(unseen @ (fed - weights).T).sum() < 0.5 * np.square(unseen @ (weighted - weights).T).sum()


def test_a_matrix_makes_up_for_the_drift_of_its_inputs(rng):
    weights, original = rng.standard_normal((21, 256), np.float32), correlated(rng, 8000, 256)
    x, wanted = 0.8 * original, original @ weights.T
    guides = Objective(x), Objective(x, original, rows=21), Objective(x, original, rows=1000)
    unaimed, for_few_rows, for_many = (error(x @ round_to("Q4_K", weights, guide).T, wanted) for guide in guides)
    assert max(for_few_rows, for_many) < 0.4 * unaimed


@pytest.mark.parametrize("tokens", [0, 1, 10])
def test_an_expert_that_sees_few_tokens_is_rounded_much_as_if_it_saw_none(tokens, rng):
    weights, x = rng.standard_normal((21, 512)), correlated(rng, tokens, 512)
    x[:, :100] = 0
    found, plain = (round_to("Q4_K", weights, guide) for guide in (Objective(x, 1.5 * x), None))
    assert np.square(found - weights).sum() < 1.1 * np.square(plain - weights).sum()


def test_bytes_go_where_they_save_most_harm():
    harms = {"a": 1, "b": 16}
    options = {name: [Option(str(bits), bits, harms[name] / 4**bits) for bits in range(2, 9)] for name in harms}
    assert {name: option.size for name, option in allocate(options, 10).items()} == {"a": 4, "b": 6}
    assert [option.size for option in allocate(options, 100).values()] == [8, 8]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_walk_gives_the_models_own_logits_and_calibration_helps(name, quantize, tmp_path):
    folder = tiny.save_folder(name, tmp_path / name)
    quick = quantize(folder, "--type", "Q4_0", "--quick", name="quick.gguf")
    calibrated = quantize(folder, "--type", "Q4_0", "--tokens", 1500)
    assert calibrated.bytes == quick.bytes == calibrated.path.stat().st_size
    assert 0 < calibrated.kl_divergence["mean"] < quick.kl_divergence["mean"]

    own, texts = walk.Walk(read_gguf(calibrated.path), MACHINE), [list(TOKENS[:40]), list(TOKENS[5:12])]
    stream, model = walk.Stream(texts, {}), lw.load(calibrated.path)
    for node in own.body:
        own.advance(node, stream, own.originals(node, is_exact=True))
    logits = own.outputs(stream, own.originals(own.head[0], is_exact=True))
    assert np.array_equal(logits, np.concatenate([*map(model.logits, texts)]))


@pytest.mark.parametrize("name", ["bert_reranker", "nomic", "qwen3-reranker"])
def test_an_encoder_is_quantised_too(name, quantize, tmp_path):
    folder = tiny_encoders.save_folder(name, tmp_path)
    done = quantize(folder, "--bits", 12)
    found, expected = (tiny_encoders.results(name, lw.load(each)) for each in (done.path, folder))
    assert done.kl_divergence is None or name.startswith("qwen3")
    assert 0 < error(found, expected) < 0.15


def test_a_block_for_guessing_is_kept(quantize, tmp_path):
    tiny_prediction.add_block(folder := tiny.save_folder("qwen35", tmp_path / "model"), "qwen35")
    done = quantize(folder, "--bits", 7, "--quick")
    assert any("nextn.eh_proj" in name and format != "F32" for name, format in done.formats.items())
    assert lw.load(done.path)._graph.prediction


def test_a_budget_is_kept_to_and_spent_where_it_matters(quantize, changed):
    *_, tensors = tiny.gguf_parts("wide")
    idle = "blk.1.ffn_down.weight"
    source = changed(tensors={idle: 0.01 * tensors[idle]}, name="wide")
    done = quantize(source, "--size", "800K", "--tokens", 500)
    assert 0.97 * 800 * 1024 < done.path.stat().st_size <= 800 * 1024
    assert done.formats[idle].startswith("IQ1")
    assert not done.formats["blk.0.ffn_down.weight"].startswith(("IQ1", "IQ2"))
    assert "needs at least" in quantize(source, "--bits", 1)


def test_the_file_is_standard_and_has_its_adapter_merged_in(quantize, tmp_path):
    folder = tiny.save_folder("llama", tmp_path / "model")
    tiny.save_adapter("llama", tmp_path / "adapter")
    done = quantize(folder, "--type", "q8_0", "--adapter", tmp_path / "adapter")
    reader, model = gguf.GGUFReader(done.path), lw.load(done.path)
    assert reader.fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q8_0
    assert {tensor.tensor_type.name for tensor in reader.tensors} == {"Q8_0", "F32"}
    adapted, plain = (lw.load(folder, adapter=each).logits(TOKENS) for each in (tmp_path / "adapter", None))
    assert error(model.logits(TOKENS), adapted) < 0.2 * error(plain, adapted)
    assert {path.name for path in tmp_path.iterdir()} == {"model", "adapter", "out.gguf"}


def test_an_importance_matrix_guides_the_rounding(quantize, tiny_file, tmp_path, rng):
    def write(name, size):
        writer = gguf.GGUFWriter(tmp_path / "imatrix.gguf", "imatrix")
        writer.add_string("general.type", "imatrix")
        writer.add_tensor(f"{name}.in_sum2", importance[None, :size].copy())
        writer.add_tensor(f"{name}.counts", np.ones((1, 1), np.float32))
        writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
        return quantize(tiny_file("llama"), "--type", "Q4_0", "--imatrix", tmp_path / "imatrix.gguf")

    name, importance = "blk.0.attn_q.weight", rng.random(128, np.float32)
    expected = lw.quantize(lw.open_gguf(tiny_file("llama")).array(name), "Q4_0", importance=importance)
    assert np.array_equal(lw.open_gguf(write(name, 128).path).raw(name), expected.to_bytes())
    assert "for another model" in write(name, 96)


def test_a_text_gives_the_same_file_however_it_is_saved(quantize, tiny_file, tmp_path):
    text, files = "Hello world, and the rest of the é12 system.\nIt is testing!\n" * 30, []
    for saved in text.encode(), text.replace("\n", "\r\n").encode("utf-8-sig"), text[::-1].encode():
        (tmp_path / "text.txt").write_bytes(saved)
        files.append(quantize(tiny_file("llama"), "--text", tmp_path / "text.txt").path.read_bytes())
    assert files[0] == files[1] != files[2]
    assert "besides those held out" in quantize(tiny_file("llama"), "--text", tmp_path / "text.txt", "--tokens", 9000)
    (tmp_path / "text.txt").write_text("")
    assert "at least two tokens" in quantize(tiny_file("llama"), "--text", tmp_path / "text.txt")


@pytest.mark.parametrize("options", [("--type", "Q4_0"), ("--bits", 6)])
def test_it_goes_on_after_a_kill_and_makes_the_same_file(options, quantize, tiny_file, tmp_path, monkeypatch):
    source, options = tiny_file("granitemoe"), (*options, "--tokens", 300)
    expected, real, writes = quantize(source, *options, name="whole.gguf"), output.Output.write_matrices, []

    def dying(self, matrices):
        writes.append(list(matrices))
        if len(writes) == 3:
            raise KeyboardInterrupt
        real(self, matrices)

    monkeypatch.setattr(output.Output, "write_matrices", dying)
    assert quantize(source, *options) == 130
    assert not (tmp_path / "out.gguf").exists()
    with (tmp_path / "out.gguf.journal").open("ab") as journal:
        journal.write(b'{"cut sh')
    assert "unfinished job" in quantize(source, "--type", "Q5_0")
    monkeypatch.setattr(corpus, "write", None)
    assert quantize(source, *options).path.read_bytes() == expected.path.read_bytes()
    assert writes[3] == writes[2]


def test_nothing_is_written_where_it_would_do_harm(quantize, tiny_file, tmp_path, monkeypatch):
    source = tmp_path / "model.gguf"
    shutil.copy(tiny_file("llama"), source)
    (tmp_path / "link.gguf").hardlink_to(source)
    (tmp_path / "notes.txt").write_text("Mine")
    assert "never overwritten" in quantize(source, name="link.gguf")
    assert "no GGUF file" in quantize(source, name="notes.txt")
    (tmp_path / "other.partial").hardlink_to(source)
    (tmp_path / "notes.journal").write_text("Mine")
    assert "never overwritten" in quantize(source, name="other")
    assert "unfinished job" in quantize(source, name="notes")
    assert (tmp_path / "notes.journal").read_text() == "Mine"
    assert "no folder" in quantize(source, name="missing/out.gguf")
    with (tmp_path / "busy.gguf.journal").open("a+b") as journal:
        lock(journal)
        assert "another job" in quantize(source, name="busy.gguf")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert "no room" in quantize(source)
    assert source.read_bytes() == tiny_file("llama").read_bytes()
    assert not [*tmp_path.glob("out.*")]


@pytest.mark.parametrize("options", [(), ("--quick",), ("--bits", 5), ("--type", "F16")])
def test_a_weight_that_is_not_finite_is_named_and_leaves_no_file(options, quantize, changed, tmp_path):
    *_, tensors = tiny.gguf_parts("llama")
    broken = np.array(tensors[name := "blk.1.attn_k.weight"])
    broken[3, 5] = np.nan
    assert name in quantize(changed(tensors={name: broken}), *options)
    assert not [*tmp_path.glob("out.*")]


def test_what_is_quantised_already_is_not_given_more_bits(quantize, tiny_file):
    source = tiny_file("llama", "Q4_0")
    done = quantize(source, "--type", "Q5_0")
    assert np.array_equal(lw.load(done.path).logits(TOKENS), lw.load(source).logits(TOKENS))
    assert lw.open_gguf(done.path).metadata["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q4_0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--type", "Q4_0", "--bits", 4), "--type cannot go with --bits"),
        (("--quick", "--tokens", 100), "--tokens cannot go with --quick"),
        (("--text", "a", "--imatrix", "b"), "--text cannot go with --imatrix"),
        (("--type", "Q9"), "there is no type 'Q9'"),
        (("--type", "Q8_0", "--tokens", 100), "no use for --text, --tokens or --imatrix"),
        (("--tokens", 10**20), "give fewer --tokens"),
        (("--chat-template", "{% if x }{{ messages }}"), "cannot be compiled"),
        (("--bits", "nan"), "positive number"),
        (("--size", "big"), "must be a size"),
    ],
)
def test_bad_options_name_their_cause(options, cause, quantize, tiny_file):
    assert cause in quantize(tiny_file("llama"), *options)


def test_a_budget_holds_whatever_the_sources_alignment(quantize, tmp_path):
    converted = convert(tiny.save_folder("llama", tmp_path / "model"))
    converted.metadata["general.alignment"] = gguf.GGUFValue(4096, gguf.GGUFValueType.UINT32)
    source = writing.write(converted, tmp_path / "aligned.gguf")
    assert 390_000 < quantize(source, "--size", 400_000, "--quick").path.stat().st_size <= 400_000
