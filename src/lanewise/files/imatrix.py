"""`read_imatrix`: an importance matrix, in either of the forms that llama-imatrix writes."""

import io
import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lanewise.files.errors import ModelFileError, refuse_placeholder
from lanewise.files.gguf import GGUFFile

type Importances = dict[str, NDArray[np.float32]]

_SQUARES, _COUNTS = ".in_sum2", ".counts"
_LONGEST_NAME = 1024  # far above any real one, and far below what four bytes of text read as


def read_imatrix(path: Path) -> Importances:
    """By tensor name, the mean squared activation of each column: one row, or one for each expert.

    An expert that saw no token has a row of ones. A bad file raises `ModelFileError`.
    """
    with path.open("rb") as file:
        is_gguf = file.read(4) == b"GGUF"
    source = GGUFFile(path) if is_gguf else path.read_bytes()
    try:
        return _from_gguf(source) if isinstance(source, GGUFFile) else _from_legacy(source)
    except ModelFileError as error:
        raise ModelFileError(f"cannot read {path} as an importance matrix: {error}") from None


def _means(name: str, sums: NDArray[np.float32], counts: NDArray[np.float32]) -> NDArray[np.float32]:
    """`sums` has a row for each of `counts`."""
    for values in (sums, counts):
        if not np.isfinite(values).all():
            raise ModelFileError(f"its entry {name!r} has values that are not finite")
        if (values < 0).any():
            raise ModelFileError(f"its entry {name!r} has negative values")
    tokens = np.rint(counts).reshape(-1, 1)
    means = np.ones_like(sums)
    np.divide(sums, tokens, out=means, where=tokens > 0)
    return means


def _from_gguf(file: GGUFFile) -> Importances:
    names = [name.rpartition(".")[0] for name in file.tensors if name.endswith((_SQUARES, _COUNTS))]
    if not names:
        raise ModelFileError("it is a GGUF file with no sums of squared activations, such as a model")
    return {name: _gguf_entry(file, name) for name in dict.fromkeys(names)}


def _gguf_entry(file: GGUFFile, name: str) -> NDArray[np.float32]:
    sums = _floats(file, name + _SQUARES)
    counts = _floats(file, name + _COUNTS)
    if not sums.size or not counts.size or sums.size % counts.size:
        raise ModelFileError(f"its entry {name!r} has {sums.size:,} sums for {counts.size:,} matrices")
    return _means(name, sums.reshape(counts.size, -1), counts)


def _floats(file: GGUFFile, name: str) -> NDArray[np.float32]:
    if name not in file.tensors:
        raise ModelFileError(f"it lacks the tensor {name!r}")
    if (format := file.tensors[name].format) != "F32":
        raise ModelFileError(f"its tensor {name!r} is {format}, and not F32")
    return file.array(name)


class _LegacyStream(io.BytesIO):
    def take(self, size: int) -> bytes:
        if len(data := self.read(size)) < size:
            raise ModelFileError(f"it is truncated or damaged: an entry runs past the end, at byte {self.tell():,}")
        return data

    def integer(self, least: int, most: int = 2**31 - 1) -> int:
        value = int.from_bytes(self.take(4), "little", signed=True)
        if not least <= value <= most:
            raise ModelFileError("it is damaged, or is neither a GGUF file nor one of llama-imatrix's .dat files")
        return value


def _from_legacy(data: bytes) -> Importances:
    if not data:
        raise ModelFileError("it is empty")
    refuse_placeholder(data[:512])
    stream = _LegacyStream(data)
    entries: Importances = {}
    for _ in range(stream.integer(least=1)):  # what follows these only names the text that was used
        name = stream.take(stream.integer(least=1, most=_LONGEST_NAME)).decode(errors="replace")
        if name in entries:
            raise ModelFileError(f"it has the entry {name!r} twice")
        chunks = stream.integer(least=0) or 1  # without a count, the values are means already
        sums = np.frombuffer(stream.take(4 * stream.integer(least=1)), "<f4")
        entries[name] = _means(name, sums.reshape(1, -1), np.array([chunks], np.float32))
    return {name: means.reshape(_legacy_matrices(name, entries), -1) for name, means in entries.items()}


def _legacy_matrices(name: str, entries: Importances) -> int:
    """The file runs a tensor's experts together. Their number follows from another matrix with the same input."""
    if not (match := re.fullmatch(r"(blk\.\d+\.)ffn_\w+_exps\.weight", name)):
        return 1
    stacked = _first_size(entries, match[1], "ffn_up_exps", "ffn_gate_up_exps")
    width = _first_size(entries, match[1], "ffn_latent_up", "ffn_gate_inp", "attn_q")
    if not stacked or not width or stacked % width or entries[name].size % (stacked // width):
        raise ModelFileError(f"its other entries do not show how many experts {name!r} has: use the GGUF form")
    return stacked // width


def _first_size(entries: Importances, block: str, *tensors: str) -> int:
    names = (f"{block}{tensor}.weight" for tensor in tensors)
    return next((entries[name].size for name in names if name in entries), 0)
