"""One stored matrix in another format, a slab of rows at a time."""

from collections.abc import Iterator

import numpy as np

from lanewise.engine.loading.filling import PLAIN_FLOATS, as_floats
from lanewise.files.errors import ModelFileError
from lanewise.files.mapping import read
from lanewise.files.stored import Stored
from lanewise.formats import FORMATS
from lanewise.kernels.quantize import QUANTIZABLE
from lanewise.ops.quantize import quantized_bytes
from lanewise.quantizer.machine import Bytes, Floats, Machine
from lanewise.quantizer.rounding.feedback import Feedback
from lanewise.quantizer.rounding.objective import Objective

_WEIGHTS_IN_A_SLAB = 1 << 24

type Guide = Objective | Floats | None  # for error feedback; or each column's importance; or neither


def slabs(tensor: Stored, part: int, format: str, guide: Guide, machine: Machine) -> Iterator[Bytes]:
    """The bytes of one of a tensor's matrices."""
    stored, count = tensor.parts[part], _WEIGHTS_IN_A_SLAB // max(tensor.shape[-1], 1) or 1
    for first in range(0, len(stored), count):
        rows = slice(first, first + count)
        if format == tensor.format:
            yield read(stored[rows])
            continue
        weights = floats_of(stored[rows], tensor.format, machine)
        try:
            yield _rounded(weights, format, guide, machine)
        except ValueError:
            what = "a weight, or an input," if isinstance(guide, Objective) else "a weight"
            raise ModelFileError(f"the tensor {tensor.name!r} has {what} that is not finite or is vast") from None


def rounded(tensor: Stored, part: int, format: str, guide: Guide, machine: Machine) -> Bytes:
    return np.concatenate([*slabs(tensor, part, format, guide, machine)])


def floats_of(raw: Bytes, format: str, machine: Machine) -> Floats:
    return as_floats(raw, format) if format in PLAIN_FLOATS else machine.matrix(read(raw), format).dequantize()


def size_in(format: str, weights: int) -> int:
    return weights // FORMATS[format].block * FORMATS[format].block_bytes


def bits_of(format: str) -> float:
    """For a weight."""
    return 8 * FORMATS[format].block_bytes / FORMATS[format].block


def _rounded(weights: Floats, format: str, guide: Guide, machine: Machine) -> Bytes:
    if format in PLAIN_FLOATS:
        return _narrowed(weights, format)
    found = QUANTIZABLE[format]
    if isinstance(guide, Objective):
        return Feedback(weights, guide.pull(weights), guide.factored(found.block), found, machine).run()
    return quantized_bytes(weights, found, *machine, guide)


def _narrowed(weights: Floats, format: str) -> Bytes:
    import gguf

    with np.errstate(over="ignore"):
        raw: Bytes = gguf.quantize(weights, gguf.GGMLQuantizationType[format]).view(np.uint8)
    if not np.isfinite(as_floats(raw, format)).all():
        raise ValueError(f"a weight is out of {format}'s range")
    return raw
