"""Index arithmetic for runs of consecutive numbers laid end to end."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxtraj._base.lazy import cached_property

# Up to this many numbers get a direct table, which is ten times quicker than a search.
_MAX_TABLE = 1 << 24
_BLOCK_BYTES = 1 << 25
# Reading a row takes this much for its index, however small it is.
LEAST_ROW_BYTES = 64


def starts_of(counts: Any) -> np.ndarray:
    counts = np.asarray(counts, np.int64)
    return np.cumsum(counts) - counts


def expand(starts: np.ndarray, counts: np.ndarray, stride: int = 1) -> np.ndarray:
    """`start, start + stride, ...` for each run, joined."""
    within = np.arange(counts.sum()) * stride
    return within + np.repeat(starts - starts_of(counts) * stride, counts)


def in_blocks(lengths: np.ndarray, row_bytes: int) -> list[np.ndarray]:
    """The numbers of these runs of rows, in groups that are small enough to be read at once."""
    blocks = np.cumsum(lengths) * max(row_bytes, LEAST_ROW_BYTES) // _BLOCK_BYTES
    return [np.arange(start, stop) for _, start, stop in equal_runs(blocks)]


def equal_runs(values: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """`(value, start, stop)` for each run of equal neighbours."""
    if not len(values):
        return iter(())
    edges = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist()]
    return zip(values[edges].tolist(), edges, [*edges[1:], len(values)])


def adjacent_runs(
    step: int, sources: np.ndarray, targets: np.ndarray, apart: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The begins and ends of the runs that can be copied in one piece.

    In a run, both `sources` and `targets` go up by `step`, and `apart` stays the same.
    """
    breaks = (np.diff(sources) != step) | (np.diff(targets) != step)
    if apart is not None:
        breaks |= apart[1:] != apart[:-1]
    edges = np.concatenate([[0], np.flatnonzero(breaks) + 1, [len(sources)]])
    return edges[:-1], edges[1:]


class Segments:
    """Finds which run a number falls in."""

    def __init__(self, counts: np.ndarray) -> None:
        self.counts = counts
        self.total = int(counts.sum())

    def __reduce__(self) -> tuple[Any, ...]:
        return Segments, (self.counts,)

    @cached_property
    def starts(self) -> np.ndarray:
        return starts_of(self.counts)

    @cached_property
    def ends(self) -> np.ndarray:
        return np.cumsum(self.counts, dtype=np.int64)

    @cached_property
    def _table(self) -> np.ndarray:
        numbers = np.arange(len(self.counts), dtype=np.min_scalar_type(len(self.counts)))
        return np.repeat(numbers, self.counts)

    def find(self, numbers: np.ndarray) -> np.ndarray:
        if self.total > _MAX_TABLE:
            return np.searchsorted(self.ends, numbers, side="right")
        return self._table.take(numbers).astype(np.intp)

    def search(self, numbers: Any) -> Any:
        """`find` without its table, whose memory pays only where little else is done for a row."""
        return self.starts.searchsorted(numbers, side="right") - 1

    def split(self, numbers: range | np.ndarray) -> Iterator[tuple[int, int, int]]:
        """`(run, begin, end)` for each stretch of the numbers that falls in one run."""
        if not isinstance(numbers, range):
            return equal_runs(self.search(numbers))
        low, high = self.starts.searchsorted([numbers[0], numbers[-1]], side="right").tolist()
        edges = [0, *(self.starts[low:high] - numbers.start).tolist(), len(numbers)]
        return zip(range(low - 1, high), edges, edges[1:])


class Ranges:
    """Rising ranges of row numbers that do not touch. "Packed" rows count only those in them."""

    def __init__(self, starts: np.ndarray, stops: np.ndarray) -> None:
        self.starts, self.stops = starts, stops
        self.rows = int((stops - starts).sum())
        self._packed_starts = starts_of(stops - starts)

    @classmethod
    def whole(cls, rows: int) -> "Ranges":
        return cls(np.array([0]), np.array([rows]))

    @classmethod
    def covering(cls, starts: np.ndarray, stops: np.ndarray) -> "Ranges":
        """The union of at least one range, in any order."""
        order = np.argsort(starts, kind="stable")
        starts, stops = starts[order], np.maximum.accumulate(stops[order])
        gaps = np.flatnonzero(starts[1:] > stops[:-1])
        return cls(starts[np.append(0, gaps + 1)], stops[np.append(gaps, -1)])

    def within(self, start: int, stop: int) -> "Ranges":
        """The part from `start` to `stop`, counted from `start`."""
        starts, stops = (np.clip(edges, start, stop) - start for edges in (self.starts, self.stops))
        return Ranges(starts[starts < stops], stops[starts < stops])

    def packed(self, rows: np.ndarray) -> np.ndarray:
        which = np.searchsorted(self.starts, rows, side="right") - 1
        return rows + (self._packed_starts - self.starts)[which]

    def original(self, packed: np.ndarray) -> np.ndarray:
        which = np.searchsorted(self._packed_starts, packed, side="right") - 1
        return packed + (self.starts - self._packed_starts)[which]
