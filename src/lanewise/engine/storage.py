"""How a model's matrices are held: in which format and layout, and in what memory."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lanewise.compiler import Target
from lanewise.files.errors import ModelFileError
from lanewise.files.mapping import release
from lanewise.files.stored import Stored
from lanewise.formats import FORMATS, BlockFormat, Codebook, Format
from lanewise.kernels.panels.codebooks import fits_in_registers
from lanewise.kernels.panels.layout import LAYOUTS, Layout, find_layout
from lanewise.ops.mapped import MappedPanels
from lanewise.ops.panels import Panels
from lanewise.ops.quantize import quantized_bytes
from lanewise.runtime import fresh_pages

_FLOATS_AT_ONCE = 1 << 20


def as_floats(raw: NDArray[np.uint8], format: str) -> NDArray[np.float32]:
    """A new array, from F32, F16 or BF16."""
    if format == "BF16":
        return np.left_shift(raw.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    return raw.view({"F32": np.float32, "F16": np.float16}[format]).astype(np.float32)


def free_memory() -> int:
    """The machine's, or a container's limit if that is less."""
    import psutil

    free = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError):  # no cgroup, or no limit
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


class Storage:
    """Gives each matrix its panels at once, and fills them all later: so a model is checked before the slow part."""

    def __init__(self, target: Target, threads: int, layout: str | None) -> None:
        if layout is not None and layout not in LAYOUTS:
            raise ValueError(f"unknown layout {layout!r}: the layouts are {', '.join(LAYOUTS)}")
        self.target, self.threads, self._layout = target, threads, layout
        self.quantize: Format | None = None  # for the matrices that are stored as floats
        self._planned: list[tuple[Stored, Format, list[Panels]]] = []
        self.nbytes = 0

    def plan(self, tensor: Stored, role: str) -> list[Panels]:
        """The list is empty until `fill` has run."""
        self._planned.append((tensor, self._format(tensor, role), []))
        return self._planned[-1][2]

    def _format(self, tensor: Stored, role: str) -> Format:
        """Routers stay as they are. The vocabulary's matrices lose most by few bits, so they get 8."""
        stored = FORMATS[tensor.format]
        if self.quantize is None or tensor.format not in ("F32", "F16", "BF16") or role == "router":
            return stored
        wishes = [FORMATS["Q8_0"]] if role == "vocabulary" else [self.quantize, FORMATS["Q8_0"]]
        return next((format for format in wishes if tensor.shape[-1] % format.block == 0), stored)

    def _kind(self, tensor: Stored, format: Format, choice: str) -> tuple[type[Panels], Layout]:
        if choice == "mapped" and format.name == tensor.format:
            return MappedPanels, find_layout(format, "mapped")
        codebook = format.weights if isinstance(format, BlockFormat) else None
        gains = isinstance(codebook, Codebook) and not fits_in_registers(self.target, codebook)
        expand = choice == "expanded" and (gains or self._layout is not None)
        return Panels, find_layout(format, "expanded" if expand else "compact")

    def _sizes(self, choice: str) -> Iterable[int]:
        """Of one part of each tensor."""
        for tensor, format, _ in self._planned:
            kind, layout = self._kind(tensor, format, choice)
            yield kind.size(self.target, layout, tensor.shape[-2], tensor.shape[-1] // format.block)

    def _total(self, choice: str) -> int:
        return sum(
            size * len(planned[0].parts) for size, planned in zip(self._sizes(choice), self._planned, strict=True)
        )

    def fill(self) -> str:
        """Returns the layout. Matrices lie in one block of memory in the order of their use, which streams best."""
        if (choice := self._layout) is None:
            free = free_memory()
            fits = "compact" if self._total("compact") < free else "mapped"
            choice = "expanded" if self._total("compact") < self._total("expanded") < free / 2 else fits
        self.nbytes = self._total(choice)
        memory = fresh_pages(self.nbytes)
        for size, (tensor, format, stack) in zip(self._sizes(choice), self._planned, strict=True):
            kind, layout = self._kind(tensor, format, choice)
            for _ in tensor.parts:
                stack.append(
                    kind(self.target, layout, tensor.shape[-2], tensor.shape[-1] // format.block, memory[:size])
                )
                memory = memory[size:]
        # A matrix is in memory twice while it is packed, so the largest go first, while little else is.
        for tensor, format, stack in sorted(self._planned, key=lambda planned: -planned[0].parts[0].size):
            for panels, raw in zip(stack, tensor.parts, strict=True):
                panels.fill(raw if format.name == tensor.format else self._quantized(tensor, raw, format), self.threads)
                release(raw)
        return choice

    def _quantized(self, tensor: Stored, raw: NDArray[np.uint8], format: Format) -> NDArray[np.uint8]:
        cols = tensor.shape[-1]
        result, step = (
            np.empty((len(raw), cols // format.block * format.block_bytes), np.uint8),
            _FLOATS_AT_ONCE // cols + 1,
        )
        for first in range(0, len(raw), step):
            try:
                floats = as_floats(raw[first : first + step], tensor.format)
                result[first : first + step] = quantized_bytes(floats, format, self.target, self.threads)
            except ValueError:
                problem = f"the tensor {tensor.name!r} has a weight that {format.name} cannot reach"
                raise ModelFileError(problem) from None
            release(raw[first : first + step])
        return result
