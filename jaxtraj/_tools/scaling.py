"""How one leaf is normalised: its statistics and mode as a shift and a scale."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtraj._base.arguments import one_of, whole_number
from jaxtraj._base.errors import listing
from jaxtraj._columns.dtypes import is_numeric
from jaxtraj._tools.summaries import Stats

_FIELDS = {"standard": ("mean", "std"), "minmax": ("min", "max"), "quantile": ("q01", "q99")}
_LEAST_SPREAD = 1e-6
_SHORT_LOOP = 32
# A normalised value beyond this swamps a loss that expects [-1, 1].
_FAR = 100


def checked_mode(key: str, mode: Any) -> str:
    return one_of(f"modes[{key!r}]", mode, _FIELDS)


def far_outliers(stats: Stats, skip: Sequence[int] = ()) -> str | None:
    """What to tell the user if the mode `"quantile"` would give huge values without `clip`.

    In a dimension that is still in 99% of the steps, q01 and q99 span only its noise, and the few
    steps in which it moves are divided by that.
    """
    with np.errstate(all="ignore"):
        spread = stats.q99 - stats.q01
        ends = (np.stack([stats.min, stats.max]) - (stats.q01 + stats.q99) / 2) / (spread / 2)
    ends = np.where((spread >= _LEAST_SPREAD) & np.isfinite(ends), ends, 0)
    ends = ends.reshape(2, *(np.shape(spread) or (1,)))
    ends[..., list(skip)] = 0
    is_far = (np.abs(ends) > _FAR).any(axis=0)
    if not is_far.any():
        return None
    numbers = [at[0] if len(at) == 1 else tuple(at) for at in np.argwhere(is_far).tolist()]
    return (
        f"Dimension(s) {listing(numbers, 12)} hardly vary apart from a few outliers, which the "
        f"mode 'quantile' maps as far as {ends.flat[np.abs(ends).argmax()]:,.0f} instead of "
        "about 1. Pass `clip=True` to the normaliser, list them in `skip`, or use 'minmax'."
    )


class Scaling:
    """`(x - shift) / scale`, kept within `limit`.

    Users' pickles of a `Normalizer` hold this class by its module and name, and its attributes by
    theirs, so none of those may change.

    Attributes:
        stats: In float64, without the fields that are absent or not finite.
        skip: The rising, non-negative indices on the last axis that stay as they are.
    """

    def __init__(self, path: str, stats: Stats, mode: str, skip: Any, clip: bool) -> None:
        self.mode = checked_mode(path, mode)
        self.stats = _checked(path, stats, mode)
        first, second = (getattr(self.stats, name) for name in _FIELDS[mode])
        if mode == "standard":
            shift, spread, scale = first, second, second
        else:
            shift, spread, scale = (first + second) / 2, second - first, (second - first) / 2
        if (spread < 0).any():
            problem = "std is negative" if mode == "standard" else " exceeds ".join(_FIELDS[mode])
            raise ValueError(f"In the statistics of {path!r}, {problem}.")

        self.shape: tuple[int, ...] = shift.shape
        skipped = np.zeros(self.shape[-1:] or 1, bool)
        self.skip = _indices(path, skip, len(skipped))
        skipped[self.skip] = True
        skipped = skipped.reshape(self.shape[-1:])
        self._clips = clip and mode != "standard"
        self._numbers = np.stack(
            [
                np.where(skipped, 0, shift),
                np.where(skipped | (spread < _LEAST_SPREAD), 1, scale),
                np.where(skipped, np.inf, np.ones(self.shape)),
            ]
        )

    def apply(self, path: str, leaf: Any, invert: bool) -> Any:
        values = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        if values.dtype == bool:
            return leaf
        if not is_numeric(values.dtype) or values.dtype.kind == "c":
            raise TypeError(f"Cannot normalise {path!r}: it holds {values.dtype}, not numbers.")
        last = values.shape[max(values.ndim - len(self.shape), 0) :]
        is_channels_first = len(last) == 3 and self.shape == (last[0], 1, 1)
        if last != self.shape and not is_channels_first:
            raise ValueError(
                f"{path!r} has shape {values.shape}, but its statistics have shape {self.shape}, "
                "which its last axes must match."
            )
        if isinstance(values, jax.Array):
            return self._on_device(values, invert)
        return self._on_host(values, invert)

    def _on_host(self, values: np.ndarray, invert: bool) -> np.ndarray:
        numbers = self._numbers
        if self.shape and self.shape[-1] < _SHORT_LOOP and values.ndim > len(self.shape) + 1:
            # NumPy pays for each run of its inner loop, so repeat the numbers along one more axis.
            numbers = numbers[:, None].repeat(values.shape[-len(self.shape) - 1], axis=1)
        shift, scale, limit = numbers
        result = values.astype(np.float64)
        if invert:
            result *= scale
            result += shift
        else:
            result -= shift
            result /= scale
            if self._clips:
                np.clip(result, -limit, limit, out=result)
        return result.astype(np.float32)

    def _on_device(self, values: jax.Array, invert: bool) -> jax.Array:
        dtype = np.float64 if values.dtype.itemsize == 8 else np.float32
        # With the leaf's rank, for programs that forbid implicit broadcasting.
        shape = (3, *[1] * (values.ndim - len(self.shape)), *self.shape)
        numbers = self._numbers.reshape(shape)
        shift, scale, limit = numbers.astype(dtype)
        if invert:
            return (values.astype(dtype) * scale + shift).astype(np.float32)
        # What rounding the shift lost matters where the spread is tiny beside the mean.
        lost = ((numbers[0] - shift) / numbers[1]).astype(dtype)
        result = (values.astype(dtype) - shift) / scale - lost
        return (jnp.clip(result, -limit, limit) if self._clips else result).astype(np.float32)


def _checked(path: str, stats: Stats, mode: str) -> Stats:
    fields: dict[str, Any] = {}
    for name in Stats._fields[1:]:
        if (value := getattr(stats, name)) is None:
            continue
        try:
            array = np.array(value, np.float64)
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"The {name} of {path!r} is not an array of numbers.") from error
        array.flags.writeable = False
        if np.isfinite(array).all():
            fields[name] = array
    first, second = _FIELDS[mode]
    if first not in fields or second not in fields:
        raise ValueError(
            f"The mode {mode!r} needs a finite {first} and {second} for {path!r}, but its "
            f"statistics have only these: {', '.join(fields) or 'none'}."
        )
    if fields[first].shape != fields[second].shape:
        raise ValueError(
            f"The {first} of {path!r} has shape {fields[first].shape}, but its {second} has "
            f"{fields[second].shape}."
        )
    # LeRobot stores the count as a list of one.
    count = np.asarray(stats.count).ravel()
    known = count.shape == (1,) and count.dtype.kind in "iuf" and np.isfinite(count[0])
    return Stats(int(count[0]) if known else None, **fields)


def _indices(path: str, skip: Any, size: int) -> list[int]:
    name = f"skip[{path!r}]"
    indices = [whole_number(name, x) for x in (skip if isinstance(skip, Iterable) else [skip])]
    if outside := [index for index in indices if not -size <= index < size]:
        raise ValueError(f"`{name}` has {outside[0]}, but the last axis has {size} dimensions.")
    return sorted({index % size for index in indices})
