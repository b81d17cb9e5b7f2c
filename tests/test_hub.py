"""The real client, against a stand-in for the hub."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time

import huggingface_hub
import pytest
import tiny
from huggingface_hub import constants, hf_api
from stand_in_hub import REPO, Hub

import lanewise as lw
from lanewise.files import hub as fetching
from lanewise.files.choosing import choose
from lanewise.files.sources import find_source, update_source


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        server.cache = tmp_path / "cache"
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(server.cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": constants.DEFAULT_ETAG_TIMEOUT,  # a vast one from the environment overflows
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
            monkeypatch.setenv("HF_ENDPOINT" if name == "ENDPOINT" else name, str(value))
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.closing.set()
        server.shutdown()
        huggingface_hub.close_session()


@pytest.fixture(scope="module")
def safetensors(tmp_path_factory):
    folder = tiny.save_folder("llama", tmp_path_factory.mktemp("folder"))
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def ggufs(*stems, version=1):
    return {f"{stem}.gguf": f"{stem} {version}".encode() for stem in stems}


def content(name, **options):
    return find_source(name, **options).path.read_text()


def refuse(kind):
    raise ValueError(f"cannot run {kind}")


def test_a_cached_model_loads_in_silence_without_the_hub(hub, tiny_file):
    hub.commit({"tiny-Q8_0.gguf": tiny_file("llama", "Q8_0").read_bytes()})
    assert lw.load(REPO).architecture == "llama"
    hub.fault, hub.requests = "silent", []
    command = [sys.executable, "-m", "lanewise", "run", f"{REPO}:q8_0", "Hello", "--max-tokens", "1"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=100)
    assert (done.returncode, done.stderr, hub.requests, hub.downloads) == (0, b"", [], ["tiny-Q8_0.gguf"])


def test_each_name_keeps_its_meaning_until_it_is_updated(hub):
    hub.commit(ggufs("X-Q4_K_M", "X-Q2_K"))
    assert content(f"{REPO}:Q4_K_M") == "X-Q4_K_M 1"
    hub.commit(ggufs("X-Q4_K_M", "X-Q2_K", version=2))
    assert content(f"{REPO}:Q2_K") == "X-Q2_K 2"
    huggingface_hub.hf_hub_download(REPO, "X-Q2_K.gguf")  # as another program might
    hub.fault = "down"
    names = f"{REPO}:Q4_K_M", REPO, f"{REPO}:Q2_K"
    assert [*map(content, names)] == ["X-Q4_K_M 1", "X-Q4_K_M 1", "X-Q2_K 2"]
    hub.fault = None
    update_source(names[0])
    assert [*map(content, names)] == ["X-Q4_K_M 2", "X-Q4_K_M 1", "X-Q2_K 2"]
    scan = huggingface_hub.scan_cache_dir(hub.cache)
    assert not scan.warnings and all(each.refs for repo in scan.repos for each in repo.revisions)


def test_a_file_that_is_deleted_comes_back_as_it_was(hub):
    hub.commit(ggufs("X-Q8_0"))
    find_source(REPO).path.resolve().unlink()
    hub.commit(ggufs("X-Q8_0", version=2))
    assert content(REPO) == "X-Q8_0 1"


@pytest.mark.parametrize("listed", [False, True])
def test_what_other_programs_cached_serves_under_its_own_name_only(hub, listed):
    def download(name):
        if listed:  # as 0.2.1 did
            huggingface_hub.snapshot_download(REPO, allow_patterns=[name])
        else:
            huggingface_hub.hf_hub_download(REPO, name)

    hub.commit(ggufs("X-Q5_K_M", "X-Q4_K_M", "X-Q2_K"))
    download("X-Q5_K_M.gguf")
    hub.commit(ggufs("X-Q5_K_M", "X-Q4_K_M", "X-Q2_K", version=2))
    download("X-Q2_K.gguf")
    hub.fault, hub.requests = "down", []
    assert (content(f"{REPO}:Q5_K_M"), content(f"{REPO}:Q2_K"), hub.requests) == ("X-Q5_K_M 1", "X-Q2_K 2", [])
    with pytest.raises(OSError, match=r"the cache has only X-Q2_K\.gguf, X-Q5_K_M\.gguf of .*503"):
        find_source(REPO)


def test_a_revision_can_be_named(hub, tmp_path):
    first = hub.commit(ggufs("X-Q8_0"))
    hub.commit(ggufs("X-Q8_0", version=2), branch="refs/pr/1")
    hub.commit(ggufs("X-Q8_0", version=3))
    for hub.fault in None, "down":
        assert content(f"{REPO}@{first}") == content(f"{REPO}:Q8_0", revision=first) == "X-Q8_0 1"
        assert content(f"{REPO}@refs/pr/1:Q8_0") == content(f"{REPO}:Q8_0@refs/pr/1") == "X-Q8_0 2"
        assert content(REPO) == "X-Q8_0 3"
    hub.fault = None
    for name, revision, cause in [
        (REPO, "v9", "has no revision v9"),
        (f"{REPO}@a", "b", "two revisions"),
        (REPO, "../a", "cannot be one"),
        (tmp_path, "main", "is a file or folder"),
    ]:
        with pytest.raises((OSError, ValueError), match=cause):
            find_source(name, revision)


@pytest.mark.parametrize(
    ("stems", "quant", "chosen"),
    [
        ("X-F16 X-BF16 mmproj-F16", "f16", "X-F16"),
        ("X-Q8_0 X-Q4_K_M", None, "X-Q4_K_M"),
        ("X-Q8_0 mmproj-X-F16 X.imatrix imatrix_X ._X-Q8_0", None, "X-Q8_0"),
        ("X-Q8_0 X-Q8_0-00001-of-00002 X-Q8_0-00002-of-00002", "Q8_0", "X-Q8_0"),
        ("X-Q8_0 a/X-Q8_0-00001-of-00002 a/X-Q8_0-00002-of-00002", None, "X-Q8_0"),
        ("Q8_0/X-00001-of-00002 Q8_0/X-00002-of-00002 X-Q2_K", "Q8_0", "Q8_0/X-00001-of-00002 Q8_0/X-00002-of-00002"),
        ("X-Q4_K_M-imat X-Q4_K_S-imat", "Q4_K_M", "X-Q4_K_M-imat"),
        ("X-Q4_K_M-imatrix X-Q8_0_imatrix", None, "X-Q4_K_M-imatrix"),
        ("X-Q4_K_M-imatrix X-Q8_0_imatrix", "Q8_0", "X-Q8_0_imatrix"),
        ("X-Q4_K_M-imat X-UD-Q4_K_M X-Q4_K_M old/X-Q4_K_M", "Q4_K_M", "X-Q4_K_M"),
        ("X-UD-Q4_K_M X-Q4_K_M", "UD-Q4_K_M", "X-UD-Q4_K_M"),
        ("X-Q4_0 X-Q4_0_4_4 X-IQ4_0", "Q4_0", "X-Q4_0"),
        ("X-Q8_0 mtp-X-Q8_0 eagle3-X-Q8_0 X-draft-Q8_0 MTP/X-Q8_0", "Q8_0", "X-Q8_0"),
        ("X-Q8_0 X-draft-Q8_0", "draft-Q8_0", "X-draft-Q8_0"),
        ("X-DRAFT-Q8_0 X-DRAFT-Q4_0", "Q8_0", "X-DRAFT-Q8_0"),
        ("A-Q8_0 B-Q8_0", "B-Q8_0.gguf", "B-Q8_0"),
        ("a/X-00001-of-00002 a/X-00002-of-00002 Y", "X-00002-of-00002.gguf", "a/X-00001-of-00002 a/X-00002-of-00002"),
    ],
)
def test_one_download_of_the_right_file(hub, stems, quant, chosen):
    hub.commit(ggufs(*stems.split()))
    for _ in range(2):
        assert content(f"{REPO}:{quant}" if quant else REPO) == f"{chosen.split()[0]} 1"
    assert hub.downloads == list(ggufs(*chosen.split()))


@pytest.mark.parametrize(
    ("stems", "quant"),
    [("X-Q4_K_M X-Q4_K_S", "Q4_K"), ("A-Q8_0 B-Q8_0", "Q8_0"), ("X-Q4_0 mtp-X-Q8_0", "Q8_0"), ("A-Q8_0 B-F16", None)],
)
def test_no_file_is_taken_for_another(stems, quant):
    with pytest.raises(ValueError, match=rf"It has {stems.split()[0]}\.gguf"):
        choose(REPO, ggufs(*stems.split()), quant)


def test_a_quant_that_the_hub_lacks_is_made_from_safetensors(hub, safetensors):
    templates = {"additional_chat_templates/rag.jinja": b"{{ messages }}", "added_tokens.json": b"{}"}
    unwanted = "model-00001-of-00001.safetensors", "model.safetensors.index.json", "onnx/config.json", "README.md"
    hub.commit(safetensors | templates | dict.fromkeys(unwanted, b"unwanted"))
    plain, quantised = lw.load(REPO), lw.load(f"{REPO}:Q8_0")
    assert quantised.nbytes == lw.load(find_source(REPO).path, quantize="Q8_0").nbytes < plain.nbytes
    assert {*templates, "model.safetensors"} < set(hub.downloads) and set(hub.downloads).isdisjoint(unwanted)


def test_a_vocabulary_in_parts_is_fetched_for_weights_that_another_program_cached(hub, safetensors):
    parts = {"vocab.json": b'{"a": 0}', "merges.txt": b"#version: 0.2"}
    hub.commit({name: data for name, data in safetensors.items() if name != "tokenizer.json"} | parts)
    huggingface_hub.snapshot_download(REPO, allow_patterns=["config.json", "model.safetensors"])
    assert lw.load(REPO, pretokenizer="gpt-2").tokenize("aa") == [0, 0]


def test_modules_are_fetched_for_an_encoder_that_another_program_cached(hub, safetensors):
    hub.commit(safetensors | {"config.json": b'{"architectures": ["BertModel"]}', "modules.json": b"[]"})
    for name in safetensors:
        huggingface_hub.hf_hub_download(REPO, name)
    assert (find_source(REPO).path / "modules.json").exists()


def test_an_adapter_is_fetched_by_name(hub, tiny_file, tmp_path):
    tiny.save_adapter("llama", folder := tmp_path / "adapter")
    hub.commit({path.name: path.read_bytes() for path in folder.iterdir()})
    logits = [lw.load(tiny_file("llama"), adapter=each).logits([1, 2]).tobytes() for each in (REPO, folder, None)]
    assert logits[0] == logits[1] != logits[2]


def test_only_the_shards_of_the_index_are_fetched(hub):
    index = json.dumps({"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}).encode()
    files = {"config.json": b"{}", "model.safetensors.index.json": index}
    hub.commit(files | {f"{name}.safetensors": name.encode() for name in ("one", "two", "model.fp16")})
    (find_source(REPO).path / "two.safetensors").resolve().unlink()
    find_source(REPO)
    assert sorted(hub.downloads) == [*files, "one.safetensors", "two.safetensors", "two.safetensors"]


def test_a_model_that_cannot_run_is_refused_before_its_weights_are_fetched(hub, safetensors, tmp_path):
    _, metadata, tensors = tiny.gguf_parts("llama")
    quantised = json.dumps({"model_type": "llama", "quantization_config": {"bits": 4}}).encode()
    for files, cause in [
        ({"X.gguf": tiny.write_gguf(tmp_path / "X.gguf", "mamba", metadata, tensors).read_bytes()}, "run mamba"),
        (safetensors | {"config.json": b'{"model_type": "t5"}'}, "run t5"),
        (safetensors | {"config.json": quantised}, "quantization_config"),
        ({"adapter_config.json": b"{}", "adapter_model.safetensors": b""}, "only an adapter"),
    ]:
        hub.commit(files)
        with pytest.raises(ValueError, match=cause):
            find_source(REPO, check=refuse)
    assert set(hub.downloads) == {"config.json"}


@pytest.mark.parametrize(
    ("fault", "name", "cause"),
    [
        (None, "models/typo", "no such file or folder, nor a repository"),
        (None, "models/typo.GGUF", "no such file or folder, nor a hub name"),
        ("breaks", REPO, "the download of X.gguf from owner/repo failed"),
        ("gated", REPO, "accept its terms"),
        ("silent", REPO, "the hub cannot give it: .*timed out"),
    ],
)
def test_a_failure_is_one_line_with_its_cause(hub, monkeypatch, fault, name, cause):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    monkeypatch.setattr(fetching, "_PATIENCE_SECONDS", 0.2 if fault == "silent" else 60)
    hub.commit({"X.gguf": bytes(1000)})
    hub.fault = fault
    with pytest.raises(OSError, match=cause) as caught:
        lw.load(name)
    assert "\n" not in str(caught.value) and "token" not in str(caught.value)
    assert caught.value.__suppress_context__ or not caught.value.__context__
    hub.fault = None
    assert find_source(REPO).path.read_bytes() == bytes(1000)


def spoil_links(folder, how):
    for link in [path for path in folder.rglob("*") if path.is_symlink()]:
        target = os.readlink(link)
        link.unlink()
        if how != "lost":
            forms = {"text": target, "xsym": f"XSym\n{len(target):04}\n{'0' * 32}\n{target}\n".ljust(1067), "empty": ""}
            link.write_text(forms[how])


@pytest.mark.skipif(sys.platform == "win32", reason="the cache has no links there")
@pytest.mark.parametrize("how", ["copied", "text", "xsym", "lost", "empty"])
@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
def test_a_copy_of_the_cache_loads(hub, safetensors, tiny_file, tmp_path, kind, how):
    hub.commit(safetensors if kind == "safetensors" else {"X.gguf": tiny_file("llama").read_bytes()})
    expected = lw.load(REPO).logits("Hello")
    copy = shutil.copytree(hub.cache / "models--owner--repo", tmp_path / "copy", symlinks=how != "copied")
    spoil_links(copy, how)
    if kind == "safetensors" and how in ("lost", "empty"):
        with pytest.raises(lw.ModelFileError, match="lost the links"):
            lw.load(copy)
    else:
        assert (lw.load(copy).logits("Hello") == expected).all()
    if how in ("text", "xsym", "lost"):
        spoil_links(hub.cache, how)
        assert (lw.load(REPO).logits("Hello") == expected).all()
        assert len(hub.downloads) == len(set(hub.downloads))


@pytest.mark.parametrize("spell", [str, str.upper])
@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
def test_a_folder_from_another_system_loads(safetensors, tiny_file, tmp_path, kind, spell):
    files = safetensors if kind == "safetensors" else {"x.gguf": tiny_file("llama").read_bytes()}
    for folder in "model", "__MACOSX":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / ".DS_Store").write_bytes(b"\0")
    for name, data in files.items():
        (tmp_path / "model" / spell(name)).write_bytes(data)
        (tmp_path / "model" / f"._{spell(name)}").write_bytes(b"\0\5\26\7")
    for folder in tmp_path, tmp_path / "model":
        assert lw.load(folder).tokenize("Hello")


def test_shards_with_upper_case_extensions_are_found(tmp_path):
    for number in 1, 2:
        (tmp_path / f"X-0000{number}-of-00002.GGUF").write_text(str(number))
    for source in tmp_path, tmp_path / "X-00002-of-00002.GGUF":
        assert find_source(source).path.with_name("X-00002-of-00002.gguf").read_text() == "2"


def test_load_passes_on_its_revision_and_refuses_before_a_large_download(hub, changed, safetensors):
    first = hub.commit(safetensors)
    hub.commit({"X-Q8_0.gguf": changed(architecture="mamba").read_bytes()})
    with pytest.raises(lw.ModelFileError, match="architecture 'mamba'"):
        lw.load(f"{REPO}:X-Q8_0.gguf")
    assert not [*hub.cache.rglob("*.gguf")]
    assert lw.load(REPO, revision=first).architecture == "llama"
    with pytest.raises(ValueError, match="asks for Q4_K, and quantize for Q8_0"):
        lw.load(f"{REPO}:Q4_K", revision=first, quantize="Q8_0")


def test_the_commands_take_hub_names(hub, run, safetensors, tiny_file, tmp_path):
    first = hub.commit({"X-Q8_0.gguf": tiny_file("llama", "Q8_0").read_bytes()})
    assert "GGUF version 3" in run("inspect", REPO)[1]
    hub.commit(safetensors)
    assert "GGUF version 3" in run("inspect", REPO)[1]
    assert run("pull", REPO) == (0, f"{find_source(REPO).path}\n")
    assert "model.embed_tokens.weight" in run("inspect", REPO)[1]
    assert "GGUF version 3" in run("inspect", REPO, "--revision", first)[1]
    assert "quantised already" in run("run", REPO, "Hi", "--revision", first, "--quantize", "Q4_0")[0]

    hub.commit(safetensors | {"config.json": b'{"model_type": "t5"}', "model.safetensors": b"new"}, branch="t5")
    (tmp_path / "in").write_text('{"prompt": "Hello"}')
    hub.downloads.clear()
    for command, *rest in ("run", "Hello"), ("pull",), ("batch", tmp_path / "in", "-o", tmp_path / "out"):
        assert "'t5'" in run(command, f"{REPO}@t5", *rest)[0]
    assert hub.downloads == ["config.json"]


def test_a_model_that_is_named_like_a_draft_is_told_from_its_draft():
    assert choose("repo", ["X-MTP-Q4_K_M.gguf", "mtp-X-MTP-Q4_K_M.gguf"], "Q4_K_M") == ["X-MTP-Q4_K_M.gguf"]
    assert choose("repo", ["X-MTP-Q4_K_M.gguf", "mtp-X-Q4_K_M.gguf"], "Q4_K_M") == ["X-MTP-Q4_K_M.gguf"]
