"""Fills a stack's panels from a file's rows, so that each memory node is the first to write what it will read."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lanewise.kernels import pack as kernels
from lanewise.kernels.expand import expand
from lanewise.kernels.panels.layout import find_layout
from lanewise.ops.panels import REGROUP_WORK, Panels
from lanewise.ops.precisions import choose_precision
from lanewise.runtime import Plan, Step, address, as_words, divide_up, numa


class Piece(NamedTuple):
    """Whole panels of one of a stack's matrices."""

    matrix: int
    rows: slice


def batches(stack: Sequence[Panels], threads: int, most_rows: int) -> Iterator[list[Piece]]:
    """All the rows, about `most_rows` at a time. A batch has as much of each node's share, node by node."""
    w = stack[0]
    if not w.rows:
        return
    shares = _node_shares(w, numa.node_count(threads))
    together, turns = max(most_rows // w.rows, 1), min(divide_up(w.rows, most_rows), w.count)
    for first in range(0, len(stack), together):
        matrices = range(first, min(first + together, len(stack)))
        for turn in range(turns):
            parts = (share[len(share) * turn // turns : len(share) * (turn + 1) // turns] for share in shares)
            rows = [slice(part.start * w.lanes, min(part.stop * w.lanes, w.rows)) for part in parts if part]
            yield [Piece(matrix, each) for each in rows for matrix in matrices]


def _node_shares(w: Panels, nodes: int) -> list[range]:
    """The panels that each node multiplies, in `project` and in `multiply_tiles`."""
    group = choose_precision(w).panels_together
    groups = divide_up(w.count, group)
    bounds = (min(groups * node // nodes * group, w.count) for node in range(nodes + 1))
    return [range(start, stop) for start, stop in pairwise(bounds)]


def pack_batch(stack: Sequence[Panels], batch: list[Piece], raws: Sequence[NDArray[np.uint8]], threads: int) -> None:
    """In one step. `raws` has each piece's `[rows, row_bytes]`, with the bytes of a row adjacent."""
    w, words, items = stack[0], list[float](), 0
    for (matrix, rows), raw in zip(batch, raws, strict=True):
        own, panels, stride = stack[matrix], w.covering(range(rows.start, rows.stop)), raw.strides[0]
        words += kernels.Piece.words(
            body=own.body,
            aside=own.aside,
            raw=address(raw) - rows.start * stride,
            raw_stride=stride,
            first_panel=panels.start,
            panels=len(panels),
        )
        items += len(panels)
    table = as_words(words)
    call = kernels.pack_pieces.bind(
        w.target,
        w.layout,
        packer=kernels.pack.address(w.target, find_layout(w.layout.format, "compact"), False),
        expander=expand.address(w.target, w.layout.format) if w.layout.expanded else 0,
        blocks=w.blocks,
        rows=w.rows,
        pieces=address(table),
        count=len(batch),
    )
    Plan([Step(call, items, REGROUP_WORK * w.panel_size)]).run(threads)


def pack_stack(stack: Sequence[Panels], raw: NDArray[np.uint8], threads: int) -> None:
    """`raw` is `[matrices, rows, row_bytes]`."""
    for batch in batches(stack, threads, most_rows=len(raw) * raw.shape[1]):
        pack_batch(stack, batch, [raw[piece] for piece in batch], threads)
