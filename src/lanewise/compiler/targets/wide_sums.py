"""What the targets with a dot-product instruction have in common."""

from lanewise.compiler.targets.portable import Target
from lanewise.compiler.types import I32
from lanewise.compiler.values import Value


class WideSums(Target):
    """A run's sum is one int32 in each lane."""

    def scale_operand(self, pair: Value, which: int) -> Value:
        return pair.view(I32) << 16 - 16 * which >> 16

    def add_scaled(self, total: Value, partial: Value, scale: Value) -> Value:
        return total + partial * scale

    def add_unscaled(self, total: Value, partial: Value) -> Value:
        return total + partial
