"""The tests' tiny models, through llama.cpp's real converter. It is a part of llama_cpp.py."""

import json
import logging
import runpy
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, redirect_stderr
from io import StringIO
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest.mock import patch

import convert_hf_to_gguf
import hybrid_cases
import numpy as np
import tiny
import tiny_prediction
import torch
import transformers
from conversion.base import ModelBase, TextModel
from conversion.gemma import Gemma2Model, Gemma4Model
from conversion.glm import Glm4MoeLiteModel
from conversion.phi import Phi3MiniModel
from conversion.qwen import Qwen3_5TextModel
from own_conversion import compare_conversions
from writing import write

import lanewise as lw
from lanewise.conversion import convert as own_convert

TOKENS = np.random.default_rng(0).integers(0, len(tiny.TOKENS), 100)
TEXT = "Hello world, and the rest of the é12 system.\n\n  It is testing: user to assistant!" * 16
CONTEXT = 256  # the least that llama.cpp has; llama-perplexity wants a text of twice as many tokens
CLOSE = 1.5e-3  # the float16 cache alone moves these models' logits by up to 6e-4


class Case(NamedTuple):
    variant: str
    config: Mapping[str, Any] = {}  # changes to the folder's
    options: Sequence[str] = ()  # for the converter
    lost: Mapping[str, Any] = {}  # what the file implies, in place of the settings that the converter drops
    predicts: bool = False  # whether the folder is given a block that guesses further tokens
    unlike_llama_cpp: str = ""  # why it is compared only with transformers


_YARN = tiny.VARIANTS["qwen2"]["rope_parameters"]
# llama.cpp takes no dense layer among mixtures, and no DeltaNet whose keys and values differ in size. Its converter
# knows Ministral 8B only as a Mistral, and the unified Gemma 4 only with its vision part.
_REFUSED = "qwen3moe_mixed", "qwen35_uneven", "ministral", "gemma4_unified", *hybrid_cases.NOT_CONVERTED
# It also adds this epsilon to the lengths of DeltaNet's keys, where transformers adds 1e-6, which real models have.
_REAL_EPSILON = {"rms_norm_eps": 1e-6}
CASES = {name: Case(name) for name in tiny.VARIANTS if name not in _REFUSED} | {
    "mistral": Case("mistral", lost={"sliding_window": None}),
    "qwen2_window": Case("qwen2_window", lost={"layer_types": ["full_attention"] * 3}),
    "gemma3_scalar": Case(
        "gemma3_scalar", lost={"query_pre_attn_scalar": 32, "layer_types": ["sliding_attention"] * 3}
    ),
    "qwen35": Case("qwen35", _REAL_EPSILON, ["--no-mtp"]),
    "qwen35moe": Case("qwen35moe", _REAL_EPSILON, ["--no-mtp"]),
    "qwen3next": Case("qwen3next", _REAL_EPSILON, ["--no-mtp"]),
    "gpt_oss": Case("gpt_oss", unlike_llama_cpp="it ignores YaRN's truncate"),
    "gpt_oss unscaled": Case("gpt_oss", {"rope_parameters": tiny.rope(base=3000.0)}),
    "phi3": Case("phi3", unlike_llama_cpp="it ignores Phi-3's window"),
    "deepseek_v2": Case("deepseek_v2", unlike_llama_cpp="it knows a Lite model by its count of blocks"),
    "deepseek_v2_groups": Case("deepseek_v2_groups", unlike_llama_cpp="it ranks V2's groups as it does V3's"),
    "prediction block": Case(
        "qwen35", {"mtp_num_hidden_layers": 1}, predicts=True, unlike_llama_cpp="see _REAL_EPSILON"
    ),
    "YaRN with attn_factor": Case("qwen3", {"rope_parameters": _YARN | {"attn_factor": 0.878}}),
    "no shared expert": Case("qwen3moe", {"shared_expert_intermediate_size": 0}),
    "fused attention": Case("qwen2", options=["--fuse-qkv"]),
}
# Keys and tensors that our own conversion has otherwise. llama.cpp has no use for these keys in these models.
_UNLIKE_OURS = {
    "gemma3_scalar": "query_pre_attn_scalar",  # which we refuse to drop
    "fused attention": r"attn_(qkv|q|k|v)\.",
    "YaRN with attn_factor": "yarn_attn_factor",
    "phi3": "original_context_length",
    "qwen35moe": r"\.feed_forward_length",
    **dict.fromkeys(("granite4", "granite4_attention", "no shared expert"), "expert_shared_feed_forward_length"),
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe", "nemotron_h_latent"), r"\.rope\."),
}
_ADAPTED = "llama", "phi3"


