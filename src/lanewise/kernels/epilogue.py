"""What follows a product, done while its results are on the stack: a bias, a gate's activation, the residual."""

from collections.abc import Sequence
from typing import NamedTuple

from lanewise.compiler import F32, Kernel, Pointer, Target, Value, loop, minimum, scratch
from lanewise.kernels.elementary import ACTIVATIONS
from lanewise.kernels.multiply import MAX_TOKENS, Product
from lanewise.kernels.multiply.call import Output

_RESULTS = 8 * 16 * MAX_TOKENS  # that each product has room for: at least 8 panels


class Epilogue(NamedTuple):
    """`residual + scale * (activation(gate + bias) * (up + bias))`, or with one product for the inner bracket."""

    biased: bool = False
    activation: str | None = None
    residual: bool = False

    @property
    def products(self) -> int:
        return 2 if self.activation else 1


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
    biases: Sequence[Pointer] = (),
    residual: Residual | None = None,
) -> None:
    """It reads biases and the residual in whole vectors, so up to one past their ends."""
    begin, end = panels
    if epilogue == Epilogue():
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
                    terms = [term + (bias + column).load(vector) for term, bias in zip(terms, biases, strict=True)]
                result = ACTIVATIONS[epilogue.activation](terms[0]) * terms[1] if epilogue.activation else terms[0]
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
