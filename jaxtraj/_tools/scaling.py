"""How one leaf is normalised: its statistics and mode as a shift and a scale."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtraj._base.arguments import one_of, whole_number
from jaxtraj._columns.dtypes import is_numeric
from jaxtraj._tools.summaries import Stats

_FIELDS = {"standard": ("mean", "std"), "minmax": ("min", "max"), "quantile": ("q01", "q99")}
_LEAST_SPREAD = 1e-6
_SHORT_LOOP = 32


def checked_mode(key: str, mode: Any) -> str:
    return one_of(f"modes[{key!r}]", mode, _FIELDS)


class Scaling:
    """`(x - shift) / scale`, kept within `limit`.

    Attributes:
        stats: In float64, without the fields that are absent or not finite.
        skip: The rising, non-negative places on the last axis that stay as they are.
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
        self.skip = _places(path, skip, len(skipped))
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
            # NumPy pays for each run of its inner loop, so spell out one more axis.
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


def _places(path: str, skip: Any, size: int) -> list[int]:
    name = f"skip[{path!r}]"
    places = [whole_number(name, x) for x in (skip if isinstance(skip, Iterable) else [skip])]
    if outside := [place for place in places if not -size <= place < size]:
        raise ValueError(f"`{name}` has {outside[0]}, but the last axis has {size} dimensions.")
    return sorted({place % size for place in places})
