"""The exported functions, in the vector language. They do at run time what `ops` does when it records a plan."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from lanewise.compiler import (
    F32,
    I64,
    Pointer,
    Target,
    Value,
    constant,
    loop,
    maximum,
    minimum,
    select,
    table,
    when,
)
from lanewise.compiler.library import Library
from lanewise.compiler.system import ieee_float_mode
from lanewise.compiler.targets.full_range import with_full_range
from lanewise.formats import BlockFormat
from lanewise.kernels.activations.floats import arrange_floats
from lanewise.kernels.activations.ggml import Q8_K, from_ggml, rounded_for
from lanewise.kernels.activations.int8 import round_to_int8
from lanewise.kernels.epilogue import gated_product
from lanewise.kernels.expand import expand
from lanewise.kernels.multiply import MAX_TOKENS, Product, multiply
from lanewise.kernels.multiply.call import Output
from lanewise.kernels.pack import Packer, pack, pad_last_panel
from lanewise.kernels.panels.layout import Layout, find_layout
from lanewise.kernels.panels.sources import TAIL_ROWS, Operand
from lanewise.ops.precisions import default_precision

_MOST = (1 << 24) - 1  # rows, columns or tokens: so that no size overflows
Matrices = Sequence[tuple[Pointer, Pointer]]  # each one's body and aside


def _tiles(begin: Value, end: Value, tokens: Value) -> Iterator[tuple[Value, Value]]:
    """The first token and the length of each tile that a range of tokens touches."""
    for tile in loop(begin // MAX_TOKENS, (end + MAX_TOKENS - 1) // MAX_TOKENS):
        yield tile * MAX_TOKENS, minimum(tokens - tile * MAX_TOKENS, MAX_TOKENS)


def _status(valid: Value, result: Value | None = None) -> Value:
    return select(valid, constant(I64, 0) if result is None else result, -1)


class Functions:
    """A method for each declaration of the header."""

    def __init__(self, library: Library, target: Target, layout: Layout) -> None:
        self.target, self.layout, self.format = target, layout, (format := layout.format)
        self.precision, self.compact = default_precision(format), find_layout(format, "compact")
        self.rounded = rounded_for(format) if isinstance(format, BlockFormat) else None
        for_ggml = with_full_range(target) if self.rounded is Q8_K else target

        def multipliers(target: Target, layout: Layout) -> list[Pointer]:
            """For any count of tokens, then for 1, 2 and so on."""
            counts = [None, *range(1, self.precision.most_unrolled(target, layout) + 1)]
            return [library.include(multiply, target, layout, self.precision.name, count) for count in counts]

        self._packed, self._mapped = multipliers(target, layout), multipliers(for_ggml, find_layout(format, "mapped"))
        self._gated = library.include(gated_product, target, "silu")
        self._pack = library.include(pack, target, self.compact, False)
        self._pad = library.include(pad_last_panel, target, find_layout(format, "mapped"))
        self._expand = library.include(expand, target, format) if layout.expanded else None
        self._prepare = library.include(round_to_int8 if self.rounded else arrange_floats, target, self.precision.block)
        self._from_ggml = library.include(from_ggml, for_ggml, self.rounded) if self.rounded else None

    def _valid(self, cols: Value, *counts: Value, range: tuple[Value, Value] | None = None) -> Value:
        """`range` is within the first of the counts."""
        valid = (cols > 0) & (cols % self.format.block).equals(0)
        for count in cols, *counts:
            valid &= (count >= 0) & (count <= _MOST)
        return valid & (range[0] >= 0) & (range[0] <= range[1]) & (range[1] <= counts[0]) if range else valid

    @contextmanager
    def _working(self, condition: Value) -> Iterator[None]:
        with when(condition), ieee_float_mode(self.target):
            yield

    def _panels(self, rows: Value) -> Value:
        return (rows + self.target.lanes - 1) // self.target.lanes

    def _aside(self, packed: Pointer, rows: Value, cols: Value) -> Pointer:
        return packed + self._panels(rows) * (cols // self.format.block) * self.layout.block_size(self.target)

    def _records(self, cols: Value) -> Value:
        """In a token."""
        return (cols + self.precision.block - 1) // self.precision.block

    def _token_size(self, cols: Value) -> Value:
        return self._records(cols) * self.precision.record_size

    def _row_size(self, cols: Value) -> Value:
        return cols // self.format.block * self.format.block_bytes

    def packed_size(self, rows: Value, cols: Value) -> Value:
        size = self.layout.block_size(self.target) + self.layout.aside_size(self.target)
        return _status(self._valid(cols, rows), self._panels(rows) * (cols // self.format.block) * size)

    def activations_size(self, cols: Value, tokens: Value) -> Value:
        return _status(self._valid(cols, tokens), tokens * self._token_size(cols))

    def scratch_size(self, cols: Value, tokens: Value) -> Value:
        tails = 2 * (TAIL_ROWS + self.target.lanes * self._row_size(cols))
        return _status(self._valid(cols, tokens), minimum(tokens, MAX_TOKENS) * self._token_size(cols) + tails)

    def pack(
        self, packed: Pointer, blocks: Pointer, rows: Value, cols: Value, row_begin: Value, row_end: Value
    ) -> Value:
        """A panel goes with the range that has its first row."""
        valid = self._valid(cols, rows, range=(row_begin, row_end))
        matrix = Operand(packed, self._aside(packed, rows, cols), cols // self.format.block)
        first, stop = self._panels(row_begin), self._panels(row_end)
        with self._working(valid & (first < stop)):
            packer = Packer(self.target, self.layout, self._pack, self._expand)
            packer.fill(matrix, first, stop, blocks, self._row_size(cols), rows)
        return _status(valid)

    def _prepare_floats(self, begin: Value, end: Value, x: Pointer, cols: Value, tokens: Value, out: Pointer) -> None:
        order = table(np.arange(MAX_TOKENS, dtype=np.int64))
        round_to_int8.call(self._prepare, begin, end, x=x, cols=cols, order=order, tokens=tokens, records=out)

    def quantize(
        self, activations: Pointer, x: Pointer, cols: Value, tokens: Value, token_begin: Value, token_end: Value
    ) -> Value:
        valid = self._valid(cols, tokens, range=(token_begin, token_end))
        with self._working(valid & (token_begin < token_end)):
            for first, length in _tiles(token_begin, token_end, tokens):
                begin, end = maximum(token_begin - first, 0), minimum(token_end - first, length)
                source, records = x + first * 4 * cols, activations + first * self._token_size(cols)
                for before in (record * length for record in loop(self._records(cols))):
                    self._prepare_floats(before + begin, before + end, source, cols, length, records)
        return _status(valid)

    def _multiply(
        self,
        out: Pointer,
        kernels: list[Pointer],
        matrices: Callable[[], Matrices],
        records: Callable[[Value, Value], Pointer],
        *,
        rows: Value,
        cols: Value,
        tokens: Value,
        row_begin: Value,
        row_end: Value,
    ) -> Value:
        """`records` takes a tile's first token and its length."""
        valid = self._valid(cols, rows, tokens, range=(row_begin, row_end))
        with self._working(valid & (row_begin < row_end) & (tokens > 0)):
            operands, panels = matrices(), (row_begin // self.target.lanes, self._panels(row_end))
            for first, length in _tiles(constant(I64, 0), tokens, tokens):
                kernel, own = kernels[0], records(first, length)
                for count, unrolled in enumerate(kernels[1:], 1):
                    kernel = kernel.unless(length.equals(count), unrolled)
                products = [
                    Product(kernel, *each, cols // self.format.block, constant(F32, 1), own) for each in operands
                ]
                output = Output(out + 4 * (first * rows + row_begin), 4 * rows, row_begin, row_end - row_begin)
                if len(products) == 1:
                    products[0].run(*panels, length, output)
                else:
                    gated_product.call(
                        self._gated,
                        *panels,
                        [*products[0].fields, *products[1].fields],
                        tokens=length,
                        **output.arguments,
                    )
        return _status(valid)

    def _multiply_packed(self, out: Pointer, packed: list[Pointer], activations: Pointer, **shape: Value) -> Value:
        return self._multiply(
            out,
            self._packed,
            lambda: [(each, self._aside(each, shape["rows"], shape["cols"])) for each in packed],
            lambda first, _: activations + first * self._token_size(shape["cols"]),
            **shape,
        )

    def _multiply_ggml(self, out: Pointer, blocks: list[Pointer], x: Pointer, room: Pointer, **shape: Value) -> Value:
        """`room` gets a tile's records, then the `aside` of each matrix."""
        rows, cols, tail = shape["rows"], shape["cols"], TAIL_ROWS + self.target.lanes * self._row_size(shape["cols"])

        def matrices() -> Matrices:
            first = room + minimum(shape["tokens"], MAX_TOKENS) * self._token_size(cols)
            found, stop = [(body, first + i * tail) for i, body in enumerate(blocks)], self._panels(shape["row_end"])
            for body, aside in found:
                pad_last_panel.call(
                    self._pad, 0, stop, body=body, aside=aside, blocks=cols // self.format.block, rows=rows
                )
            return found

        def records(first: Value, length: Value) -> Pointer:
            items = constant(I64, 0), self._records(cols) * length
            if self.rounded and self._from_ggml:
                source = x + first * self._records(cols) * self.rounded.size
                from_ggml.call(self._from_ggml, *items, x=source, cols=cols, tokens=length, records=room)
            else:
                self._prepare_floats(*items, x + first * 4 * cols, cols, length, room)
            return room

        return self._multiply(out, self._mapped, matrices, records, **shape)

    def rows(self, out: Pointer, packed: Pointer, activations: Pointer, **shape: Value) -> Value:
        return self._multiply_packed(out, [packed], activations, **shape)

    def gate_up(self, out: Pointer, gate: Pointer, up: Pointer, activations: Pointer, **shape: Value) -> Value:
        return self._multiply_packed(out, [gate, up], activations, **shape)

    def rows_ggml(self, out: Pointer, blocks: Pointer, x: Pointer, scratch: Pointer, **shape: Value) -> Value:
        return self._multiply_ggml(out, [blocks], x, scratch, **shape)

    def gate_up_ggml(
        self, out: Pointer, gate: Pointer, up: Pointer, x: Pointer, scratch: Pointer, **shape: Value
    ) -> Value:
        return self._multiply_ggml(out, [gate, up], x, scratch, **shape)
