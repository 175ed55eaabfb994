"""openpi's file of ranges: for each episode, the steps at which an action chunk may begin."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxtraj._base.errors import SelectionError
from jaxtraj._episodes.episodes import Episodes, shortened_episodes
from jaxtraj._episodes.meta import SEGMENT_OF, SEGMENT_START
from jaxtraj.openpi._config import openpi_module

# Half-open. openpi's script ends each range ten steps early, so some are empty or reversed.
StepRanges = dict[str, list[list[int]]]


def with_ranges(episodes: Episodes, path: str | os.PathLike[str]) -> Episodes:
    """Adds the bool leaf `in_ranges`, for a source's `anchors`. A local file needs no openpi.

    As in openpi, a window may reach outside its range, and an episode that the file does not list
    has no anchor.

    Args:
        episodes: As they were loaded or cut; `trim` and `subsample` come afterwards.
        path: JSON such as `{EPISODE: [[start, stop], ...]}`, as for openpi's `filter_dict_path`.
            EPISODE is DROID's `recording_folderpath--file_path`, or else `meta["name"]`.

    Examples:
        >>> from jaxtraj.openpi import with_ranges
        >>> with open("ranges.json", "w") as file:
        ...     print('{"traj_3": [[10, 30]]}', file=file)
        >>> marked = with_ranges(episodes, "ranges.json")
        >>> len(jaxtraj.WindowSource(marked, {"action": range(16)}, anchors="in_ranges"))
        20
    """
    ranges = read_ranges(path, "path")
    if shortened := shortened_episodes(episodes):
        raise SelectionError(
            f"{shortened[0]!r} has fewer steps than when it was loaded, so the ranges would mean "
            "other steps. Call `with_ranges` before `trim` and `subsample`."
        )
    if len(episodes) and not any(_key(meta, ranges) in ranges for meta in episodes.meta):
        raise SelectionError(
            f"{path} lists none of these episodes. Its keys must be like "
            f"{name_of(episodes.meta[0])!r}; it may be for another version of the dataset."
        )
    return episodes.derive("in_ranges", lambda _, meta: steps_in(meta, ranges), keys=[])


def steps_in(meta: Mapping[str, Any], ranges: StepRanges | None) -> np.ndarray:
    """A bool for each step. Without ranges, all are in."""
    steps, first = np.full(meta["length"], ranges is None), meta.get(SEGMENT_START) or 0
    for start, stop in ranges.get(_key(meta, ranges), ()) if ranges else ():
        steps[max(start - first, 0) : max(stop - first, 0)] = True
    return steps


def name_of(meta: Mapping[str, Any]) -> str:
    """As openpi's script writes it, for an episode of DROID."""
    if "file_path" not in meta:
        return str(meta.get(SEGMENT_OF) or meta["name"])
    return f"{meta.get('recording_folderpath', '')}--{meta['file_path']}"


def _key(meta: Mapping[str, Any], ranges: StepRanges) -> str:
    name = name_of(meta)
    return name if name in ranges else meta.get(SEGMENT_OF) or meta["name"]


def read_ranges(path: Any, field: str) -> StepRanges:
    try:
        if "://" in str(path):  # Into openpi's cache, where it may be already.
            path = openpi_module("shared.download").maybe_download(path)
        ranges = json.loads(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"`{field}` cannot be read as JSON: {error}") from error
    if not isinstance(ranges, dict) or not all(map(_are_ranges, ranges.values())):
        raise ValueError(f"`{field}` must hold {{EPISODE: [[start, stop], ...]}}; see {path}.")
    return ranges


def _are_ranges(ranges: Any) -> bool:
    return isinstance(ranges, list) and all(
        isinstance(pair, list) and list(map(type, pair)) == [int, int] for pair in ranges
    )
