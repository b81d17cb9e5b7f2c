"""The microkernel for many tokens: a stretch of several panels is decoded to the stack, and meets a few tokens at once.

Each load of activations then serves every panel, and the totals stay in registers for the whole stretch.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from itertools import batched, product

from lanewise.compiler import F32, I16, U8, Array, Index, Pointer, Type, Value, in_batches, loop
from lanewise.kernels.activations.records import RECORD_SIZE
from lanewise.kernels.multiply.dots import CHUNK, VECTORS, PairedDot, SubBlock, Weights
from lanewise.kernels.multiply.sums import Summer

STRETCH = 256  # columns, whose records for 64 tokens fit in 32 KiB

type Groups = Sequence[Sequence[Index]]  # of tokens that one dot instruction takes


class Tile(ABC):
    """Each panel has a slot. In the arrays, the slots of a vector lie together."""

    def __init__(self, summer: Summer) -> None:
        target, format = summer.target, summer.format
        self._summer, self._target, self._format = summer, target, format
        self.panels, self._tokens, in_pairs = target.schedule.tiles[format.activation_block]
        self._dot = PairedDot(target, format, is_looped=True) if in_pairs else summer.dot
        self._slots, self._parts = range(self.panels), CHUNK // format.sub_block  # a part is a sub-block of a chunk
        self._weights = Array(U8[self._dot.size * target.width], self.panels * STRETCH // 4 // self._dot.size)

    def decode(self, slot: Value, block: Value) -> None:
        """The reader's open block, which has this number in the stretch."""
        self._keep_scales(slot, block)
        first_chunk = block * (self._format.block // CHUNK) if self._format.block < STRETCH else 0
        for chunk, vectors in self._summer.decode():
            for index, together in enumerate(batched(vectors, self._dot.size, strict=True)):
                self._weights_of(first_chunk + chunk).after(slot)[index * self.panels] = self._dot.join(together)

    def multiply(self, records: Pointer, blocks: Value, results: Array) -> None:
        """Adds the products of so many blocks to `results`, which has every token's for each slot in turn."""
        by_slot = [results.after(slot * self._summer.count) for slot in self._slots]
        for tokens in in_batches(self._summer.count, self._tokens):
            self._multiply_batch(list(batched(tokens, self._dot.size, strict=False)), records, blocks, by_slot)

    @abstractmethod
    def _keep_scales(self, slot: Value, block: Value) -> None:
        """Those of the reader's open block."""

    @abstractmethod
    def _multiply_batch(self, groups: Groups, records: Pointer, blocks: Value, results: list[Array]) -> None:
        """`results` has an array for each slot."""

    def _records(self, groups: Groups, first: Pointer) -> list[list[Pointer]]:
        size = RECORD_SIZE[self._format.activation_block]
        return [[first + token * size for token in tokens] for tokens in groups]

    def _for_sub_blocks(self, element: Type) -> Array:
        """Room for a vector, as wide as a sum, for each sub-block of the stretch."""
        return Array(element[self._dot.zero.type.length], self.panels * STRETCH // self._format.sub_block)

    def _weights_of(self, chunk: Index) -> Array:
        return self._weights.after(chunk * (VECTORS // self._dot.size * self.panels))

    def _operands(self, chunk: Index, part: int, slot: int) -> list[Weights]:
        weights, count = self._weights_of(chunk), VECTORS // self._parts // self._dot.size

        def load(index: int) -> Sequence[Value]:
            return self._dot.prepare(weights[index * self.panels + slot])()

        return [partial(load, index) for index in range(part * count, (part + 1) * count)]


class LargeBlockTile(Tile):
    """A stretch is one block, and its integer totals stay in registers."""

    def __init__(self, summer: Summer) -> None:
        super().__init__(summer)
        pairs = STRETCH // self._format.sub_block // 2
        self._scales = self._for_sub_blocks(self._dot.zero.type.element)
        self._corrections = self._arrays(I16, pairs if summer.encoding.lowest else 0)
        self._mins = [self._arrays(I16, pairs) for _ in self._format.floats[1:]]
        self._floats = self._arrays(F32, len(self._format.floats))

    def _arrays(self, element: Type, count: int) -> list[Array]:
        return [Array(self._target.vector(element), self.panels) for _ in range(count)]

    def _keep_scales(self, slot: Value, block: Value) -> None:
        summer = self._summer
        scale_pairs, *min_pairs = summer.reader.integers()
        for index, (pair, which) in enumerate(product(scale_pairs, range(2))):
            self._scales.after(slot)[index * self.panels] = self._dot.spread(self._target.scale_operand(pair, which))
        _keep(self._corrections, slot, summer.corrections(scale_pairs))
        _keep(self._floats, slot, [part[0] for part in summer.reader.floats()])
        for arrays, pairs in zip(self._mins, min_pairs, strict=True):
            _keep(arrays, slot, pairs)

    def _multiply_batch(self, groups: Groups, records: Pointer, blocks: Value, results: list[Array]) -> None:
        dot, own = self._dot, self._records(groups, records)
        kept = [Array.of([dot.zero] * self.panels) for _ in groups]
        for chunk in loop(STRETCH // CHUNK):
            totals = [[array[slot] for slot in self._slots] for array in kept]
            for part in range(self._parts):
                scales = self._scales.after((chunk * self._parts + part) * self.panels)
                panels = [SubBlock(self._operands(chunk, part, slot), scales[slot]) for slot in self._slots]
                totals = dot.add(totals, own, chunk, part, panels)
            for (array, sums), slot in product(zip(kept, totals, strict=True), self._slots):
                array[slot] = sums[slot]
        for tokens, its_records, array in zip(groups, own, kept, strict=True):
            for (member, token), slot in product(enumerate(tokens), self._slots):
                total = dot.of_token(array[slot], member)
                corrections = (each.reload(slot) for each in self._corrections)
                mins = ((each.reload(slot) for each in pairs) for pairs in self._mins)
                floats = (each.reload(slot) for each in self._floats)
                finished = self._summer.large_sums(its_records[member], total, corrections, mins, floats)
                results[slot][token] = finished.added_to(self._target, results[slot][token])


class SmallBlockTile(Tile):
    """Each sub-block has float scales of its own, so it is the results that stay in registers."""

    def __init__(self, summer: Summer) -> None:
        super().__init__(summer)
        self._floats = [self._for_sub_blocks(F32) for _ in self._format.floats]

    def _keep_scales(self, slot: Value, block: Value) -> None:
        floats, count = self._summer.reader.floats(), self._format.block // self._format.sub_block
        for index in range(count):
            own = [self._dot.spread(part[index * len(part) // count]) for part in floats]
            _keep(self._floats, (block * count + index) * self.panels + slot, own)

    def _multiply_batch(self, groups: Groups, records: Pointer, blocks: Value, results: list[Array]) -> None:
        summer, dot = self._summer, self._dot
        kept = [Array.of([dot.of_group([own[token] for token in tokens]) for own in results]) for tokens in groups]
        for chunk in loop(blocks * (self._format.block // CHUNK)):
            own = self._records(groups, records + chunk * summer.count * RECORD_SIZE[CHUNK])
            for part in range(self._parts):
                panels = [SubBlock(self._operands(chunk, part, slot)) for slot in self._slots]
                totals = dot.add([[dot.zero] * self.panels for _ in groups], own, 0, part, panels)
                scales = [each.after((chunk * self._parts + part) * self.panels) for each in self._floats]
                for slot, (group, array) in product(self._slots, enumerate(kept)):
                    sums = summer.small_sums(dot, own[group], totals[group][slot], part, [d[slot] for d in scales])
                    array[slot] = sums.added_to(self._target, array[slot])
        for tokens, array in zip(groups, kept, strict=True):
            for (member, token), slot in product(enumerate(tokens), self._slots):
                results[slot][token] = dot.of_token(array[slot], member)


def _keep(arrays: list[Array], slot: Value, values: list[Value]) -> None:
    for array, value in zip(arrays, values, strict=True):
        array[slot] = value


def choose_tile(summer: Summer) -> Tile | None:
    """A file's rows must stream, a panel at a time. Moving signs takes more registers than a tile leaves."""
    target, block = summer.target, summer.format.activation_block
    moves_signs = summer.encoding.signed and target.signed_run == 1
    if block not in target.schedule.tiles or summer.reader.layout.mapped or moves_signs:
        return None
    return LargeBlockTile(summer) if block == STRETCH else SmallBlockTile(summer)
