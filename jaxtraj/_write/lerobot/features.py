"""Which feature each leaf becomes, and what is lost on the way.

LeRobot finds a step by five columns, the `COUNTERS`, which an export always makes anew. Where a
leaf of such a name tells more than the new column will, it is kept as `source_timestamp` or the
like.
"""

import collections
import dataclasses
import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxtraj._arrays.array import TEXT
from jaxtraj._arrays.frames import frames_in, has_channels_first, is_coded
from jaxtraj._arrays.views import MemoryArray
from jaxtraj._base.errors import FormatError, listing
from jaxtraj._base.loose_values import as_dict
from jaxtraj._base.paths import root
from jaxtraj._containers.video.encoder import CODEC, MAX_SIDE, SETTINGS, pixel_format
from jaxtraj._episodes.kinds import is_under_the_future
from jaxtraj._episodes.selection import STEP_VALID
from jaxtraj._formats.lerobot.info import MAX_DEPTH, RENAMES, tree_paths
from jaxtraj._formats.saved.manifest import Spec
from jaxtraj._write.episodes import EpisodeToWrite, LeafRows, Specs

# The columns that LeRobot finds a step by. They are always made anew.
COUNTERS: dict[str, np.dtype] = {
    "timestamp": np.dtype(np.float32),
    **dict.fromkeys(("frame_index", "episode_index", "index", "task_index"), np.dtype(np.int64)),
}
# Anything smaller is a grid of symbols or the like, whose values a codec would destroy.
MIN_VIDEO_SIDE = 16
_MAX_AXES = 5
_MAX_NAME_BYTES = 200
_RESERVED = ("task", "language_persistent", "language_events")
_NOT_IN_A_FOLDER_NAME = re.compile(r'[\\:*?"<>|]')
_RENAME = "Give it another name with `rename`, or leave it out with `exclude`."


class ExportedFeature(NamedTuple):
    """A video, or a column of the table. `shape` is that of one step."""

    name: str
    path: str
    shape: tuple[int, ...]
    dtype: np.dtype
    is_video: bool = False

    @property
    def is_text(self) -> bool:
        return self.dtype == TEXT

    @property
    def dims(self) -> int:
        """How many values each statistic of a column has."""
        return self.shape[-1] if self.shape else 1

    def declaration(self, fps: float, names: Any) -> dict[str, Any]:
        """For `meta/info.json`. `names` are the source's, which are kept if they still fit."""
        if not self.is_video:
            groups = names.values() if isinstance(names, Mapping) else [names]
            count = sum(len(group) for group in groups if isinstance(group, list | tuple))
            return {
                "dtype": "string" if self.is_text else self.dtype.name,
                "shape": list(self.shape or [1]),
                "names": names if count == math.prod(self.shape) else None,
            }
        height, width, _ = self.shape
        video = {"height": height, "width": width, "codec": CODEC, "fps": fps, "channels": 3}
        video |= {"pix_fmt": pixel_format(height, width), **SETTINGS}
        details = {f"video.{key}": value for key, value in video.items()}
        return {
            "dtype": "video",
            "shape": list(self.shape),
            "names": ["height", "width", "channels"],
            "info": details | {"has_audio": False, "is_depth_map": False},
        }


def stored_specs(episode: EpisodeToWrite) -> Specs:
    """Of the leaves that become features, which never have a terminal row."""
    return {
        path: Spec(rows.shape, _stored_dtype(path, rows.dtype), False)
        for path, rows in episode.leaves.items()
        if 0 not in rows.shape
    }


def _stored_dtype(path: str, dtype: np.dtype) -> np.dtype:
    """LeRobot normalises all observations and actions, used or not, and fails on a bool."""
    is_normalised = root(path) == "obs" or path.startswith(("observation", "action"))
    return np.dtype(np.float32) if is_normalised and dtype.kind == "b" else dtype


