"""Comparing checksums that cover a whole stored array, once a column has read it through."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxtraj._arrays.stored import Checksum, StoredArray

# While loading, an array is verified if it is this small, or if this share of it is used. A few
# episodes of a vast array are not worth a pass over all of it.
_SMALL_BYTES, _MOST = 16 << 20, 0.5
_WHOLE = 1 - 1e-9


class Run(NamedTuple):
    """Episodes that lie in one stored array, and their `rows` in the column."""

    checksum: Checksum
    episodes: range
    rows: range


def runs_to_verify(
    arrays: Sequence[StoredArray],
    numbers: np.ndarray,
    starts: np.ndarray,
    rows: range,
    is_loading: bool,
) -> Iterator[Run]:
    """The runs of a column's `rows` whose checksums they cover, or when loading, cover enough of.

    `numbers` and `starts` give each episode's array, and its first row in the column.
    """
    first, last = (starts.searchsorted([rows[0], rows[-1]], side="right") - 1).tolist()
    changes = np.flatnonzero(numbers[first + 1 : last + 1] != numbers[first:last])
    edges = [first, *(changes + first + 1).tolist(), last + 1]
    shares: dict[Checksum, float] = collections.defaultdict(float)
    runs = []
    for number, begin, end in zip(numbers[edges[:-1]].tolist(), edges, edges[1:]):
        if (covered := arrays[number].checksum()) is not None:
            own = range(max(rows[0], starts[begin]), rows.stop if end > last else starts[end])
            shares[covered.checksum] += covered.share * len(own) / arrays[number].shape[0]
            runs.append(Run(covered.checksum, range(begin, end), own))
    for run in runs:
        share = shares[run.checksum]
        if share > _WHOLE or (is_loading and (share >= _MOST or run.checksum.size <= _SMALL_BYTES)):
            yield run