def check_models(binaries: Path | None) -> Iterator[tuple[bool, str]]:
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    for name, case in CASES.items():
        with TemporaryDirectory() as folder:
            try:
                for passed, line in check_case(name, case, Path(folder), binaries):
                    yield passed, f"{name}: {line}"
            except (ValueError, OSError) as error:
                yield False, f"{name}: {error}"
    for variant in _ADAPTED:
        with TemporaryDirectory() as folder:
            yield from check_adapter(variant, Path(folder))
    with TemporaryDirectory() as folder:
        yield from check_assistant(Path(folder))


def check_case(name: str, case: Case, folder: Path, binaries: Path | None) -> Iterator[tuple[bool, str]]:
    config = tiny.save_folder(case.variant, folder) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | case.config))
    hybrid_cases.as_published(folder)
    if case.predicts:
        tiny_prediction.add_block(folder, case.variant)
    model = lw.load(path := convert(folder, case.options))
    yield compare_conversions(folder, path, _UNLIKE_OURS.get(name, ""))
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", **case.lost)
    with torch.no_grad():
        error = distance(model.logits(TOKENS), reference(torch.tensor(TOKENS)[None]).logits[0].numpy())
    dropped = f", less the {' and '.join(case.lost)} that the converter drops" if case.lost else ""
    yield error < CLOSE, f"logits within {error:.1e} of transformers'{dropped}"
    if case.predicts:
        yield check_guesses(model, case.variant)
    if model.tokenize(TEXT) != transformers.PreTrainedTokenizerFast.from_pretrained(folder).encode(TEXT):
        yield False, "its tokens are not transformers'"
    if binaries and not case.unlike_llama_cpp:
        tokens, theirs = run_llama_cpp(binaries, path, reference.config.vocab_size)
        if tokens != model.tokenize(TEXT)[:CONTEXT]:
            yield False, "its tokens are not llama.cpp's"
        ours = model.logits(tokens)[CONTEXT // 2 : -1]
        error = distance(centred(ours), centred(theirs))
        yield error < CLOSE, f"logits within {error:.1e} of llama.cpp's"
        if not case.lost:
            own_tokens, from_ours = run_llama_cpp(
                binaries, write(own_convert(folder), folder / "own.gguf"), len(ours[0])
            )
            error = distance(centred(from_ours), centred(theirs))
            yield own_tokens == tokens and error < CLOSE, f"llama.cpp's logits within {error:.1e} on our file"


def check_guesses(model: lw.Model, variant: str) -> tuple[bool, str]:
    prompt = [int(token) for token in TOKENS[:20]]
    tokens, rounds = tiny_prediction.guesses_of(model, prompt, 8)
    length, guesses = max(rounds.items(), key=lambda each: len(each[1]))
    ids, found = zip(*guesses, strict=True)
    expected = tiny_prediction.expected_log_probabilities(variant, (prompt + tokens)[:length], ids)
    error = max(abs(ours - theirs) for ours, theirs in zip(found, expected, strict=True))
    return error < 0.02, f"its guesses' log probabilities within {error:.1e} of the reference's"


def check_assistant(folder: Path) -> Iterator[tuple[bool, str]]:
    """Each form of it on each form of its model."""
    base, own = tiny.save_folder("gemma4", folder / "base"), folder / "assistant"
    tiny_prediction.assistant("gemma4").save_pretrained(own)
    for path in base.glob("tokenizer*"):
        path.copy_into(own)
    for model, assistant in product((base, convert(base, ())), (own, convert(own, ()))):
        passed, line = check_guesses(lw.load(model, assistant=assistant), "gemma4")
        yield passed, f"the assistant {assistant.name} on {model.name}: {line}"


def check_adapter(variant: str, folder: Path) -> Iterator[tuple[bool, str]]:
    """Each form of a PEFT adapter on each form of its model."""
    base, adapter, converted = tiny.save_folder(variant, folder / "base"), folder / "adapter", folder / "adapter.gguf"
    with torch.no_grad():
        expected = tiny.save_adapter(variant, adapter)(torch.tensor(TOKENS)[None]).logits[0].numpy()
    script = Path(convert_hf_to_gguf.__file__).with_name("convert_lora_to_gguf.py")
    arguments = script, adapter, "--base", base, "--outtype", "f32", "--outfile", converted
    with patch("sys.argv", [*map(str, arguments)]), redirect_stderr(StringIO()):
        runpy.run_path(str(script), run_name="__main__")
    for model, term in product((base, convert(base, CASES[variant].options)), (adapter, converted)):
        error = distance(lw.load(model, adapter=term).logits(TOKENS), expected)
        yield error < 2 * CLOSE, f"{variant}: {term.name} on {model.name}: logits within {error:.1e} of PEFT's"


def convert(folder: Path, options: Sequence[str]) -> Path:
    """The converter knows a pretokenizer only by a hash of a published vocabulary, so it is told the tiny one's."""
    path = folder / "model.gguf"
    with ExitStack() as stack:
        enter = stack.enter_context
        enter(patch("sys.argv", ["convert", str(folder), "--outtype", "f32", "--outfile", str(path), *options]))
        enter(patch.object(Qwen3_5TextModel, "no_mtp", False))  # which --no-mtp would leave set
        enter(patch.object(TextModel, "get_vocab_base_pre", return_value="gpt-2"))
        enter(patch.object(ModelBase, "load_hparams", staticmethod(hybrid_cases.load_hparams)))
        for family in (
            Gemma2Model,
            Gemma4Model,
            Glm4MoeLiteModel,
            Phi3MiniModel,
        ):  # which expect their own kinds of vocabulary
            enter(patch.object(family, "set_vocab", TextModel._set_vocab_gpt2))
        enter(redirect_stderr(StringIO()))  # its progress bars
        convert_hf_to_gguf.main()
    return path


def run_llama_cpp(binaries: Path, path: Path, size: int) -> tuple[list[int], np.ndarray]:
    """The text's first chunk of tokens, and the log-probabilities that llama-perplexity saves for its second half."""
    saved = path.with_name("logits")
    options = "-c", CONTEXT, "--chunks", 1, "-t", 1, "-fa", "off", "--save-all-logits", saved
    command = binaries / "llama-perplexity", "-m", path, "-p", TEXT, *options
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise OSError(f"llama-perplexity failed: {done.stderr[-400:]}")
    row = np.dtype([("step", "f4"), ("least", "f4"), ("steps", "u2", size + size % 2)])
    with saved.open("rb") as file:
        tokens = np.fromfile(file, np.int32, CONTEXT, offset=20)  # past its magic and three counts
        rows = np.fromfile(file, row)
    return tokens.tolist(), rows["least"][:, None] + rows["step"][:, None] * rows["steps"][:, :size]


def centred(logits: np.ndarray) -> np.ndarray:
    """Without the constant that each row may have, and without the depths that llama-perplexity does not save."""
    kept = np.maximum(logits, logits.max(axis=1, keepdims=True) - 16)
    return kept - kept.mean(axis=1, keepdims=True)


def distance(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
