"""The microkernel for many tokens: a block of several panels is decoded to the stack, and meets a few tokens at a time.

Each load of activations then serves every panel, and the totals stay in registers for the whole block.
"""

from collections.abc import Iterator, Sequence
from itertools import batched, product

from lanewise.compiler import F32, I16, I32, U8, Array, Index, Pointer, Type, Value, constant, in_batches, loop
from lanewise.kernels.activations.records import RECORD_SIZE, SCALE
from lanewise.kernels.multiply.grouping import InPairs, Singly
from lanewise.kernels.multiply.sums import CHUNK, Summer, Sums

_BLOCK = 256
_VECTORS = CHUNK // 4  # of weights, in a chunk


def suits_tiles(summer: Summer) -> bool:
    """A file's rows must stream, a panel at a time. Moving signs takes more registers than a tile leaves."""
    target = summer.target
    moves_signs = summer.encoding.signed and target.signed_run == 1
    is_large = summer.format.activation_block == _BLOCK
    return target.tile is not None and is_large and not (summer.reader.layout.mapped or moves_signs)


class Tile:
    """Each panel's block has a slot. In the arrays, the slots of a vector lie together."""

    def __init__(self, summer: Summer) -> None:
        target, format = summer.target, summer.format
        assert target.tile
        self._summer, self._target, self._shape = summer, target, target.tile
        self._grouping = grouping = InPairs(target) if target.tile.in_pairs else Singly(target)
        self.panels, sub_blocks = target.tile.panels, _BLOCK // format.sub_block
        self._zero = constant(I32[grouping.size * target.lanes], 0)
        self._weights = Array(U8[grouping.size * target.width], self.panels * _BLOCK // 4 // grouping.size)
        self._scales = Array(self._zero.type, self.panels * sub_blocks)
        self._corrections = self._slots(I16, sub_blocks // 2 if summer.encoding.lowest else 0)
        self._mins = [self._slots(I16, sub_blocks // 2) for _ in format.floats[1:]]
        self._floats = self._slots(F32, len(format.floats))

    def _slots(self, element: Type, count: int) -> list[Array]:
        return [Array(self._target.vector(element), self.panels) for _ in range(count)]

    def _weights_of(self, chunk: Index) -> Array:
        return self._weights.after(chunk * (_VECTORS // self._grouping.size * self.panels))

    def decode(self, slot: Value) -> None:
        """The reader's open block."""
        summer, grouping = self._summer, self._grouping
        scale_pairs, *min_pairs = summer.reader.integers()
        for index, (pair, which) in enumerate(product(scale_pairs, range(2))):
            self._scales.after(slot)[index * self.panels] = grouping.spread(self._target.scale_operand(pair, which))
        _keep(self._corrections, slot, summer.corrections(scale_pairs))
        _keep(self._floats, slot, [part[0] for part in summer.reader.floats()])
        for arrays, pairs in zip(self._mins, min_pairs, strict=True):
            _keep(arrays, slot, pairs)
        for chunk, vectors in summer.decode():
            for index, together in enumerate(batched(vectors, grouping.size, strict=True)):
                self._weights_of(chunk).after(slot)[index * self.panels] = grouping.weights(together)

    def multiply(self, records: Pointer) -> Iterator[tuple[int, Sums]]:
        """Each slot, with its sums for each token."""
        summer, grouping = self._summer, self._grouping
        for tokens in in_batches(summer.count, self._shape.tokens):
            own = [records + token * RECORD_SIZE[_BLOCK] for token in tokens]
            groups = list(batched(own, grouping.size, strict=False))
            totals = [Array.of([self._zero] * self.panels) for _ in groups]
            for chunk in loop(_BLOCK // CHUNK):
                for first in range(0, _VECTORS, summer.encoding.run.vectors):
                    self._add_run(totals, groups, chunk, first)
            for index, slot in product(range(len(tokens)), range(self.panels)):
                group, member = divmod(index, grouping.size)
                yield slot, self._sums(tokens[index], own[index], slot, grouping.of_token(totals[group][slot], member))

    def _add_run(self, totals: list[Array], groups: Sequence[Sequence[Pointer]], chunk: Index, first: int) -> None:
        """Those of a chunk's vectors from `first` on whose products are added up before they are scaled."""
        summer, grouping, slots = self._summer, self._grouping, range(self.panels)
        partials = [[grouping.spread(summer.run_start(records[0], chunk, first))] * self.panels for records in groups]
        for index in range(first, first + summer.encoding.run.vectors, grouping.size):
            weights = [self._weights_of(chunk)[index // grouping.size * self.panels + slot] for slot in slots]
            for sums, records in zip(partials, groups, strict=True):
                activations = grouping.activations([record + chunk * CHUNK for record in records], index)
                sums[:] = [grouping.accumulate(sums[slot], weights[slot], activations) for slot in slots]
        in_a_chunk = CHUNK // summer.format.sub_block
        scales = self._scales.after((chunk * in_a_chunk + first * in_a_chunk // _VECTORS) * self.panels)
        for slot, (total, sums) in product(slots, zip(totals, partials, strict=True)):
            total[slot] = self._target.add_scaled(total[slot], sums[slot], scales[slot])

    def _sums(self, token: Index, record: Pointer, slot: int, total: Value) -> Sums:
        corrections = (each.reload(slot) for each in self._corrections)
        mins = ((each.reload(slot) for each in pairs) for pairs in self._mins)
        terms = self._summer.terms(total, record, corrections, mins)
        floats = [each.reload(slot) for each in self._floats]
        return Sums(token, terms, floats, self._target.broadcast(record + SCALE[_BLOCK], F32))


def _keep(arrays: list[Array], slot: Value, values: list[Value]) -> None:
    for array, value in zip(arrays, values, strict=True):
        array[slot] = value
