"""How a model's matrices are held: in which format and layout, and in what memory."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from lanewise.compiler import Target
from lanewise.engine.loading.filling import PLAIN_FLOATS, fill
from lanewise.engine.loading.layouts import Layouts, Planned, all_in, describe, fastest_within, total_size
from lanewise.files.mapping import MappedFile, mapped_file_of
from lanewise.files.stored import Stored
from lanewise.formats import FORMATS, Format
from lanewise.kernels.panels.layout import check_layout
from lanewise.ops.mapped import MappedPanels
from lanewise.ops.panels import Panels
from lanewise.ops.quantize import format_to_fit
from lanewise.runtime import fresh_pages, numa
from lanewise.runtime.arrays import use_small_pages

# A node's share of a matrix lies in two runs. In a shorter one, too many huge pages would also hold another node's.
_SHARE_FOR_HUGE_PAGES = 32 << 20


class Storage:
    """Matrices are planned, then arranged, then filled: so a model is checked before the slow part."""

    def __init__(self, target: Target, threads: int, layout: str | None) -> None:
        if layout is not None:
            check_layout(layout)
        self.target, self.threads, self._asked = target, threads, layout
        self.quantize: Format | None = None  # for the matrices that are stored as floats, but for routers and adapters
        self._planned: list[Planned] = []
        self._layouts: Layouts = {}
        self._still_read: set[MappedFile] = set()
        self.layout, self.nbytes, self.has_experts, self.maps_weights = "", 0, False, False

    def plan(self, tensor: Stored, role: str) -> list[Panels]:
        """The list is empty until `arrange` has run."""
        format = FORMATS[tensor.format]
        self.has_experts |= role == "experts"
        if self.quantize and tensor.format in PLAIN_FLOATS and role not in ("router", "adapter"):
            format = format_to_fit(self.quantize, tensor.shape[-1], role == "vocabulary") or format
        self._planned.append(planned := Planned(tensor, role, format, self.target))
        return planned.stack

    @property
    def is_in_files(self) -> bool:
        """Whether the planned matrices are, and not in a pickle."""
        return bool(_files_of(self._planned[:1]))

    @property
    def compact_bytes(self) -> int:
        return total_size(all_in("compact", self._planned))

    def arrange(self, room: int, room_to_expand: int) -> bool:
        """Gives each matrix its panels, in memory that is not yet touched. Returns whether any has moved.

        They lie in one block in the order of their use, which streams best.
        """
        asked, planned = self._asked, self._planned
        layouts = all_in(asked, planned) if asked else fastest_within(planned, room, room_to_expand)
        if layouts == self._layouts:
            return False
        self._layouts, self.maps_weights = layouts, "mapped" in layouts.values()
        self.layout = "expanded" if asked == "expanded" else describe(layouts)
        self._still_read = _files_of(each for each in planned if layouts[each] == "mapped")
        self.nbytes = total_size(layouts)
        for each in planned:
            each.stack.clear()
        memory = fresh_pages(self.nbytes)
        for each in sorted(planned, key=lambda each: layouts[each] == "mapped"):  # only packed panels keep alignment
            size = each.sizes[layouts[each]]
            self._place(each, memory[:size].reshape(len(each.tensor.parts), -1))
            memory = memory[size:]
        return True

    def _place(self, planned: Planned, memory: NDArray[np.uint8]) -> None:
        layout, nodes = self._layouts[planned], numa.node_count(self.threads)
        shape = planned.shape(layout)
        if layout == "mapped":
            planned.stack += (MappedPanels(*shape, *pair) for pair in zip(memory, planned.tensor.parts, strict=True))
            return
        planned.stack += (Panels(*shape, own) for own in memory)
        if nodes > 1 and memory.shape[1] < nodes * _SHARE_FOR_HUGE_PAGES:
            use_small_pages(memory)

    def fill(self) -> None:
        """And lets go of the files that are no longer needed."""
        fill(self._planned, self.threads)
        self._planned, self._layouts = [], {}
        self.check()

    def check(self) -> None:
        """Raises if a file that the matrices still read has changed."""
        for file in self._still_read:
            file.check()


def _files_of(matrices: Iterable[Planned]) -> set[MappedFile]:
    files = set()
    for tensor in (each.tensor for each in matrices):
        files |= {
            mapped_file_of(view) for view in (tensor.parts if isinstance(tensor.parts, list) else [tensor.origin])
        }
    return {file for file in files if file is not None}
