"""Chooses each matrix's layout: the fastest that there is room for, starting with those that are read most."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod

from lanewise.compiler import Target
from lanewise.files.stored import Derived, Stored
from lanewise.formats import BlockFormat, Codebook, Format
from lanewise.kernels.panels.codebooks import fits_in_registers
from lanewise.kernels.panels.layout import LAYOUTS, Layout, find_layout
from lanewise.ops.mapped import MappedPanels
from lanewise.ops.panels import Panels


@dataclass(eq=False)
class Planned:
    """A matrix, or a stack of them."""

    tensor: Stored
    role: str
    format: Format  # in which it is held
    target: Target
    stack: list[Panels] = field(default_factory=list)

    @property
    def is_quantized(self) -> bool:
        """As it loads."""
        return self.format.name != self.tensor.format

    @property
    def is_mappable(self) -> bool:
        return not (self.is_quantized or isinstance(self.tensor.parts, Derived))

    @property
    def gains_from_expanding(self) -> bool:
        codebook = self.format.weights if isinstance(self.format, BlockFormat) else None
        return isinstance(codebook, Codebook) and not fits_in_registers(self.target, codebook)

    def shape(self, layout: str) -> tuple[Target, Layout, int, int]:
        """What each of its panels is made from."""
        *_, rows, cols = self.tensor.shape
        return self.target, find_layout(self.format, layout), rows, cols // self.format.block

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Its bytes in each layout that it can have."""
        kinds = {name: MappedPanels if name == "mapped" else Panels for name in LAYOUTS}
        if not self.is_mappable:
            del kinds["mapped"]
        return {name: len(self.tensor.parts) * kind.size(*self.shape(name)) for name, kind in kinds.items()}

    @property
    def smallest(self) -> str:
        return min(self.sizes, key=self.sizes.__getitem__)


Layouts = dict[Planned, str]


def total_size(layouts: Layouts) -> int:
    return sum(each.sizes[layout] for each, layout in layouts.items())


def all_in(layout: str, matrices: Sequence[Planned]) -> Layouts:
    return {each: layout if layout in each.sizes else "compact" for each in matrices}


def fastest_within(matrices: Sequence[Planned], room: int, room_to_expand: int) -> Layouts:
    """Or the smallest, if none fit."""
    layouts = {each: each.smallest for each in matrices}
    experts = [each for each in matrices if each.role == "experts"]
    embeddings = [each for each in matrices if each.role == "vocabulary"][:-1]  # unless they also give the logits
    embeddings += [each for each in matrices if each.role == "table"]
    hot = [each for each in matrices if each.role != "experts" and each not in embeddings]
    if all(_change(layouts, tier, "compact", room) for tier in (hot, embeddings, experts)):
        for tier in hot, experts, embeddings:
            if not _change(layouts, [each for each in tier if each.gains_from_expanding], "expanded", room_to_expand):
                break
    return layouts


def _change(layouts: Layouts, matrices: Sequence[Planned], wanted: str, room: int) -> bool:
    """Gives the layout to as many as fit. Returns whether all did."""
    left = max(room - total_size(layouts), 0)
    for each in matrices:
        if (growth := each.sizes[wanted] - each.sizes[layouts[each]]) <= left:
            layouts[each], left = wanted, left - growth
    return all(layouts[each] == wanted for each in matrices)


def describe(layouts: Layouts) -> str:
    """One word if every matrix that could gain by that layout has it, or else such as "60% compact + 40% mapped"."""
    used, weights = set(layouts.values()), Counter[str]()
    compact = [each for each, layout in layouts.items() if layout == "compact"]
    if used == {"compact", "expanded"} and not any(each.gains_from_expanding for each in compact):
        return "expanded"
    if used == {"compact", "mapped"} and not any(not each.is_mappable or each.smallest == "mapped" for each in compact):
        return "mapped"
    for each, layout in layouts.items():
        weights[layout] += prod(each.tensor.shape)
    return as_shares(weights)


def as_shares(counts: Counter[str]) -> str:
    """The only name, or such as "88.5% Q8_0 + 11.5% Q4_K"."""
    if len(counts) == 1:
        return next(iter(counts))
    return " + ".join(f"{100 * count / counts.total():.3g}% {name}" for name, count in counts.most_common())
