"""`Stack`: one matrix or a layer's experts, with a factor for each one's results."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lanewise.kernels.across import WIDTH
from lanewise.kernels.experts import Expert
from lanewise.ops.panels import Panels
from lanewise.runtime import as_words


@dataclass(frozen=True, eq=False)
class Stack:
    """Its matrices have one shape and format."""

    matrices: Sequence[Panels]
    scales: Sequence[float]
    biases: NDArray[np.float32] | None = None  # a row for each matrix, end to end, and then a vector to spare
    adapter: tuple[Stack, Stack] | None = None  # LoRA's A and B: their product with the input is added

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.matrices), self.matrices[0].rows, self.matrices[0].cols

    def with_biases(self, biases: NDArray[np.float32]) -> Stack:
        return replace(self, biases=np.pad(biases.ravel(), (0, WIDTH)))

    @property
    def adds(self) -> bool:
        """Whether its products have a term added."""
        return self.biases is not None or self.adapter is not None

    @cached_property
    def key(self) -> tuple[int, bytes]:
        """Names it in a cache of plans, without keeping it alive."""
        return self.matrices[0].serial, np.array(self.scales).tobytes()

    @property
    def table(self) -> NDArray[np.int64]:
        """An `Expert` for each matrix, for kernels."""
        pairs = zip(self.matrices, self.scales, strict=True)
        return as_words(word for w, scale in pairs for word in Expert.words(body=w.body, aside=w.aside, scale=scale))
