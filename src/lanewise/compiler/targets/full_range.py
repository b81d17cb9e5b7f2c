"""A target's twin for activations that may be -128. Ours never are, but those of ggml's Q8_K can be."""

from collections.abc import Callable, Sequence

from lanewise.compiler.targets.portable import Target
from lanewise.compiler.types import I8
from lanewise.compiler.values import Value, select


class _SignsToWeights:
    """Moves each activation's sign to its weight, which in a format of 256 is never -128."""

    accumulate: Callable[[Value, Value, Value], Value]

    def signed_operand(self, weights: Value) -> list[Value]:
        return [weights.view(I8)]

    def accumulate_signed(self, partial: Value, operand: Sequence[Value], signed: Value) -> Value:
        (weights,), negative = operand, signed < 0
        return self.accumulate(partial, select(negative, -signed, signed), select(negative, -weights, weights))


def with_full_range(target: Target) -> Target:
    bases = (_SignsToWeights, type(target)) if target.signed_run == 1 else (type(target),)
    twin: Target = type(f"FullRange{type(target).__name__}", bases, {"largest_activation": 128})()
    return twin
