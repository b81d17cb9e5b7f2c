"""The safetensors files of a Hugging Face folder."""

import os
from math import prod
from pathlib import Path

import numpy as np

from lanewise.files.errors import ModelFileError, refuse_placeholder
from lanewise.files.json import read_json
from lanewise.files.mapping import map_file
from lanewise.files.stored import Stored, without_repeats

_ITEM_SIZES = {"F32": 4, "F16": 2, "BF16": 2, "U8": 1, "I64": 8}  # the integers are never weights as they stand
_MAX_DIMENSIONS = 8


def read_safetensors(folder: Path) -> dict[str, Stored]:
    index, names = folder / "model.safetensors.index.json", ["model.safetensors"]
    if index.exists() and not (folder / names[0]).exists():
        places = read_json(index).get("weight_map")
        if not isinstance(places, dict) or not all(isinstance(n, str) and n == Path(n).name for n in places.values()):
            raise ModelFileError(f"the weight_map of {index} must give each tensor the name of a file in that folder")
        names = sorted(set(places.values()))
    return without_repeats((tensor.name, tensor) for name in names for tensor in read_tensors(folder / name))


def read_tensors(path: Path) -> list[Stored]:
    """The library checks the header. It would copy each tensor, and has no BF16 for NumPy, so the views are ours."""
    if not os.path.isfile(path):  # which, unlike `Path.is_file`, takes any name
        raise ModelFileError(f"{path} is missing")
    version = _version(path)
    entries = _read_header(path)  # first: the library maps the file too, and `ulimit -v` may leave room for only one
    data, tensors = map_file(path), []
    if _version(path) != version:
        raise ModelFileError(f"{path} has changed: it was overwritten while it was opened")
    rest = np.frombuffer(data, np.uint8)[8 + int.from_bytes(data[:8], "little") :]  # the tensors, with no gaps
    for name, format, shape in entries:
        if format not in _ITEM_SIZES:
            raise ModelFileError(f"the tensor {name!r} of {path} is {format}, and not F32, F16 or BF16")
        if len(shape) > _MAX_DIMENSIONS:
            raise ModelFileError(f"the tensor {name!r} of {path} has {len(shape):,} dimensions")
        size = prod(shape) * _ITEM_SIZES[format]
        tensors.append(Stored.of(name, format, shape, rest[:size].reshape(*shape[:-1], -1) if size else rest[:0]))
        rest = rest[size:]
    return tensors


def _read_header(path: Path) -> list[tuple[str, str, tuple[int, ...]]]:
    """Each tensor's name, format and shape, in the order of the file."""
    from safetensors import SafetensorError, safe_open

    try:
        refuse_placeholder(map_file(path)[:512])
        with safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            return [(name, each.get_dtype(), tuple(each.get_shape()) or (1,)) for name, each in slices.items()]
    except (SafetensorError, ModelFileError) as error:
        raise ModelFileError(f"cannot open {path}: {error}") from None


def _version(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
