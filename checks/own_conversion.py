"""Compares lanewise's conversion of a folder with the file from llama.cpp's converter. It is a part of llama_cpp.py."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from gguf import GGUFValue

from lanewise.conversion import convert
from lanewise.files.errors import ModelFileError
from lanewise.files.stored import Stored

# Of these, we write more. They say what readers would assume, or what the converter loses.
_OURS_ALONE = re.compile(
    r"\.(vocab_size|head_count_kv|(key|value)_length|dimension_count|freq_base|original_context_length|yarn_truncate)$"
    r"|\.(sliding_window(_pattern)?|layer_norm_rms_epsilon|expert_(gating_func|weights_norm|weights_scale))$"
    r"|\.(pooling.*|has_logits|add_(bos|eos|sep)_token|strip_accents|clean_spaces)$"
)
# For each of these keys, a value that is as good as none.
_IDLE = {"expert_group_count": 1, "expert_group_used_count": 1, "expert_count": 0, "expert_used_count": 0}


def compare_conversions(folder: Path, file: Path, excused: str = "") -> tuple[bool, str]:
    """`excused` matches the names of the keys and tensors that are meant to differ, or else our refusal."""
    theirs = convert(file)
    try:
        ours = convert(folder)
    except ModelFileError as error:
        return bool(excused and re.search(excused, str(error))), f"our conversion refuses it: {error}"
    differences = [*_in_metadata(ours.metadata, theirs.metadata), *_in_tensors(ours.tensors, theirs.tensors)]
    wrong = [f"{name} {how}" for name, how in differences if not (excused and re.search(excused, name))]
    return not wrong, f"our conversion differs: {'; '.join(wrong)}" if wrong else "our conversion agrees with it"


def _in_metadata(ours: Mapping[str, GGUFValue], theirs: Mapping[str, GGUFValue]) -> Iterator[tuple[str, str]]:
    for key in sorted((ours.keys() | theirs.keys()) - {"general.name"}):
        if key not in ours:
            if theirs[key].value != _IDLE.get(key.partition(".")[2]):
                yield key, "is missing"
        elif key not in theirs:
            if not _OURS_ALONE.search(key):
                yield key, "is extra"
        elif not _are_alike(ours[key], theirs[key]):
            yield key, f"is {ours[key].value!r:.40}, not {theirs[key].value!r:.40}"


def _are_alike(ours: GGUFValue, theirs: GGUFValue) -> bool:
    if isinstance(ours.value, float):
        return ours.type == theirs.type and bool(np.isclose(ours.value, theirs.value, rtol=1e-6, atol=0))
    is_for_each_block = isinstance(ours.value, list) and type(theirs.value) is int
    return set(ours.value) == {theirs.value} if is_for_each_block else ours == theirs


def _in_tensors(ours: Mapping[str, Stored], theirs: Mapping[str, Stored]) -> Iterator[tuple[str, str]]:
    yield from ((name, "is missing") for name in theirs.keys() - ours.keys())
    for name, tensor in ours.items():
        if not (other := theirs.get(name)):
            yield name, "is extra"
        elif (tensor.format, tensor.shape) != (other.format, other.shape):
            yield name, f"is {tensor.format} {tensor.shape}, not {other.format} {other.shape}"
        elif not all(_are_close(*pair, tensor.format) for pair in zip(tensor.parts, other.parts, strict=True)):
            yield name, "has other values"


def _are_close(ours: np.ndarray, theirs: np.ndarray, format: str) -> bool:
    """Exponentials and rotary divisors may differ in their last bits."""
    if format != "F32":
        return np.array_equal(ours, theirs)
    return np.allclose(ours.view(np.float32), theirs.view(np.float32), rtol=1e-6, atol=0)
