"""The statistics that LeRobot normalises by, in its form, exact and in bounded memory.

As in LeRobot, there is one value for each entry of a feature's last axis. Its own writer takes
quantiles from histograms of each episode and keeps the most extreme ones; here they are those of
`numpy.quantile` over all steps. They include the median, which no accumulator of bounded size
knows, so they take passes of their own.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtraj._stats.accumulators import Histogram, Moments, Stats, interpolated, ranks_around

Statistics = dict[str, np.ndarray]
# Gives all values of the named features, as arrays of shape `(rows, dims)` with their name.
Blocks = Callable[[Sequence[str]], Iterable[tuple[str, np.ndarray]]]

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
MAX_SORTED_BYTES = 32 << 20
_DIMS_AT_A_TIME = 1024
_VALUES_AT_A_TIME = 1 << 18


class Extent(NamedTuple):
    """Of all values of a feature. The `dtype` holds each exactly."""

    rows: int
    dims: int
    dtype: np.dtype


def of_moments(moments: Moments) -> Statistics:
    extremes = moments.extremes
    found = {"min": extremes.min, "max": extremes.max, "mean": moments.mean, "std": moments.std}
    return found | {"count": np.array([moments.count])}


def merged(first: Mapping[str, Any] | None, second: Mapping[str, Any]) -> Statistics:
    """The moments of two sets of steps together, from what `of_moments` gave for each."""
    total = Moments(len(second["mean"]))
    with np.errstate(all="ignore"):  # A value that is not finite gets a notice.
        for own in filter(None, (first, second)):
            stats = Stats(int(own["count"][0]), own["mean"], own["std"], own["min"], own["max"])
            total.merge(Moments.restored(stats))
        return of_moments(total)


def quantiles(blocks: Blocks, shapes: Mapping[str, Extent]) -> dict[str, Statistics]:
    """Sorts a feature's values if they are few, and otherwise passes over them once for each byte.

    As many features share a pass as memory allows, since it may take a request for each episode.
    A NaN ranks beyond the numbers.
    """
    ranks = {name: ranks_around(QUANTILES.values(), own.rows) for name, own in shapes.items()}
    finders = {name: _finders(shapes[name], ranks[name][0]) for name in shapes}
    waiting = [(name, finder) for name in shapes for finder in finders[name]]
    while waiting:
        chosen: dict[str, list[_Sorting | _RadixSelection]] = {}
        room = 2 * MAX_SORTED_BYTES
        for name, finder in waiting:
            if finder.nbytes <= room or not chosen:
                chosen.setdefault(name, []).append(finder)
                room -= finder.nbytes
        for name, block in blocks(list(chosen)):
            for finder in chosen[name]:
                finder.add(block)
        for finder in itertools.chain(*chosen.values()):
            finder.end_pass()
        waiting = [(name, finder) for name, finder in waiting if finder.ranked is None]
    ranked: dict[str, list[Any]] = {name: [x.ranked for x in finders[name]] for name in shapes}
    return {
        name: dict(zip(QUANTILES, interpolated(np.hstack(ranked[name]), ranks[name][1])))
        for name in shapes
    }


def pixel_histogram(counts: Any = 0) -> Histogram:
    """Of RGB frames, starting from the counts that an earlier one had."""
    histogram = Histogram(np.dtype(np.uint8), 3)
    histogram.counts += counts
    return histogram


def of_pixels(histogram: Histogram) -> Statistics:
    """On the scale from 0 to 1, and shaped to broadcast over `(3, H, W)`."""
    stats = histogram.result()
    found = {name: getattr(stats, name) / 255 for name in ("min", "max", "mean", "std")}
    ranks, fractions = ranks_around(QUANTILES.values(), histogram.total)
    found.update(zip(QUANTILES, interpolated(histogram.ranked(ranks) / 255, fractions)))
    return {name: values.reshape(3, 1, 1) for name, values in found.items()}


class _Sorting:
    """Finds the values at some ranks in one pass, by holding them all."""

    def __init__(self, ranks: np.ndarray, nbytes: int) -> None:
        self.nbytes, self._ranks = nbytes, ranks
        self.ranked: np.ndarray | None = None
        self._held: list[np.ndarray] = []

    def add(self, block: np.ndarray) -> None:
        self._held.append(block)

    def end_pass(self) -> None:
        values, self._held = np.concatenate(self._held), []
        values.sort(axis=0)
        self.ranked = values[self._ranks]


class _RadixSelection:
    """Radix selection: the values at some ranks of some dimensions, from the highest byte down.

    Each pass counts the next byte of the values that agree with the bytes found so far.
    """

    def __init__(self, ranks: np.ndarray, group: slice, dtype: np.dtype) -> None:
        self._group, self._dtype, dims = group, dtype, group.stop - group.start
        self._found = np.zeros((len(ranks), dims), f"u{dtype.itemsize}")
        self._left = np.repeat(ranks[:, None], dims, axis=1)
        self._shift, self._step = 8 * dtype.itemsize - 8, _VALUES_AT_A_TIME // dims
        self._counts: Any = 0
        self._held: list[np.ndarray] = []
        self._held_rows = 0
        self.nbytes = self._found.size * 256 * 8 + 2 * _VALUES_AT_A_TIME * dtype.itemsize
        self.ranked: np.ndarray | None = None

    def add(self, block: np.ndarray) -> None:
        """Counts in pieces of one size, since each piece costs as much as all the counters."""
        for start in range(0, len(block), self._step):
            self._held.append(block[start : start + self._step, self._group].astype(self._dtype))
            self._held_rows += len(self._held[-1])
            if self._held_rows >= self._step:
                self._count()

    def end_pass(self) -> None:
        if self._held:
            self._count()
        counts, self._counts = self._counts.reshape(*self._found.shape, 256), 0
        is_passed = counts.cumsum(axis=2) <= self._left[..., None]
        self._left -= counts.sum(axis=2, where=is_passed)
        self._found = self._found << 8 | is_passed.sum(axis=2).astype(self._found.dtype)
        self._shift -= 8
        if self._shift < 0:
            self.ranked = _flipped(self._found, self._dtype, is_key=True).view(self._dtype)

    def _count(self) -> None:
        bits, dims = np.concatenate(self._held).view(self._found.dtype), self._found.shape[1]
        self._held, self._held_rows = [], 0
        keys = _flipped(bits, self._dtype, is_key=False) >> self._shift
        bins, prefixes = (keys & 255).astype(np.intp) + np.arange(dims) * 256, keys >> 8
        agreeing = (bins[prefixes == prefix] for prefix in self._found)
        self._counts += np.array([np.bincount(own, minlength=dims * 256) for own in agreeing])


def _finders(extent: Extent, ranks: np.ndarray) -> Sequence[_Sorting | _RadixSelection]:
    rows, dims, dtype = extent
    if (nbytes := rows * dims * dtype.itemsize) <= MAX_SORTED_BYTES:
        return [_Sorting(ranks, nbytes)]
    groups = (slice(at, min(at + _DIMS_AT_A_TIME, dims)) for at in range(0, dims, _DIMS_AT_A_TIME))
    return [_RadixSelection(ranks, group, dtype) for group in groups]


def _flipped(bits: np.ndarray, dtype: np.dtype, is_key: bool) -> np.ndarray:
    """Between the bits of numbers, and unsigned keys that sort as the numbers do."""
    sign = bits.dtype.type(1 << 8 * dtype.itemsize - 1)
    if dtype.kind == "f":
        return np.where((bits < sign) == is_key, ~bits, bits ^ sign)
    return bits ^ sign if dtype.kind == "i" else bits
