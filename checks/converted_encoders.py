"""The tests' tiny embedders and rerankers, through llama.cpp's real converter. It is a part of llama_cpp.py."""

import logging
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import tiny_encoders as tiny
import transformers
from conversion.base import TextModel
from conversion.gemma import EmbeddingGemma
from converted_models import convert
from own_conversion import compare_conversions

import lanewise as lw

CLOSE = 2e-3
# The converter keeps dense layers only for EmbeddingGemma. XLM-RoBERTa's needs a real vocabulary: see real_encoders.py.
_LEFT_OUT = "bert_dense", "xlm_roberta"
_LOSES_ITS_POOLER = "bert_reranker"
# Keys and tensors that our own conversion has otherwise.
_UNLIKE_OURS = {
    **dict.fromkeys(("bert", "bert_cls", "nomic"), r"ggml\.pre$"),  # which WordPiece has no use for
    "roberta_reranker": "output_labels",
    "gemma": "token_embd|size_label|eot_token_id",  # the converter cuts off the rows that have no token
    "qwen3": "eot_token_id",  # which readers find by its spelling
    "qwen3-reranker-untied": r"^output\.weight|size_label",  # with which ours can still generate
}


def check_encoders() -> Iterator[tuple[bool, str]]:
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    for name in (name for name in tiny.VARIANTS if name not in _LEFT_OUT):
        with TemporaryDirectory() as parent:
            try:
                path = _converted(folder := tiny.save_folder(name, Path(parent)))
                error = tiny.distance(tiny.results(name, lw.load(path)), tiny.expected(name))
            except (ValueError, OSError) as failure:
                yield name == _LOSES_ITS_POOLER and "pooler" in str(failure), f"{name}: {failure}"
            else:
                yield error < CLOSE, f"{name}: within {error:.1e} of transformers"
                passed, line = compare_conversions(folder, path, _UNLIKE_OURS.get(name, ""))
                yield passed, f"{name}: {line}"


def _converted(folder: Path) -> Path:
    with patch.object(EmbeddingGemma, "set_vocab", TextModel._set_vocab_gpt2):  # which is the tiny one's kind
        return convert(folder, ["--sentence-transformers-dense-modules"])
