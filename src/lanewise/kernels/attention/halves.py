"""The float16 cache. Its sums are chains of FMAs."""

from collections.abc import Callable

from lanewise.compiler import F32, U16, Array, Pointer, Target, Value, pieces, scratch, select
from lanewise.kernels.attention.heads import PAGE, Heads
from lanewise.kernels.attention.softmax import RunningSoftmax, Sums
from lanewise.kernels.elementary import HALF_INFINITY, HALF_NAN, to_half
from lanewise.kernels.panels.transpose import transpose
from lanewise.kernels.rows import copy_row


def store_halves(target: Target, heads: Heads, key: Pointer, value: Pointer, part: Pointer, place: Value) -> None:
    """Attention gives masked positions a weight of zero, which would not hide a value that is not finite.

    So such a value is stored as zero, and its key as NaN, which reaches just the queries that see this position.
    """
    staged, values = Array(U16, heads.size), part + heads.keys_size + place * 2 * heads.padded_size
    for first, length in pieces(heads.size, target.lanes):
        k, v = (to_half((side + 4 * first).load(F32[length])) for side in (key, value))
        finite = ((k & 0x7FFF) < HALF_INFINITY) & ((v & 0x7FFF) < HALF_INFINITY)
        staged.after(first).start.store(select(finite, k, HALF_NAN).to(U16))
        if not heads.latent:
            (values + 2 * first).store(select(finite, v, 0).to(U16))
    for first, length in pieces(heads.size, 8):
        for offset in range(length):
            (part + 2 * (first * PAGE + place) + 2 * offset * PAGE).store(staged.after(first)[offset])


class HalfSoftmax(RunningSoftmax):
    sum_type = F32

    def values_of(self, part: Pointer) -> Pointer:
        """Latents are turned round on the stack. One that is not finite becomes zero there, as a value would."""
        heads = self.heads
        if not heads.latent:
            return super().values_of(part)
        values, latents = scratch(2 * PAGE * heads.latent), part + 2 * PAGE * (heads.size - heads.latent)
        for dimension, _ in pieces(heads.latent, 8):
            for place, _ in pieces(PAGE, 8):
                square = [(latents + 2 * ((dimension + i) * PAGE + place)).load(U16[8]) for i in range(8)]
                for i, line in enumerate(transpose(square)):
                    finite = select((line & 0x7FFF) < HALF_INFINITY, line, 0)
                    (values + 2 * ((place + i) * heads.latent + dimension)).store(finite)
        return values

    def _keep_query(self, index: Value, query: Pointer, out: Pointer) -> None:
        copy_row(self.heads.size, query, out)

    def _read(self, source: Pointer) -> Value:
        return self.target.widen_halves(source.load(U16[self.target.lanes]))

    def _multiply_add(self, cached: Value, factor: Value, total: Value) -> Value:
        return self.target.fma(cached, factor, total)

    def _weigh(self, first: Value, i: Value, part: Pointer, origin: Value) -> None:
        self._shrinks[i] = self._exponentiate(first + i, self._row(i), origin)

    def _new_outputs(self, outputs: list[Pointer], vectors: int, add_values: Callable[[Sums], Sums]) -> Sums:
        return add_values(self._shrunk(outputs, vectors))
