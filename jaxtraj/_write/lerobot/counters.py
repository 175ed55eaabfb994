"""Leaves named as the columns that LeRobot finds a step by, which are always made anew.

Where such a leaf tells more than the new column will, it is kept as `source_timestamp` or the like.
"""

import dataclasses
from collections.abc import Collection, Iterator

import numpy as np

from jaxtraj._write.lerobot.features import COUNTERS
from jaxtraj._write.target import Episode, Rows


def counter_leaves(episode: Episode) -> list[str]:
    return [n for n in COUNTERS if n in episode.leaves and episode.leaves[n].width != 0]


def is_from_lerobot(episode: Episode) -> bool:
    return episode.meta.get("episode_index") is not None


def tells_more(episode: Episode, name: str, fps: float) -> bool:
    """Whether one of the `counter_leaves` has values that the export would not give back."""
    rows = episode.leaves[name]
    if rows.shape not in ((), (1,)) or rows.dtype.kind not in "iuf":
        return True
    if name in ("timestamp", "frame_index"):
        rate = fps if name == "timestamp" else 1
        # To two float32 roundings, since writers divide in either precision.
        tolerance = 2.0**-22 if name == "timestamp" else 0
        return not all(
            np.allclose(values, steps / rate, tolerance, 0) for steps, values in _blocks(rows)
        )
    if not is_from_lerobot(episode):
        return True
    if name != "task_index":
        return False  # A place in the source. The metadata keeps the episode's number.
    changes, last = [], np.nan
    for steps, values in _blocks(rows):
        changes += steps[np.diff(values, prepend=last) != 0].tolist()
        last = values[-1]
    return changes != [step for step, _ in episode.tasks]


def kept_name(episode: Episode, name: str) -> str:
    while name in episode.leaves:
        name = f"source_{name}"
    return name


def with_counters_kept(episode: Episode, kept: Collection[str]) -> Episode:
    """With these under their `kept_name`, and without the other counters."""
    leaves = {
        kept_name(episode, path) if path in kept else path: rows
        for path, rows in episode.leaves.items()
        if path in kept or path not in COUNTERS
    }
    return dataclasses.replace(episode, leaves=leaves)


def _blocks(rows: Rows) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The steps' numbers and their values, unseen by the progress bar."""
    start = 0
    for values in dataclasses.replace(rows, advance=lambda amount: None).blocks():
        yield np.arange(start, start + len(values)), values.ravel().astype(np.float64)
        start += len(values)
