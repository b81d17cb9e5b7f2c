"""Compares real embedders and rerankers from the hub with transformers.

    python checks/real_encoders.py [--source LLAMA_CPP] [--all]

It needs the `dev` extra, and fails on any difference.
"""

import argparse
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download

import lanewise as lw

LEAST_COSINE, MOST_SCORE_ERROR = 0.9999, 0.02
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "Berlin is well known for its museums.",
    "",
    "Größe, naïve café: 你好，世界! Привет 🦙",  # noqa: RUF001
    "def f(x):\n\treturn x ** 2  # squared",
    "The river runs through the old town, past the markets and under eleven bridges. " * 60,
]


class Case(NamedTuple):
    """With what its model card says, so that the reading of its files is checked too."""

    repo: str
    length: int
    normalizes: bool = True
    ranks: bool = False
    converts: bool = True


CASES = [
    Case("sentence-transformers/all-MiniLM-L6-v2", 256),
    Case("intfloat/e5-small-v2", 512),
    Case("cross-encoder/ms-marco-MiniLM-L6-v2", 512, ranks=True, converts=False),  # the converter drops its pooler
]
LARGER = [
    # The converter takes every BERT's vocabulary to be WordPiece.
    Case("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", 128, normalizes=False, converts=False),
    Case("FacebookAI/xlm-roberta-base", 512, normalizes=False),
]


@torch.no_grad()
def reference(case: Case, folder: str) -> np.ndarray:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    options: dict[str, Any] = {"padding": True, "truncation": True, "max_length": case.length, "return_tensors": "pt"}
    if case.ranks:
        classifier = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        return np.asarray(classifier(**tokenizer([QUERY] * len(TEXTS), TEXTS, **options)).logits[:, 0])
    inputs = tokenizer(TEXTS, **options)
    rows, mask = transformers.AutoModel.from_pretrained(folder)(**inputs).last_hidden_state, inputs["attention_mask"]
    return np.asarray((rows * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def compare(case: Case, model: lw.Model, expected: np.ndarray) -> tuple[bool, str]:
    if case.ranks:
        error = np.abs(model.rerank(QUERY, TEXTS, truncate=True) - expected).max()
        return error < MOST_SCORE_ERROR, f"scores within {error:.1e}"
    found = model.embed(TEXTS, truncate=True).astype(np.float64)
    lengths, expected_lengths = np.linalg.norm(found, axis=1), np.linalg.norm(expected.astype(np.float64), axis=1)
    cosine = ((found * expected).sum(axis=1) / lengths / expected_lengths).min()
    is_as_long = np.allclose(lengths, 1 if case.normalizes else expected_lengths, rtol=1e-3)
    return cosine > LEAST_COSINE and is_as_long, f"least cosine 1 - {1 - cosine:.1e}, lengths alike: {is_as_long}"


def check(case: Case, source: Path | None) -> Iterator[tuple[bool, str]]:
    model = lw.load(case.repo)
    folder = snapshot_download(case.repo, allow_patterns=["*.json", "model.safetensors", "*.model", "vocab.txt"])
    expected = reference(case, folder)
    yield compare(case, model, expected)
    if source and case.converts:
        with TemporaryDirectory() as temporary:
            path = Path(temporary, "model.gguf")
            if not Path(folder, "modules.json").exists():  # the converter takes no head for masked words
                shutil.copytree(folder, temporary, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
                transformers.AutoModel.from_pretrained(folder).save_pretrained(temporary)
                transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(temporary)  # which names its tokens
                folder = temporary
            command = sys.executable, source / "convert_hf_to_gguf.py", folder, "--outtype", "f16", "--outfile", path
            subprocess.run([*map(str, command)], check=True, capture_output=True)
            # The file has neither the length limit nor whether to normalise.
            passed, line = compare(case._replace(normalizes=True), lw.load(path, context=case.length), expected)
            yield passed, f"as an F16 GGUF file, {line}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--source", type=Path, help="llama.cpp's source, to check its converter's files too")
    parser.add_argument("--all", action="store_true", help="also two multilingual models, of 1.6 GB together")
    arguments, failures = parser.parse_args(), 0
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    for case in CASES + LARGER * arguments.all:
        for passed, line in check(case, arguments.source):
            print("ok  " if passed else "FAIL", f"{case.repo}: {line}", flush=True)
            failures += not passed
    sys.exit(f"{failures} of the comparisons failed" if failures else 0)


if __name__ == "__main__":
    main()