def features_of(specs: Specs, videos: Collection[str] | None = None) -> list[ExportedFeature]:
    """Then the counters. Raises `FormatError` for a leaf that LeRobot could not read.

    Args:
        videos: The names of those that are videos, in a dataset that exists.
    """
    names = {path: name for name, path in RENAMES.items() if name.replace(".", "/") not in specs}
    features = []
    for path, (shape, dtype, _) in specs.items():
        name = names.get(path) or re.sub(r"^obs(?=/|$)", "observation", path).replace("/", ".")
        is_video = _becomes_video(path, shape, dtype) if videos is None else name in videos
        features.append(ExportedFeature(name, path, shape, dtype, is_video))
    features += [ExportedFeature(name, name, (), dtype) for name, dtype in COUNTERS.items()]
    claims = collections.Counter(f.name for f in features)
    # Some file systems ignore case.
    folders = collections.Counter(f.name.casefold() for f in features if f.is_video)
    for f in features:
        is_shared = claims[f.name] > 1 or (f.is_video and folders[f.name.casefold()] > 1)
        if cause := _refusal(f, is_shared):
            raise FormatError(cause, key=f.path)
    return features


def _becomes_video(path: str, shape: tuple[int, ...], dtype: np.dtype) -> bool:
    """Stricter than `frames_in`: a codec blends labels, and policies observe every video."""
    if dtype != np.uint8 or len(shape) != 3 or shape[2] != 3:
        return False
    fits = min(shape[:2]) >= MIN_VIDEO_SIDE and max(shape) <= MAX_SIDE
    return fits and not is_coded(path) and not is_under_the_future(path)


def with_validity(episode: EpisodeToWrite, stored: Specs | None) -> EpisodeToWrite:
    """With the feature `step_valid`, if the episode needs it or the `stored` ones have it."""
    valid = np.ones(episode.length, bool) if episode.valid is None else episode.valid[:-1]
    is_usual = episode.valid is not None if stored is None else STEP_VALID in stored
    if STEP_VALID in episode.leaves or (valid.all() and not is_usual):
        return episode
    rows = LeafRows(MemoryArray(valid), 0, episode.length)
    return dataclasses.replace(episode, leaves={**episode.leaves, STEP_VALID: rows})


def require_unpadded(episode: EpisodeToWrite) -> None:
    padded = [p for p, x in episode.leaves.items() if x.width not in (None, x.spec.full_width)]
    if padded:
        raise FormatError(
            f"LeRobot has no absent values, so it would take the padding of {listing(padded)} for "
            "data. Export each part before `concat`, leave those leaves out with `select` or "
            "`exclude`, or save with format='arrays'."
        )


def require_exact_labels(features: list[ExportedFeature]) -> None:
    """An export by jaxtraj 0.2 may have them as a video."""
    if coded := [f.path for f in features if f.is_video and is_coded(f.path)]:
        raise FormatError(
            "the dataset holds it as a video, which would blend its labels or depths, so nothing "
            "can be appended. Write to another folder, where it is stored exactly.",
            key=coded[0],
        )


def _refusal(feature: ExportedFeature, is_shared: bool) -> str | None:
    name, _, shape, dtype, _ = feature
    parts = name.split(".")
    if is_shared or name in _RESERVED:
        owner = "another leaf has too" if is_shared else "it keeps for itself"
        return f"in LeRobot it would have the name {name!r}, which {owner}. {_RENAME}"
    is_no_folder = _NOT_IN_A_FOLDER_NAME.search(name) or len(ascii(name)) > _MAX_NAME_BYTES
    is_odd = not (all(parts) and name.isprintable()) or len(parts) > MAX_DEPTH
    if is_odd or (feature.is_video and is_no_folder):
        kind = "a folder of videos" if feature.is_video else "a feature"
        return f"in LeRobot it would have the name {name!r}, which {kind} cannot have. {_RENAME}"
    if feature.is_text:
        if shape:
            return "LeRobot holds one text for each step, not several. Leave it out with `exclude`."
    elif dtype.type.__module__ != "numpy" or dtype.kind not in "biuf" or dtype.itemsize > 8:
        return f"LeRobot has no {dtype}. Convert it with `dtypes`, or leave it out with `exclude`."
    if len(shape) > _MAX_AXES:
        return (
            f"a step has {len(shape)} axes, and LeRobot holds at most {_MAX_AXES}. Reshape it with "
            "`derive`, or leave it out with `exclude`."
        )
    return None


