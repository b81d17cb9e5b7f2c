"""The operations that kernels ask of a target, each in a form that any CPU runs.

This is the `portable` target, and the base of the others, which replace what they have better instructions for.
Every vector has one 32-bit lane per weight row.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import ClassVar, NamedTuple

from lanewise.compiler import cpu
from lanewise.compiler.llvm import Machine
from lanewise.compiler.memory import Pointer
from lanewise.compiler.targets.schedule import Schedule
from lanewise.compiler.types import F32, F64, I8, I16, I32, I64, U8, U16, U32, Type
from lanewise.compiler.values import Index, Value, add_neighbours, coerce, constant, intrinsic, select


class Run(NamedTuple):
    """Weight vectors whose products are added up before they are scaled.

    With a `bias`, each weight is its value plus that bias, and the sum starts from a number that cancels it.
    """

    vectors: int
    bias: int = 0


class Target:
    name = "portable"
    architecture: str | None = None  # any
    features: tuple[str, ...] = ()
    tuning: tuple[str, ...] = ()
    lanes = 8  # rows in a panel
    schedule = Schedule()
    largest_activation = 127  # in magnitude
    # By the length of a block of activations. A true sum is at most vectors * 2 * bias * 127 = 32,512: it fits int16.
    centred_runs: ClassVar[Mapping[int, tuple[Run, ...]]] = {256: (Run(4, 32), Run(2, 64)), 32: ()}
    signed_run = 1  # vectors that `accumulate_signed` can add up: two products of -128 and 127 just fit an int16
    gathers = False

    def __repr__(self) -> str:
        return f"{type(self).__module__}.{type(self).__qualname__}"

    @cached_property
    def machine(self) -> Machine:
        return Machine(cpu.triple(self.architecture), self.features, self.tuning)

    @property
    def is_x86(self) -> bool:
        return self.machine.triple.startswith("x86_64")

    @property
    def missing_features(self) -> list[str]:
        return [feature for feature in self.features if feature not in cpu.usable_features()]

    @property
    def has_fma(self) -> bool:
        return "fma" in self.features or not self.is_x86

    def require_usable(self) -> None:
        if self.missing_features:
            raise ValueError(f"this CPU cannot run the target {self.name}: it lacks {', '.join(self.missing_features)}")

    @property
    def width(self) -> int:
        """Bytes in a vector."""
        return 4 * self.lanes

    def vector(self, element: Type) -> Type:
        return element[8 * self.width // element.bits]

    def broadcast(self, source: Pointer, element: Type) -> Value:
        """The 32 bits at `source` in every lane, cut into elements."""
        return source.load(I32).splat(self.lanes).view(element)

    # Bits

    def bit_field(self, vector: Value, shift: Index, bits: int) -> Value:
        """Bits `shift` to `shift + bits` of each element."""
        # Few CPUs shift bytes, so shift whole lanes: the mask removes what crosses over.
        count = shift.to(U32) if isinstance(shift, Value) else shift
        return (vector.view(U32) >> count).view(vector.type) & (1 << bits) - 1

    def mirror_masks(self, vector: Value, bit: int) -> Value:
        """Bytes in which each nibble is 7 where its own `bit` was set, and otherwise 8."""
        return 0x88 - ((vector.view(U32) >> bit).view(U8) & 0x11)

    def high_halves(self, words: Value) -> Value:
        """Each 16 bits as the top of a lane."""
        return words.to(U32) << 16

    def translate(self, vector: Value, shift: int, mapping: Mapping[int, int]) -> Value:
        """`mapping[nibble]` for the nibble at `shift` in each byte. The keys are consecutive."""
        codes, keys = self.bit_field(vector, shift, 4), sorted(mapping)
        rises = {key: mapping[key] - mapping[before] for before, key in pairwise(keys)}
        ((slope, _),) = Counter(rises.values()).most_common(1)
        slope = slope if 0 <= slope * keys[-1] < 256 else 0  # or a product would carry into the next byte
        result = (codes.view(U16) * slope).view(U8) + (mapping[keys[0]] - slope * keys[0]) % 256
        for key, rise in rises.items():
            if rise != slope:
                result += select(codes.view(I8) >= key, constant(codes.type, (rise - slope) % 256), 0)
        return result

    def look_up(self, table: Sequence[int], indices: Sequence[Sequence[Value]]) -> list[Value]:
        """The table's byte at each index. A vector of indices is their low bytes, then a mask for each further bit."""
        raise NotImplementedError(f"{self.name} keeps no table in registers")

    def gather(self, table: Pointer, indices: Value) -> Value:
        """The table's 32-bit entry at each lane's index."""
        raise NotImplementedError(f"{self.name} has no gather")

    # Integer products

    def multiply_bytes(self, unsigned: Value, signed: Value) -> Value:
        """Each pair's sum of products, as int16. The caller makes sure that it fits."""
        left, right = unsigned.view(I16), signed.view(I16)
        return (left & 0xFF) * (right << 8 >> 8) + (left.view(U16) >> 8).view(I16) * (right >> 8)

    def multiply_words(self, total: Value, left: Value, right: Value) -> Value:
        """`total` plus each lane's two products of int16."""
        return total + add_neighbours(left.view(I16).to(I32) * right.view(I16).to(I32))

    def multiply_low_halves(self, left: Value, right: Value) -> Value:
        """In each 64 bits, the product of the int32 in their low halves."""
        return (left << 32 >> 32) * (right << 32 >> 32)

    def activations(self, source: Pointer, index: int) -> Value:
        """The four bytes that meet the weight vector with this index, in every lane."""
        return self.broadcast(source + 4 * index, I8)

    # A run's sum is `partial`: here, two int16 in each lane.

    def longest_run(self, top: int) -> int:
        """For unsigned weights up to `top`: each vector adds at most 2 * top * 128 to an int16, either way."""
        return 32767 // (2 * top * 128)

    def run_starts(self, pair_sums: Value, bias: int) -> Value:
        """Each run's first `partial`, from the sums of the activations that meet its two int16."""
        return pair_sums * -bias

    def accumulate(self, partial: Value, unsigned: Value, signed: Value) -> Value:
        return (partial.view(I16) + self.multiply_bytes(unsigned, signed)).view(I32)

    def accumulate_pairs(self, partial: Value, weights: Value, activations: Value) -> Value:
        """In each 128 bits, the four sums of two rows of eight signed bytes with two tokens'."""
        raise NotImplementedError(f"{self.name} has no product of matrices")

    def signed_operand(self, weights: Value) -> list[Value]:
        """Signed bytes, in the form in which `accumulate_signed` takes them."""
        return [weights.view(I16) << 8 >> 8, weights.view(I16) >> 8]

    def accumulate_signed(self, partial: Value, operand: Sequence[Value], signed: Value) -> Value:
        (even, odd), right = operand, signed.view(I16)
        return (partial.view(I16) + even * (right << 8 >> 8) + odd * (right >> 8)).view(I32)

    def scale_operand(self, pair: Value, which: int) -> Value:
        """One of each lane's two int16, in the form in which `add_scaled` takes its scale."""
        return pair.view(I16).shuffle(i - i % 2 + which for i in range(2 * self.lanes)).view(I32)

    def add_scaled(self, total: Value, partial: Value, scale: Value) -> Value:
        return self.multiply_words(total, partial, scale)

    def add_unscaled(self, total: Value, partial: Value) -> Value:
        return self.multiply_words(total, partial, constant(self.vector(I16), 1))

    # Floats. LLVM would call the C library for these on a CPU that lacks them.

    def widen_halves(self, halves: Value) -> Value:
        """float32 from the bits of float16."""
        bits = halves.to(U32).view(I32)
        magnitude = bits & 0x7FFF
        normal = (magnitude << 13) + (127 - 15 << 23)
        normal = select(magnitude >= 0x7C00, normal | 0x7F800000, normal)
        subnormal = (magnitude.to(F32) * 2.0**-24).view(I32)
        return (select(magnitude < 0x400, subnormal, normal) | (bits ^ magnitude) << 16).view(F32)

    def add_exact_product(self, left: Value, right: Value, addend: Value) -> Value:
        """`fma`, where the product needs no rounding."""
        return self.fma(left, right, addend) if self.has_fma else left * right + addend

    def fma(self, left: Value, right: Value, addend: Value) -> Value:
        """`left * right + addend` in float32, rounded once."""
        if self.has_fma:
            return intrinsic(f"fma.{addend.type.suffix}", addend.type, left, coerce(left.type, right), addend)
        product, other = left.to(F64) * right.to(F64), addend.to(F64)  # exact: 48 bits
        total = product + other
        part = total - product
        error = (product - (total - part)) + (other - part)  # Knuth's two-sum: exactly what the addition lost
        # Rounding to odd keeps the fact that something was lost, so that narrowing does not round twice.
        inexact = ((error < 0) | (error > 0)).to(I64)
        rounded_away = ((total.view(I64) ^ error.view(I64)) >> 63) & inexact
        return (total.view(I64) - rounded_away | inexact).view(F64).to(F32)
