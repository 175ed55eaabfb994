"""How one leaf is normalised: its statistics and mode as a shift and a scale."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np

from jaxtraj._base.arguments import one_of, whole_number
from jaxtraj._tools.arithmetic import Table
from jaxtraj._tools.summaries import LEAST_SPREAD, Stats

Mode = Literal["standard", "minmax", "quantile"]
_FIELDS = {"standard": ("mean", "std"), "minmax": ("min", "max"), "quantile": ("q01", "q99")}


def checked_mode(key: str, mode: Any) -> Mode:
    return one_of(f"modes[{key!r}]", mode, _FIELDS)


class Scaling:
    """`(x - shift) / scale`, kept within `limit`.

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
        self.skip = sorted({n % len(skipped) for n in skipped_indices(path, skip, len(skipped))})
        skipped[self.skip] = True
        skipped = skipped.reshape(self.shape[-1:])
        numbers = np.stack(
            [
                np.where(skipped, 0, shift),
                np.where(skipped | (spread < LEAST_SPREAD), 1, scale),
                np.where(skipped, np.inf, np.ones(self.shape)),
            ]
        )
        self.table = Table(numbers[:, None], clips=clip and mode != "standard")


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


def skipped_indices(path: str, skip: Any, size: int) -> list[int]:
    name = f"skip[{path!r}]"
    if isinstance(skip, Mapping):
        raise TypeError(f"`{name}` names datasets, which needs Normalizer.fit(..., by='dataset').")
    indices = [whole_number(name, x) for x in (skip if isinstance(skip, Iterable) else [skip])]
    if outside := [index for index in indices if not -size <= index < size]:
        raise ValueError(f"`{name}` has {outside[0]}, but the last axis has {size} dimensions.")
    return indices
