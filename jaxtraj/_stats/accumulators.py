"""`Stats`, and two ways to build them in one pass over blocks of values."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxtraj._base.memory import require_memory
from jaxtraj._base.threads import for_each

# Values for each dimension that quantiles are taken from when the tails do not fit in memory.
SAMPLE_SIZE = 2_000_000
# A dimension that varies by less is shifted, not scaled.
LEAST_SPREAD = 1e-6
# A normalised value beyond this swamps a loss that expects [-1, 1].
FAR = 100
_TAIL = 0.01
_MOST_HISTOGRAMS = 16
_LEAST_SLOTS = 1 << 13
_VALUES_PER_TASK = 1 << 18


class Stats(NamedTuple):
    """The statistics of one leaf: float64 arrays shaped as one step of it, or `(C,)` for images.

    For a pretrained model, give only the fields that its mode needs.

    Attributes:
        count: The number of steps that went in.
        mean: The mean of each dimension.
        std: The standard deviation, in the population form.
        min: The least value.
        max: The greatest value.
        q01: The 1% quantile, interpolated as by `numpy.quantile`.
        q99: The 99% quantile.

    Examples:
        >>> pretrained = {"action": jaxtraj.Stats(mean=[1.0, 0.0], std=[2.0, 4.0])}
        >>> jaxtraj.Normalizer(pretrained, {"action": "standard"})({"action": [3.0, 2.0]})
        {'action': array([1. , 0.5], dtype=float32)}
    """

    count: int | None = None  # type: ignore[assignment]
    mean: Any = None
    std: Any = None
    min: Any = None
    max: Any = None
    q01: Any = None
    q99: Any = None


Stats.__module__ = "jaxtraj"


def quantile_reach(stats: Stats) -> np.ndarray:
    """For each dimension, the farthest value if q01 and q99 are put at -1 and 1; else 0.

    In a dimension that is still in 99% of the steps, they span only its noise, and the few steps
    in which it moves are divided by that. The result is 0 where they span nothing at all.
    """
    with np.errstate(all="ignore"):
        spread = stats.q99 - stats.q01
        ends = (np.stack([stats.min, stats.max]) - (stats.q01 + stats.q99) / 2) / (spread / 2)
    ends = np.where((spread >= LEAST_SPREAD) & np.isfinite(ends), ends, 0)
    return np.where(-ends[0] > ends[1], ends[0], ends[1])


def summary_for(dtype: np.dtype, dims: int, most: int, room: int) -> "Histogram | Tails":
    """For at most `most` rows of `dims` values, exact if that takes no more than `room` bytes."""
    if dtype.kind in "biu" and dtype.itemsize <= 2 and dims <= _MOST_HISTOGRAMS:
        return Histogram(dtype, dims)
    holds = np.dtype(np.float32 if np.can_cast(dtype, np.float32) else np.float64)
    fits = most <= SAMPLE_SIZE or _slots(most) * dims * holds.itemsize <= room
    return Tails(holds, dims, most, 1.0 if fits else SAMPLE_SIZE / most)


class ByDimension:
    """A summary for each dimension of a vector, for rows of which some dimensions are absent."""

    def __init__(self, dtype: np.dtype, dims: int, most: int, room: int) -> None:
        holds = dtype if dims <= _MOST_HISTOGRAMS else np.promote_types(dtype, np.float32)
        self._summaries = [summary_for(holds, 1, most, room // dims) for _ in range(dims)]
        self._is_seen = np.zeros(dims, bool)
        self.nbytes = sum(summary.nbytes for summary in self._summaries)

    def add(self, rows: np.ndarray, present: np.ndarray) -> None:
        counts = np.count_nonzero(present, axis=0)
        seen, always = counts > 0, counts == len(rows)
        self._is_seen |= seen
        for n in np.flatnonzero(seen):
            self._summaries[n].add((rows[:, n] if always[n] else rows[present[:, n], n])[:, None])

    def result(self) -> list[np.ndarray]:
        """As the others give it, with zeros for a dimension that was never there."""
        fields = np.zeros((len(Stats._fields) - 1, len(self._summaries)))
        for n in np.flatnonzero(self._is_seen):
            fields[:, n] = np.ravel(self._summaries[n].result())
        return list(fields)


class Histogram:
    """Counts each value of 8-bit or 16-bit integers, so pixels are exact at any number."""

    def __init__(self, dtype: np.dtype, dims: int) -> None:
        self.dtype = dtype
        self._lowest = np.iinfo(dtype).min if dtype.kind == "i" else 0
        self._counts = np.zeros((dims, 256**dtype.itemsize), np.int64)
        self.nbytes = self._counts.nbytes

    def add(self, rows: np.ndarray) -> None:
        for counts, values in zip(self._counts, rows.T):
            bins = np.subtract(values, self._lowest, dtype=np.intp)
            counts += np.bincount(bins, minlength=len(counts))

    def result(self) -> list[np.ndarray]:
        """The fields of `Stats` after `count`, each of shape `(dims,)`."""
        values = np.arange(self._counts.shape[1], dtype=np.float64) + self._lowest
        below = self._counts.cumsum(axis=1)
        total = int(below.max(initial=1))
        mean = (self._counts * values).sum(axis=1) / total
        variance = (self._counts * (values - mean[:, None]) ** 2).sum(axis=1) / total

        def ranked(rank: int) -> np.ndarray:
            return values[(below <= rank).sum(axis=1)]

        return [mean, np.sqrt(variance), ranked(0), ranked(total - 1), *_quantiles(ranked, total)]


class Tails:
    """Running moments, and the lowest and highest hundredth of each dimension.

    The two quantiles lie in those tails, so the values between them are thrown away whenever
    the buffer fills. With a `share` under 1, only a random part of the rows enters the buffer.
    """

    def __init__(self, dtype: np.dtype, dims: int, most: int, share: float) -> None:
        self.dtype = dtype
        if share < 1:
            most = int(1.05 * SAMPLE_SIZE)  # Dozens of standard deviations to spare.
        self.nbytes = _slots(most) * dims * dtype.itemsize
        remedy = "Leave that leaf out of the keys, or measure few records with `max_records`."
        require_memory(self.nbytes, f"Quantiles of {dims:,} dimensions", remedy)
        self._buffer = np.empty((dims, _slots(most)), dtype)
        self._tail = _tail_length(most)
        self._filled = self._discarded = 0
        self._share, self._rng = share, np.random.default_rng(0)

        self._count = 0
        self._origin, self._mean, self._squares = np.zeros((3, dims))
        self._min, self._max = np.full(dims, np.inf), np.full(dims, -np.inf)

    def add(self, rows: np.ndarray) -> None:
        step = max(_VALUES_PER_TASK // max(rows.shape[1], 1), 64)  # Stays in the CPU's cache.
        for start in range(0, len(rows), step):
            columns = np.ascontiguousarray(rows[start : start + step].T, self.dtype)
            self._add_moments(columns)
            if self._share < 1:
                columns = columns[:, self._rng.random(columns.shape[1]) < self._share]
            self._keep(columns)

    def result(self) -> list[np.ndarray]:
        """The fields of `Stats` after `count`, each of shape `(dims,)`."""
        self._sort()
        mean, std = self._origin + self._mean, np.sqrt(self._squares / self._count)
        return [mean, std, self._min, self._max, *_quantiles(self.ranked, self.total)]

    @property
    def total(self) -> int:
        """How many values of each dimension the quantiles are taken from."""
        return self._filled + self._discarded

    def ranked(self, rank: int) -> np.ndarray:
        """After `result`: the value of this rank, which must lie in one of the tails."""
        slot = rank if rank < self._tail else rank - self._discarded
        return self._buffer[:, slot].astype(np.float64)

    def _add_moments(self, columns: np.ndarray) -> None:
        """Merges the block's mean and squared deviations, as raw squares would cancel digits."""
        np.minimum(self._min, columns.min(axis=1), out=self._min)
        np.maximum(self._max, columns.max(axis=1), out=self._max)
        if not self._count:
            # Measured from here, a constant has a spread of exactly 0 at any size.
            self._origin = columns.mean(axis=1, dtype=np.float64).clip(self._min, self._max)
        centred = columns - self._origin[:, None]
        mean = centred.mean(axis=1)
        centred -= mean[:, None]
        before, added = self._count, columns.shape[1]
        self._count += added
        change = mean - self._mean
        self._mean += change * (added / self._count)
        self._squares += np.einsum("dn,dn->d", centred, centred)
        self._squares += change**2 * (before * added / self._count)

    def _keep(self, columns: np.ndarray) -> None:
        slots, tail = self._buffer.shape[1], self._tail
        while columns.shape[1]:
            if self._filled == slots:
                self._sort()
                self._buffer[:, tail : 2 * tail] = self._buffer[:, -tail:]
                self._filled = 2 * tail
                self._discarded += slots - self._filled
            taken = min(columns.shape[1], slots - self._filled)
            self._buffer[:, self._filled : self._filled + taken] = columns[:, :taken]
            self._filled += taken
            columns = columns[:, taken:]

    def _sort(self) -> None:
        used = self._buffer[:, : self._filled]
        step = max(_VALUES_PER_TASK // max(self._filled, 1), 1)
        for_each(lambda first: used[first : first + step].sort(), range(0, len(used), step))


def _tail_length(most: int) -> int:
    return int(most * _TAIL) + 3


def _slots(most: int) -> int:
    return min(most, max(8 * _tail_length(most), _LEAST_SLOTS))


def _quantiles(ranked: Callable[[int], np.ndarray], total: int) -> list[np.ndarray]:
    quantiles = []
    for level in (_TAIL, 1 - _TAIL):
        fraction, rank = math.modf(level * (total - 1))
        low, high = ranked(int(rank)), ranked(min(int(rank) + 1, total - 1))
        quantiles.append(low + (high - low) * fraction)
    return quantiles
