"""Index arithmetic for runs of consecutive numbers laid end to end."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxtraj._base.lazy import cached_property

# Up to this many numbers get a direct table, which is ten times quicker than a search.
_MAX_TABLE = 1 << 24


def starts_of(counts: Any) -> np.ndarray:
    counts = np.asarray(counts, np.int64)
    return np.cumsum(counts) - counts


def expand(starts: np.ndarray, counts: np.ndarray, stride: int = 1) -> np.ndarray:
    """`start, start + stride, ...` for each run, joined."""
    within = np.arange(counts.sum()) * stride
    return within + np.repeat(starts - starts_of(counts) * stride, counts)


def equal_runs(values: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """`(value, start, stop)` for each run of equal neighbours."""
    if not len(values):
        return iter(())
    edges = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist()]
    return zip(values[edges].tolist(), edges, [*edges[1:], len(values)])


class Segments:
    """Finds which run a number falls in."""

    def __init__(self, counts: np.ndarray) -> None:
        self.counts = counts
        self.ends = np.cumsum(counts, dtype=np.int64)
        self.total = int(counts.sum())

    def __reduce__(self) -> tuple[Any, ...]:
        return Segments, (self.counts,)

    @cached_property
    def _table(self) -> np.ndarray:
        numbers = np.arange(len(self.counts), dtype=np.min_scalar_type(len(self.counts)))
        return np.repeat(numbers, self.counts)

    def find(self, numbers: np.ndarray) -> np.ndarray:
        if self.total > _MAX_TABLE:
            return np.searchsorted(self.ends, numbers, side="right")
        return self._table.take(numbers).astype(np.intp)
