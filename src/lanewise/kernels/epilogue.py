"""What follows a product, done while its results are on the stack: a bias, a gate's activation, the residual."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from lanewise.compiler import F32, Kernel, Pointer, Target, Value, loop, minimum, scratch
from lanewise.kernels.elementary import clamped_swiglu, gelu, gelu_erf, relu, silu, tanh
from lanewise.kernels.multiply import MAX_TOKENS, Product
from lanewise.kernels.multiply.call import Output

_RESULTS = 8 * 16 * MAX_TOKENS  # that each product has room for: at least 8 panels


class Epilogue(NamedTuple):
    """`residual + scale * (activation(gate + bias) * (up + bias))`, where any part may be missing."""

    biased: bool = False
    activation: str | None = None
    residual: bool = False
    gated: bool = True  # or else an activation has no up

    @property
    def products(self) -> int:
        return 2 if self.activation and self.gated else 1

    def activate(self, target: Target, terms: Sequence[Value]) -> Value:
        if not self.activation:
            return terms[0]
        if self.activation == "clamped_swiglu":
            return clamped_swiglu(*terms)
        functions: dict[str, Callable[[Value], Value]] = {
            "silu": silu,
            "gelu": gelu,
            "gelu_erf": partial(gelu_erf, target),
            "relu2": lambda x: relu(x) * relu(x),
            "tanh": tanh,
        }
        result = functions[self.activation](terms[0])
        return result * terms[1] if self.gated else result


class Bias(NamedTuple):
    start: Pointer
    stride: Value  # from token to token: 0, unless it has an adapter's term

    def of(self, token: Value) -> Pointer:
        return self.start + token * self.stride


class Residual(NamedTuple):
    start: Pointer  # laid out as the output is
    scale: Value


def multiply_with_epilogue(
    target: Target,
    epilogue: Epilogue,
    products: Sequence[Product],
    panels: tuple[Value, Value],
    tokens: Value,
    output: Output,
    biases: Sequence[Bias] = (),
    residual: Residual | None = None,
) -> None:
    """It reads biases and the residual in whole vectors, so up to one past their ends."""
    begin, end = panels
    if not (epilogue.biased or epilogue.activation or epilogue.residual):
        products[0].run(begin, end, tokens, output)
        return
    vector, staged = target.vector(F32), [scratch(4 * _RESULTS) for _ in products]
    band = 8 * (_RESULTS // 8 // target.lanes // tokens)
    for index in loop((end - begin + band - 1) // band):
        first = begin + index * band
        stop = minimum(first + band, end)
        for product, place in zip(products, staged, strict=True):
            product.run(
                first, stop, tokens, Output(place, band * target.width, first * target.lanes, band * target.lanes)
            )
        for token in loop(tokens):
            for panel in loop(first, stop):
                column = panel * target.width
                terms = [(place + (token * band + panel - first) * target.width).load(vector) for place in staged]
                if epilogue.biased:
                    added = [(bias.of(token) + column).load(vector) for bias in biases]
                    terms = [term + bias for term, bias in zip(terms, added, strict=True)]
                result = epilogue.activate(target, terms)
                if epilogue.residual and residual:
                    result = (residual.start + token * output.stride + column).load(vector) + result * residual.scale
                output.store(token, panel, result)


@Kernel
def gated_product(
    target: Target,
    activation: str,
    *,
    begin: Value,
    end: Value,
    tokens: Value,
    out: Pointer,
    out_stride: Value,
    first_row: Value,
    rows: Value,
    rest: Pointer,
) -> None:
    """An item is a panel. `rest` has two `Product`s: the gate's, then the other."""
    products, output = [Product.load(rest, side) for side in range(2)], Output(out, out_stride, first_row, rows)
    multiply_with_epilogue(target, Epilogue(activation=activation), products, (begin, end), tokens, output)
