"""`Stats`, and the accumulators that all our running statistics are made with.

An accumulator stands for the rows that it has seen, in bounded memory. It has two operations:

- `add(rows)` takes an array of shape `(rows, dims)`.
- `merge(other)` takes in all that an accumulator with the same arguments has seen. That one is
  used up, since the two may share arrays afterwards.

All of them pickle. So the data can be cut into tasks, which run anywhere, each with accumulators of
its own. Sums of floats depend on the order of their terms, so callers cut by the data alone, never
by the number of workers, and merge in the tasks' order.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from jaxtraj._base.memory import available_memory, require_memory
from jaxtraj._base.threads import for_each

# Values for each dimension that quantiles are taken from when the tails are too large to keep.
SAMPLE_SIZE = 2_000_000
# A dimension that varies by less is shifted, not scaled.
LEAST_SPREAD = 1e-6
# A normalised value beyond this swamps a loss that expects [-1, 1].
FAR = 100
_TAIL = 0.01
_MOST_HISTOGRAMS = 16
_LEAST_SLOTS = 1 << 13
# Without ample free memory, a large buffer shrinks and is sorted more often, with the same result.
_LARGE_BUFFER_BYTES, _AMPLE_BYTES = 16 << 20, 4 << 30
# So many values at a time stay in the CPU's cache.
_CHUNK_VALUES = 1 << 18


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


def ranks_around(levels: Iterable[float], total: int) -> tuple[np.ndarray, np.ndarray]:
    """The rank below each quantile, then the rank above each; and how far between them it is."""
    fractions, below = np.modf(np.array(list(levels)) * (total - 1))
    above = np.minimum(below + 1, total - 1)
    return np.concatenate([below, above]).astype(np.int64), fractions


def interpolated(ranked: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """The quantiles, as `numpy.quantile` has them, from a row of values for each of those ranks."""
    below, above = np.split(ranked.astype(np.float64), 2)
    with np.errstate(all="ignore"):
        return below + (above - below) * fractions[:, None]


class Extremes:
    """The least and the greatest value of each dimension. A NaN takes over both."""

    def __init__(self, dims: int) -> None:
        self.min = np.full(dims, np.inf)
        self.max = np.full(dims, -np.inf)

    def add(self, rows: np.ndarray) -> None:
        np.minimum(self.min, rows.min(axis=0), out=self.min)
        np.maximum(self.max, rows.max(axis=0), out=self.max)

    def merge(self, other: "Extremes") -> None:
        np.minimum(self.min, other.min, out=self.min)
        np.maximum(self.max, other.max, out=self.max)


class Moments:
    """The count, mean, standard deviation and extremes of each dimension.

    Sums of raw squares would cancel their digits where the spread is small beside the mean. So this
    keeps the squared deviations from the mean, and corrects them when the mean moves (the update of
    Chan, Golub and LeVeque). The mean itself is an offset from an origin among the first values.
    Measured from there, a constant has a spread of exactly 0, at any size.
    """

    def __init__(self, dims: int) -> None:
        self.count = 0
        self.extremes = Extremes(dims)
        self._origin = np.zeros(dims)
        self._offset = np.zeros(dims)
        self._squares = np.zeros(dims)

    @classmethod
    def restored(cls, stats: Stats) -> Self:
        """From statistics that were written down, to go on with them."""
        mean = np.array(stats.mean, np.float64)
        moments = cls(len(mean))
        moments.count = stats.count or 0
        moments.extremes.add(np.array([stats.min, stats.max]))
        moments._origin = _finite(mean)
        moments._offset = mean - moments._origin
        moments._squares = np.square(stats.std) * moments.count
        return moments

    @property
    def mean(self) -> np.ndarray:
        return self._origin + self._offset

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(self._squares / self.count)

    def add(self, rows: np.ndarray) -> None:
        """Of at least one row."""
        columns = np.ascontiguousarray(rows.T)  # NumPy sums pairwise only along the last axis.
        self.extremes.add(columns.T)
        if not self.count:
            origin = columns.mean(axis=1, dtype=np.float64)
            self._origin = _finite(origin.clip(self.extremes.min, self.extremes.max))
        centred = columns - self._origin[:, None]
        offset = centred.mean(axis=1)
        centred -= offset[:, None]
        self._update(len(rows), offset, np.einsum("dn,dn->d", centred, centred))

    def merge(self, other: "Moments") -> None:
        if not other.count:
            return
        if not self.count:
            self._origin = other._origin
        self.extremes.merge(other.extremes)
        self._update(other.count, (other._origin - self._origin) + other._offset, other._squares)

    def _update(self, count: int, offset: np.ndarray, squares: np.ndarray) -> None:
        before = self.count
        self.count += count
        change = offset - self._offset
        self._offset += change * (count / self.count)
        self._squares += squares
        self._squares += change**2 * (before * count / self.count)


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, 0)


class Histogram:
    """Counts each value of 8-bit or 16-bit integers, so pixels are exact at any number.

    Attributes:
        counts: Of shape `(dims, values)`, from the dtype's lowest value up.
    """

    def __init__(self, dtype: np.dtype, dims: int) -> None:
        self._lowest = np.iinfo(dtype).min if dtype.kind == "i" else 0
        self.counts = np.zeros((dims, 256**dtype.itemsize), np.int64)
        self.nbytes = self.counts.nbytes

    @property
    def total(self) -> int:
        """How many values of each dimension it has seen."""
        return int(self.counts.sum(axis=1).max(initial=1))

    def add(self, rows: np.ndarray) -> None:
        for start in range(0, len(rows), _CHUNK_VALUES):
            for counts, values in zip(self.counts, rows[start : start + _CHUNK_VALUES].T):
                bins = np.subtract(values, self._lowest, dtype=np.intp)
                counts += np.bincount(bins, minlength=len(counts))

    def merge(self, other: "Histogram") -> None:
        self.counts += other.counts

    def ranked(self, ranks: Iterable[int]) -> np.ndarray:
        """For each rank, a row with the value that each dimension has there when sorted."""
        below = self.counts.cumsum(axis=1)
        bins = [(below <= rank).sum(axis=1) for rank in ranks]
        return np.array(bins, np.float64) + self._lowest

    def result(self) -> Stats:
        values = np.arange(self.counts.shape[1], dtype=np.float64) + self._lowest
        total = self.total
        mean = (self.counts * values).sum(axis=1) / total
        variance = (self.counts * (values - mean[:, None]) ** 2).sum(axis=1) / total
        ranks, fractions = ranks_around([_TAIL, 1 - _TAIL], total)
        ranked = self.ranked([0, total - 1, *ranks])
        q01, q99 = interpolated(ranked[2:], fractions)
        return Stats(total, mean, np.sqrt(variance), ranked[0], ranked[1], q01, q99)


class Tails:
    """`Moments`, and the lowest and highest hundredth of each dimension.

    The two quantiles lie in those tails, so the values between them are thrown away whenever the
    buffer fills. A tail is as long as the whole data needs, also in a task that sees only a part.
    So whatever a task throws away has a whole tail on each side, and no merge can miss it.

    Args:
        dtype: The floats that the buffer holds.
        dims: The width of a row.
        most: A bound on the rows of all tasks together.
        share: Under 1, only such a random part of the rows enters the buffer.
        seed: Of that part. Each task has its own.
    """

    def __init__(
        self, dtype: np.dtype, dims: int, most: int, share: float = 1.0, seed: int = 0
    ) -> None:
        if share < 1:
            most = int(1.05 * SAMPLE_SIZE)  # Dozens of standard deviations to spare.
        self._tail = _tail_length(most)
        self._slots, self._least_slots = _slots(most), _slots(most, tails=3)
        self.nbytes = self._slots * dims * dtype.itemsize
        self._buffer = np.empty((dims, 0), dtype)  # It gets all its slots when it is first used.
        self._filled = 0
        self._discarded = 0
        self._share = share
        self._rng = np.random.default_rng(seed) if share < 1 else None
        self._moments = Moments(dims)

    def __getstate__(self) -> dict[str, Any]:
        """Only the tails travel."""
        self._discard_middle()
        return vars(self) | {"_buffer": self._buffer[:, : self._filled]}

    @property
    def total(self) -> int:
        """How many values of each dimension the quantiles are taken from."""
        return self._filled + self._discarded

    def add(self, rows: np.ndarray) -> None:
        step = max(_CHUNK_VALUES // max(rows.shape[1], 1), 64)
        for start in range(0, len(rows), step):
            columns = np.ascontiguousarray(rows[start : start + step].T, self._buffer.dtype)
            self._moments.add(columns.T)
            if self._rng is not None:
                columns = columns[:, self._rng.random(columns.shape[1]) < self._share]
            self._keep(columns)

    def merge(self, other: "Tails") -> None:
        self._moments.merge(other._moments)
        self._discarded += other._discarded
        if self._filled:
            self._keep(other._buffer[:, : other._filled])
        else:  # A copy would double the memory.
            self._buffer, self._filled = other._buffer, other._filled

    def ranked(self, ranks: Iterable[int]) -> np.ndarray:
        """As `Histogram.ranked`, for ranks that lie in the tails."""
        self._sort()
        slots = [rank if rank < self._tail else rank - self._discarded for rank in ranks]
        return self._buffer[:, slots].T.astype(np.float64)

    def result(self) -> Stats:
        moments, extremes = self._moments, self._moments.extremes
        ranks, fractions = ranks_around([_TAIL, 1 - _TAIL], self.total)
        q01, q99 = interpolated(self.ranked(ranks), fractions)
        return Stats(moments.count, moments.mean, moments.std, extremes.min, extremes.max, q01, q99)

    def _keep(self, columns: np.ndarray) -> None:
        if self._buffer.shape[1] < self._least_slots:
            self._allocate()
        slots = self._buffer.shape[1]
        while columns.shape[1]:
            if self._filled == slots:
                self._discard_middle()
            taken = min(columns.shape[1], slots - self._filled)
            assert taken, "more rows than `most`"
            self._buffer[:, self._filled : self._filled + taken] = columns[:, :taken]
            self._filled += taken
            columns = columns[:, taken:]

    def _allocate(self) -> None:
        kept, slots = self._buffer[:, : self._filled], self._slots
        if self.nbytes > _LARGE_BUFFER_BYTES and available_memory() < _AMPLE_BYTES:
            slots = self._least_slots
        remedy = "Leave that leaf out of the keys, or measure few records with `max_records`."
        nbytes = slots * len(kept) * kept.itemsize
        require_memory(nbytes, f"Quantiles of {len(kept):,} dimensions", remedy)
        self._buffer = np.empty((len(kept), slots), kept.dtype)
        self._buffer[:, : self._filled] = kept

    def _discard_middle(self) -> None:
        tail, filled = self._tail, self._filled
        if filled > 2 * tail:
            self._sort()
            self._buffer[:, tail : 2 * tail] = self._buffer[:, filled - tail : filled]
            self._filled = 2 * tail
            self._discarded += filled - 2 * tail

    def _sort(self) -> None:
        used = self._buffer[:, : self._filled]
        step = max(_CHUNK_VALUES // max(self._filled, 1), 1)
        for_each(lambda first: used[first : first + step].sort(), range(0, len(used), step))


def _tail_length(most: int) -> int:
    return int(most * _TAIL) + 3


def _slots(most: int, tails: int = 8) -> int:
    return min(most, max(tails * _tail_length(most), _LEAST_SLOTS))


def accumulator_for(
    dtype: np.dtype, dims: int, most: int, room: int, seed: int = 0
) -> Histogram | Tails:
    """For at most `most` rows of `dims` values, exact if that takes no more than `room` bytes."""
    if dtype.kind in "biu" and dtype.itemsize <= 2 and dims <= _MOST_HISTOGRAMS:
        return Histogram(dtype, dims)
    holds = np.dtype(np.float32 if np.can_cast(dtype, np.float32) else np.float64)
    fits = most <= SAMPLE_SIZE or _slots(most) * dims * holds.itemsize <= room
    return Tails(holds, dims, most, 1.0 if fits else SAMPLE_SIZE / most, seed)


class ByDimension:
    """An accumulator for each dimension of a vector, for rows that lack some dimensions."""

    def __init__(self, dtype: np.dtype, dims: int, most: int, room: int, seed: int = 0) -> None:
        holds = dtype if dims <= _MOST_HISTOGRAMS else np.promote_types(dtype, np.float32)
        self._each = [accumulator_for(holds, 1, most, room // dims, seed) for _ in range(dims)]
        self._is_seen = np.zeros(dims, bool)
        self.nbytes = sum(accumulator.nbytes for accumulator in self._each)

    def add(self, rows: np.ndarray, present: np.ndarray) -> None:
        counts = np.count_nonzero(present, axis=0)
        self._is_seen |= counts > 0
        for n in np.flatnonzero(counts):
            values = rows[:, n] if counts[n] == len(rows) else rows[present[:, n], n]
            self._each[n].add(values[:, None])

    def merge(self, other: "ByDimension") -> None:
        self._is_seen |= other._is_seen
        for n in np.flatnonzero(other._is_seen):
            self._each[n].merge(other._each[n])  # type: ignore[arg-type]

    def result(self) -> Stats:
        """With no count, and with zeros for a dimension that was never there."""
        fields = np.zeros((len(Stats._fields) - 1, len(self._each)))
        for n in np.flatnonzero(self._is_seen):
            fields[:, n] = np.ravel(self._each[n].result()[1:])
        return Stats(None, *fields)
