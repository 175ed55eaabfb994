"""The statistics that LeRobot normalises by, exact and in bounded memory.

As in LeRobot, there is one value for each entry of a feature's last axis. Its own writer takes
quantiles from histograms of each episode and keeps the most extreme ones; here they are those of
`numpy.quantile` over all steps.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

Statistics = dict[str, np.ndarray]
# Gives the same arrays of shape `(rows, dims)` each time that it is called.
Blocks = Callable[[], Iterable[np.ndarray]]

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
MAX_SORTED_BYTES = 32 << 20
_DIMS_AT_A_TIME = 1024
_VALUES_AT_A_TIME = 1 << 18


def moments(values: np.ndarray) -> Statistics:
    """Of `(rows, dims)`, in the form that `merged` takes."""
    values = values.astype(np.float64)
    with np.errstate(all="ignore"):
        low, high = values.min(axis=0), values.max(axis=0)
        mean = values.mean(axis=0).clip(low, high)  # So that a constant has no spread at all.
        std = np.sqrt(np.square(values - mean).mean(axis=0))
    return {"min": low, "max": high, "mean": mean, "std": std, "count": np.array([len(values)])}


def merged(first: Statistics | None, second: Statistics) -> Statistics:
    """The moments of two sets of rows together."""
    if first is None:
        return second
    count = first["count"] + second["count"]
    share = second["count"] / count
    with np.errstate(all="ignore"):
        change = second["mean"] - first["mean"]
        within = (1 - share) * first["std"] ** 2 + share * second["std"] ** 2
        return {
            "min": np.minimum(first["min"], second["min"]),
            "max": np.maximum(first["max"], second["max"]),
            "mean": first["mean"] + share * change,
            "std": np.sqrt(within + share * (1 - share) * change**2),
            "count": count,
        }


def quantiles(blocks: Blocks, rows: int, dims: int, dtype: np.dtype) -> Statistics:
    """Sorts the values if they are few, and otherwise passes over them once for each byte.

    A NaN ranks beyond the numbers.
    """
    ranks, fractions = _ranks(rows)
    if rows * dims * dtype.itemsize <= MAX_SORTED_BYTES:
        values = np.concatenate(list(blocks()))
        values.sort(axis=0)
        return _interpolated(values[ranks], fractions)
    groups = [slice(at, min(at + _DIMS_AT_A_TIME, dims)) for at in range(0, dims, _DIMS_AT_A_TIME)]
    return _interpolated(np.hstack([_select(blocks, g, ranks, dtype) for g in groups]), fractions)


def count_pixels(frames: np.ndarray) -> np.ndarray:
    """How often each channel of `uint8[..., 3]` has each value."""
    pixels, counts = frames.reshape(-1, 3), np.zeros((3, 256), np.int64)
    for at in range(0, len(pixels), _VALUES_AT_A_TIME):
        for own, values in zip(counts, pixels[at : at + _VALUES_AT_A_TIME].T):
            own += np.bincount(values, minlength=256)
    return counts


def of_pixels(counts: np.ndarray) -> Statistics:
    """From `count_pixels`, on the scale from 0 to 1 and shaped to broadcast over `(3, H, W)`."""
    levels, below = np.arange(256) / 255, counts.cumsum(axis=1)
    total = int(below[0, -1])
    ranks, fractions = _ranks(total)
    low, high, *ranked = (levels[(below <= rank).sum(axis=1)] for rank in (0, total - 1, *ranks))
    mean = (counts @ levels / total).clip(low, high)
    std = np.sqrt((counts * (levels - mean[:, None]) ** 2).sum(axis=1) / total)
    found = {"min": low, "max": high, "mean": mean, "std": std}
    found |= _interpolated(np.array(ranked), fractions)
    return {name: values.reshape(3, 1, 1) for name, values in found.items()}


def _ranks(rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The rank below each quantile, then the rank above each; and how far between them it is."""
    fractions, below = np.modf(np.array(list(QUANTILES.values())) * (rows - 1))
    return np.concatenate([below, np.minimum(below + 1, rows - 1)]).astype(np.int64), fractions


def _interpolated(ranked: np.ndarray, fractions: np.ndarray) -> Statistics:
    below, above = np.split(ranked.astype(np.float64), 2)
    with np.errstate(all="ignore"):
        return dict(zip(QUANTILES, below + (above - below) * fractions[:, None]))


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
        if (count := count + len(piece)) >= rows:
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
