"""The statistics that LeRobot normalises by, in its form, exact and in bounded memory.

As in LeRobot, there is one value for each entry of a feature's last axis. Its own writer takes
quantiles from histograms of each episode and keeps the most extreme ones; here they are those of
`numpy.quantile` over all steps. They include the median, which no accumulator of bounded size
knows, so they take passes of their own.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxtraj._stats.accumulators import Histogram, Moments, Stats, interpolated, ranks_around

Statistics = dict[str, np.ndarray]
# Gives the same arrays of shape `(rows, dims)` each time that it is called.
Blocks = Callable[[], Iterable[np.ndarray]]

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
MAX_SORTED_BYTES = 32 << 20
_DIMS_AT_A_TIME = 1024
_VALUES_AT_A_TIME = 1 << 18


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


def quantiles(blocks: Blocks, rows: int, dims: int, dtype: np.dtype) -> Statistics:
    """Sorts the values if they are few, and otherwise passes over them once for each byte.

    A NaN ranks beyond the numbers.
    """
    ranks, fractions = ranks_around(QUANTILES.values(), rows)
    if rows * dims * dtype.itemsize <= MAX_SORTED_BYTES:
        values = np.concatenate(list(blocks()))
        values.sort(axis=0)
        ranked = values[ranks]
    else:
        starts = range(0, dims, _DIMS_AT_A_TIME)
        groups = [slice(at, min(at + _DIMS_AT_A_TIME, dims)) for at in starts]
        ranked = np.hstack([_select(blocks, group, ranks, dtype) for group in groups])
    return dict(zip(QUANTILES, interpolated(ranked, fractions)))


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


def _select(blocks: Blocks, group: slice, ranks: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Radix selection: the values at these ranks of some dimensions, from the highest byte down.

    Each pass counts the next byte of the values that agree with the bytes found so far.
    """
    dims, unsigned = group.stop - group.start, np.dtype(f"u{dtype.itemsize}")
    found = np.zeros((len(ranks), dims), unsigned)
    left = np.repeat(ranks[:, None], dims, axis=1)
    step, first_bins = _VALUES_AT_A_TIME // dims, np.arange(dims) * 256
    for shift in range(8 * dtype.itemsize - 8, -8, -8):
        counts = np.zeros((len(ranks), dims * 256), np.int64)
        for part in _regrouped((block[:, group] for block in blocks()), step):
            keys = _flipped(part.astype(dtype).view(unsigned), dtype, is_key=False) >> shift
            bins, prefixes = (keys & 255).astype(np.intp) + first_bins, keys >> 8
            for own, prefix in zip(counts, found):
                own += np.bincount(bins[prefixes == prefix], minlength=len(own))
        counts = counts.reshape(len(ranks), dims, 256)
        is_passed = counts.cumsum(axis=2) <= left[..., None]
        left -= counts.sum(axis=2, where=is_passed)
        found = found << 8 | is_passed.sum(axis=2).astype(unsigned)
    return _flipped(found, dtype, is_key=True).view(dtype)


def _regrouped(blocks: Iterable[np.ndarray], rows: int) -> Iterator[np.ndarray]:
    """In pieces of about this many rows, since each piece costs as much as all the counters."""
    held, count = [], 0
    for piece in (block[at : at + rows] for block in blocks for at in range(0, len(block), rows)):
        held.append(piece.copy())
        count += len(piece)
        if count >= rows:
            yield np.concatenate(held)
            held, count = [], 0
    if held:
        yield np.concatenate(held)


def _flipped(bits: np.ndarray, dtype: np.dtype, is_key: bool) -> np.ndarray:
    """Between the bits of numbers, and unsigned keys that sort as the numbers do."""
    sign = bits.dtype.type(1 << 8 * dtype.itemsize - 1)
    if dtype.kind == "f":
        return np.where((bits < sign) == is_key, ~bits, bits ^ sign)
    return bits ^ sign if dtype.kind == "i" else bits
