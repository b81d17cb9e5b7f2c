"""Renumbers a codebook so that four of an entry's twelve bits follow from its index with next to no table.

Those four bits are the entry's *head*: the top two bits of its last two levels. Walker's alias method deals the entries
into 16 buckets of 16, so that a bucket has at most two heads. An entry's new index is its place in its bucket, then
the bucket: so its head takes a comparison and three 16-byte tables. The other eight bits take one table, not two.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

HEAD_BITS = 0x66  # of the second vector of nibbles


class Alias(NamedTuple):
    entries: NDArray[np.intp]  # the file's index for each new one
    early: list[int]  # each bucket's first head
    late: list[int]  # its second
    last_early: list[int]  # the largest new index that has its first head


def deal(heads: NDArray[np.uint8]) -> Alias:
    piles = [np.flatnonzero(heads == head).tolist() for head in np.unique(heads)]
    assert len(heads) == 256 and len(piles) <= 16, "the alias method needs as many buckets as heads"
    buckets, counts = [], []
    for _ in range(16):
        # The smallest pile is used up, unless all are large enough to fill a bucket. The largest tops it up.
        piles = sorted(filter(None, piles), key=len)
        early, piles[0] = piles[0][:16], piles[0][16:]
        late, piles[-1] = piles[-1][: 16 - len(early)], piles[-1][16 - len(early) :]
        buckets.append(early + late)
        counts.append(len(early))
    entries = np.array(buckets).T.ravel()
    alias = Alias(entries, heads[entries[:16]].tolist(), heads[entries[-16:]].tolist(), [16 * n - 1 for n in counts])

    index, bucket = np.arange(256), np.arange(256) % 16
    found = np.where(
        index <= np.take(alias.last_early, bucket), np.take(alias.early, bucket), np.take(alias.late, bucket)
    )
    assert sorted(entries) == list(index) and np.array_equal(found, heads[entries]), "the buckets lose an entry"
    return alias
