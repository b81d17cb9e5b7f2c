"""How far each precision moves a real layer's outputs. The exact regime says nothing about that."""

from collections.abc import Iterator
from typing import NamedTuple

from lanewise.files.gguf import open_gguf
from lanewise.formats import FORMATS
from lanewise.gates import oracle
from lanewise.gates.weights import SAMPLE, Weights
from lanewise.ops.linear import linear
from lanewise.ops.precisions import precisions_of

FIXED_LIMIT = 0.02
INT8_OVER_GGML = 1.02


class Fidelity(NamedTuple):
    tensor: str
    errors: dict[str, float]  # relative L2 from float64, for each precision and for "ggml"

    @property
    def holds(self) -> bool:
        return (
            self.errors.get("fixed", 0) <= FIXED_LIMIT and self.errors["int8"] <= INT8_OVER_GGML * self.errors["ggml"]
        )


def measure(format: str) -> Iterator[Fidelity]:
    """Nothing, for a format that the sample lacks."""
    with open_gguf(SAMPLE) as sample:
        for part, source in ("gate", "gate"), ("up", "gate"), ("down", "down"):
            if (name := f"{format}.{part}") in sample.tensors:
                x, w = sample.array(f"input.{source}"), sample.matrix(name)
                results = {precision: linear(x, w, precision=precision) for precision in precisions_of(FORMATS[format])}
                results["ggml"] = sample.array(f"ggml.{name}")
                exact = oracle.linear(x, Weights(sample.raw(name), format), "float")
                yield Fidelity(name, {key: oracle.relative_error(result, exact) for key, result in results.items()})