def losses(episode: EpisodeToWrite, features: list[ExportedFeature]) -> Iterator[str]:
    """Warnings about what will not come back as it was, or will not serve LeRobot's policies."""
    loaded = tree_paths({f.name: f.declaration(1, None) for f in features})
    by_name = {feature.name: feature for feature in features}
    inputs = [by_name.get(name) for name in ("action", "observation.state")]
    affected = {
        "LeRobot has one observation for each action, so the terminal observations of {} are left "
        "out. To keep them, select 'next_obs' too.": [
            path
            for path, rows in episode.leaves.items()
            if rows.has_terminal and f"next_{path}" not in episode.leaves
        ],
        "LeRobot has no goal observations, so {} are left out. To keep them, select 'goal_obs' "
        "too.": [path for path in episode.goals if path not in episode.leaves],
        "The leaves {} hold no values, and are left out.": [
            path for path, rows in episode.leaves.items() if 0 in rows.shape
        ],
        f"Only a camera's uint8[H, W, 3] frames of {MIN_VIDEO_SIDE} to {MAX_SIDE} pixels a side "
        "become videos, and no labels, depths or future frames. The frames of {} are stored "
        "exactly, as arrays in the table, which LeRobot reads slowly and its policies do not take "
        "for cameras. Leave them out if they are not needed.": [
            f.path for f in features if not f.is_video and _has_frames(f)
        ],
        "LeRobot cannot normalise bools, so {} are stored as float32 zeros and ones.": [
            f.path
            for f in features
            if f.path not in COUNTERS and episode.leaves[f.path].dtype != f.dtype
        ],
        "LeRobot would normalise the integers of {} by statistics that are cut to integers. To "
        "train on them there, make them floats with `dtypes`.": [
            f.path for f in inputs if f and f.dtype.kind in "iu"
        ],
        "LeRobot stores a vector of one value as a scalar, so {} will load with shape ().": [
            f.path for f in features if f.shape == (1,)
        ],
        "LeRobot's names nest at every dot, so some leaves will load under another path: {}.": [
            f"{f.path} -> {loaded[f.name]}" for f in features if loaded[f.name] != f.path
        ],
        "Most of LeRobot's policies need a vector at {}, which the episodes lack. Make it with "
        "`derive` or `rename`.": [
            path for path, f in zip(("action", "obs/state"), inputs) if not f or len(f.shape) != 1
        ],
    }
    return (text.format(listing(paths)) for text, paths in affected.items() if paths)


def declarations(
    features: list[ExportedFeature], fps: float, info: Mapping[str, Any]
) -> dict[str, Any]:
    names = as_dict(info.get("names"))
    return {f.name: f.declaration(fps, names.get(f.path)) for f in features}


def _has_frames(feature: ExportedFeature) -> bool:
    _, path, shape, dtype, _ = feature
    frames = frames_in(path, shape, dtype)
    return bool(frames and frames.is_certain) or has_channels_first(path, shape, dtype)


def counter_leaves(episode: EpisodeToWrite) -> list[str]:
    return [n for n in COUNTERS if n in episode.leaves and episode.leaves[n].width != 0]


def is_from_lerobot(episode: EpisodeToWrite) -> bool:
    return episode.meta.get("episode_index") is not None


def tells_more(episode: EpisodeToWrite, name: str, fps: float) -> bool:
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


def kept_name(episode: EpisodeToWrite, name: str) -> str:
    while name in episode.leaves:
        name = f"source_{name}"
    return name


def with_counters_kept(episode: EpisodeToWrite, kept: Collection[str]) -> EpisodeToWrite:
    """With these under their `kept_name`, and without the other counters."""
    leaves = {
        kept_name(episode, path) if path in kept else path: rows
        for path, rows in episode.leaves.items()
        if path in kept or path not in COUNTERS
    }
    return dataclasses.replace(episode, leaves=leaves)


def _blocks(rows: LeafRows) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The steps' numbers and their values, unseen by the progress bar."""
    start = 0
    for values in dataclasses.replace(rows, advance=lambda amount: None).blocks():
        yield np.arange(start, start + len(values)), values.ravel().astype(np.float64)
        start += len(values)
