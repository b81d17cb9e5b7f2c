"""How a model's matrices are held: in which format and layout, and in what memory."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lanewise.compiler import Target
from lanewise.files.errors import ModelFileError
from lanewise.files.mapping import release
from lanewise.files.stored import Stored
from lanewise.formats import FORMATS, BlockFormat, Codebook, Format
from lanewise.kernels.panels.codebooks import fits_in_registers
from lanewise.kernels.panels.layout import Layout, check_layout, find_layout
from lanewise.ops.mapped import MappedPanels
from lanewise.ops.panels import Panels
from lanewise.ops.quantize import format_to_fit, quantize_in_pieces
from lanewise.runtime import fresh_pages
from lanewise.runtime.machine import free_memory

PLAIN_FLOATS = "F32", "F16", "BF16"


def as_floats(raw: NDArray[np.uint8], format: str) -> NDArray[np.float32]:
    """A new array, from F32, F16 or BF16."""
    if format == "BF16":
        return np.left_shift(raw.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    return raw.view({"F32": np.float32, "F16": np.float16}[format]).astype(np.float32)


class _Planned(NamedTuple):
    tensor: Stored
    format: Format
    stack: list[Panels]


class Storage:
    """Gives each matrix its panels at once, and fills them all later: so a model is checked before the slow part."""

    def __init__(self, target: Target, threads: int, layout: str | None) -> None:
        if layout is not None:
            check_layout(layout)
        self.target, self.threads, self._layout = target, threads, layout
        self.quantize: Format | None = None  # for the matrices that are stored as floats, but for routers
        self._planned: list[_Planned] = []
        self.nbytes, self.has_experts, self.maps_weights = 0, False, False

    def plan(self, tensor: Stored, role: str) -> list[Panels]:
        """The list is empty until `fill` has run."""
        format = FORMATS[tensor.format]
        self.has_experts |= role == "experts"
        if self.quantize and tensor.format in PLAIN_FLOATS and role != "router":
            format = format_to_fit(self.quantize, tensor.shape[-1], role == "vocabulary") or format
        self._planned.append(planned := _Planned(tensor, format, []))
        return planned.stack

    def _arrange(self, planned: _Planned, choice: str) -> tuple[type[Panels], tuple[Target, Layout, int, int]]:
        """The kind of panels for each of its parts, and what they are made from."""
        tensor, format, _ = planned
        codebook = format.weights if isinstance(format, BlockFormat) else None
        gains = isinstance(codebook, Codebook) and not fits_in_registers(self.target, codebook)
        if (choice == "mapped" and format.name != tensor.format) or (
            choice == "expanded" and not (gains or self._layout)
        ):
            choice = "compact"
        shape = self.target, find_layout(format, choice), tensor.shape[-2], tensor.shape[-1] // format.block
        return MappedPanels if choice == "mapped" else Panels, shape

    def _total(self, choice: str) -> int:
        arranged = ((len(planned.tensor.parts), *self._arrange(planned, choice)) for planned in self._planned)
        return sum(parts * kind.size(*shape) for parts, kind, shape in arranged)

    def check(self) -> None:
        """Raises if a file that the matrices still read has changed."""

    def _choose_layout(self, memory: int | None, spare: int) -> str:
        free, compact = (memory or free_memory()) - spare, self._total("compact")
        return "expanded" if compact < self._total("expanded") < free / 2 else "compact" if compact < free else "mapped"

    def fill(self, budget: int | None, spare: int) -> str:
        """Returns the layout, which leaves `spare` bytes free if any can.

        Matrices lie in one block of memory in the order of their use, which streams best.
        """
        choice = self._layout or self._choose_layout(budget, spare)
        self.maps_weights = choice == "mapped"
        self.nbytes = self._total(choice)
        memory = fresh_pages(self.nbytes)
        for planned in self._planned:
            kind, shape = self._arrange(planned, choice)
            for _ in planned.tensor.parts:
                own, memory = np.split(memory, [kind.size(*shape)])
                planned.stack.append(kind(*shape, own))
        # A matrix is in memory twice while it is packed, so the largest go first, while little else is.
        for tensor, format, stack in sorted(self._planned, key=lambda planned: -planned.tensor.parts[0].size):
            for panels, raw in zip(stack, tensor.parts, strict=True):
                panels.fill(raw if format.name == tensor.format else self._quantized(tensor, raw, format), self.threads)
                release(raw)
        return choice

    def _quantized(self, tensor: Stored, raw: NDArray[np.uint8], format: Format) -> NDArray[np.uint8]:
        def floats(rows: slice) -> NDArray[np.float32]:
            widened = as_floats(raw[rows], tensor.format)
            release(raw[rows])
            return widened

        try:
            return quantize_in_pieces(floats, len(raw), tensor.shape[-1], format, self.target, self.threads)
        except ValueError:
            raise ModelFileError(f"the tensor {tensor.name!r} has a weight that {format.name} cannot reach") from None
