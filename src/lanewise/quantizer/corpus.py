"""The texts to calibrate on, and those that are held out to judge the result: the model's own, or the user's."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from itertools import batched, cycle, islice
from math import prod
from typing import Any, NamedTuple

import numpy as np

from lanewise.engine.loading.assembly import Choices
from lanewise.engine.loading.checkpoint import Checkpoint
from lanewise.engine.loading.filling import PLAIN_FLOATS
from lanewise.engine.loading.storage import Storage
from lanewise.engine.model import Model
from lanewise.files.stored import Stored
from lanewise.formats import FORMATS
from lanewise.ops.quantize import format_to_fit
from lanewise.quantizer.progress import Report
from lanewise.quantizer.recipes import is_quantizable
from lanewise.quantizer.rounding.matrices import size_in
from lanewise.quantizer.seeds import DOCUMENTS, QUESTIONS
from lanewise.quantizer.source import Source
from lanewise.quantizer.walk import Walk
from lanewise.runtime.machine import free_memory
from lanewise.text import Tokenizer

HELD_OUT = 6  # texts
_WRITERS_FORMAT = FORMATS["Q4_K"]
_SHARE_OF_MEMORY = 0.8  # the most that it may take in that format
_WRITERS_CACHE = 2 << 30
_WRITTEN_AT_ONCE = 40
_DATE = datetime(2025, 1, 1)  # for templates, so that the file does not depend on the day
_OPTIONS: dict[str, Any] = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 0.98,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "ignore_eos": True,
    "draft": None,
}

type Tokens = list[int]


class Corpus(NamedTuple):
    held_out: list[Tokens]
    calibration: list[Tokens]


def cut_up(text: str, source: Source, count: int) -> Corpus:
    """Up to `count` pieces to calibrate on. They are spread over the whole text, and so are those held out."""
    if not source.checkpoint.tokenizer:
        raise ValueError(f"{source.name} has no tokenizer, so it has no use for a text")
    tokenizer, length = source.checkpoint.tokenizer(), source.walk.length
    head = tokenizer.encode("", eos=False)
    tail = tokenizer.encode("")[len(head) :]
    tokens = tokenizer.encode(text, bos=False, eos=False)
    step = max(min(length - len(head) - len(tail), len(tokens) // 2), 1)
    pieces = [head + tokens[first : first + step] + tail for first in range(0, len(tokens), step)]
    if len(pieces) < 2:
        raise ValueError("the text must have at least two tokens")
    chosen = [pieces[index] for index in np.random.default_rng(0).permutation(len(pieces))[: count + HELD_OUT]]
    held_out = min(HELD_OUT, max(len(chosen) // 5, 1))
    return Corpus(chosen[:held_out], chosen[held_out:])


def write(source: Source, count: int, report: Report) -> Corpus:
    """`count` texts to calibrate on. A model that cannot write has only their openings."""
    checkpoint, walk = source.checkpoint, source.walk
    tokenizer = checkpoint.tokenizer() if checkpoint.tokenizer else None
    texts = [opening[: walk.length] for opening in islice(_openings(tokenizer, walk), count + HELD_OUT)]
    unfinished = [text for text in texts if len(text) < walk.length]
    if tokenizer and walk.graph.logits and unfinished:
        _finish(unfinished, _writer(source.name, checkpoint, walk), report)
    return Corpus(texts[:HELD_OUT], texts[HELD_OUT:])


def _finish(texts: list[Tokens], writer: Model, report: Report) -> None:
    """Each is continued until it fills the writer's context."""
    groups = list(batched(enumerate(texts), _WRITTEN_AT_ONCE, strict=False))
    for done, group in enumerate(groups):
        replies = [
            writer.generate(list(text), seed=seed, max_tokens=writer.context - len(text), **_OPTIONS)
            for seed, text in group
        ]
        for pieces, _ in enumerate(replies[0]):  # the others keep pace with it
            report((done + pieces / writer.context) / len(groups))
        for (_, text), reply in zip(group, replies, strict=True):
            text += reply.tokens


def _openings(tokenizer: Tokenizer | None, walk: Walk) -> Iterator[Tokens]:
    if not tokenizer:
        rng = np.random.default_rng(0)
        while True:
            yield rng.integers(walk.graph.vocabulary, size=walk.length).tolist()
    kinds = DOCUMENTS, QUESTIONS
    mixed = sorted((index / len(kind), text) for kind in kinds for index, text in enumerate(kind))
    if walk.graph.logits:
        yield from (_opening(tokenizer, text) for _, text in cycle(mixed))
    else:
        yield from (tokenizer.encode_cut(text, walk.length) for _, text in mixed)


def _opening(tokenizer: Tokenizer, text: str) -> Tokens:
    if text in QUESTIONS:
        with suppress(ValueError):  # it has no template for a plain chat
            return tokenizer.encode_chat([{"role": "user", "content": text}], clock=lambda: _DATE)
    return tokenizer.encode(text, eos=False)


def _writer(source: str, checkpoint: Checkpoint, walk: Walk) -> Model:
    """In 4 bits, which is much quicker, if that fits in memory. If not, it reads the model's files in place."""
    storage = Storage(*walk.machine, layout=None)
    memory = _WRITERS_CACHE + sum(_size_for_writing(each, walk) for each in checkpoint.tensors.values())
    if memory > _SHARE_OF_MEMORY * free_memory():
        return Model(source, checkpoint, storage, Choices(walk.length))
    storage.quantize = _WRITERS_FORMAT
    return Model(source, checkpoint, storage, Choices(walk.length, memory=memory))


def _size_for_writing(tensor: Stored, walk: Walk) -> int:
    format = None
    if tensor.format in PLAIN_FLOATS and is_quantizable(tensor.name, tensor.shape):
        format = format_to_fit(_WRITERS_FORMAT, tensor.shape[-1], tensor.shape[0] == walk.graph.vocabulary)
    return size_in(format.name if format else tensor.format, prod(tensor.shape))
