"""Reads a model's matrices into their panels. It never touches a file's mapping, since the file may be cut short."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lanewise.engine.loading.layouts import Planned
from lanewise.files.errors import ModelFileError
from lanewise.files.mapping import read, read_ahead
from lanewise.ops.mapped import MappedPanels
from lanewise.ops.packing import Piece, batches, pack_batch
from lanewise.ops.quantize import quantize_in_pieces
from lanewise.runtime import address, fresh_pages, numa

PLAIN_FLOATS = "F32", "F16", "BF16"
_STAGED_FOR_A_THREAD = 2 << 20
_MOST_STAGED = 64 << 20


def as_floats(raw: NDArray[np.uint8], format: str) -> NDArray[np.float32]:
    """A new array, from F32, F16 or BF16."""
    raw = read(raw)
    if format == "BF16":
        return np.left_shift(raw.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    return raw.view({"F32": np.float32, "F16": np.float16}[format]).astype(np.float32)


def fill(matrices: Iterable[Planned], threads: int) -> None:
    to_pack = []
    for each in matrices:
        mapped = [panels for panels in each.stack if isinstance(panels, MappedPanels)]
        for panels in mapped:
            panels.pad(read)
        if not mapped:
            to_pack.append(each)
    to_pack.sort(key=lambda each: address(each.tensor.origin))  # as their files have them
    staging = fresh_pages(min(threads * _STAGED_FOR_A_THREAD, _MOST_STAGED))
    with numa.on_node_of(0):
        for each, following in zip_longest(to_pack, to_pack[1:]):
            if following:
                parts = following.tensor.parts
                read_ahead(parts if isinstance(parts, np.ndarray) else following.tensor.origin)
            part = lru_cache(maxsize=1)(each.tensor.parts.__getitem__)  # a derived one is made only once
            most_rows = max(staging.size // part(0).shape[1], 1)
            for batch in batches(each.stack, threads, most_rows):
                pack_batch(each.stack, batch, list(_staged(each, part, batch, staging, threads)), threads)


def _staged(
    matrix: Planned, part: Callable[[int], Any], batch: list[Piece], room: NDArray[np.uint8], threads: int
) -> Iterator[NDArray[np.uint8]]:
    for index, rows in batch:
        view = part(index)[rows]
        yield _quantized(matrix, view, threads) if matrix.is_quantized else read(view, room)
        room = room[view.size :]


def _quantized(matrix: Planned, view: NDArray[np.uint8], threads: int) -> NDArray[np.uint8]:
    tensor, format = matrix.tensor, matrix.format
    try:
        return quantize_in_pieces(
            lambda rows: as_floats(view[rows], tensor.format),
            len(view),
            tensor.shape[-1],
            format,
            matrix.target,
            threads,
        )
    except ModelFileError:
        raise
    except ValueError:
        raise ModelFileError(f"the tensor {tensor.name!r} has a weight that {format.name} cannot reach") from None
