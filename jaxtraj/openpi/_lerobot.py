"""A `repo_id`: where LeRobot would find it, and the samples that LeRobot would give."""

import contextlib
import logging
import os
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxtraj
from jaxtraj._base.errors import listing, require
from jaxtraj._base.paths import root
from jaxtraj._formats.lerobot.info import CAMERA_DTYPES, channels_last, tree_paths
from jaxtraj._io.locations import MissingFile
from jaxtraj.openpi._config import openpi_module
from jaxtraj.openpi._samples import FlatRecord, FrameSize, Sample, Samples, load, resize_argument

# The tags that openpi's LeRobot opens, and then whatever `load` would.
_REVISIONS = ("@v2.1", "@v2.0", "")
# Names that a source has a use for. A feature that is called so is loaded under another.
_TAKEN = ("task_id", "mask")
_log = logging.getLogger(__name__)


class LeRobot:
    def __init__(self, data: Any, horizon: int, batch_size: int, options: dict[str, Any]) -> None:
        self._data, self._horizon, self._batch_size = data, horizon, batch_size
        self._options = options
        self._folder = lerobot_home() / data.repo_id

    def read(self, *, frames: bool = True, size: FrameSize | None = None) -> Samples:
        repo_id, folder = self._data.repo_id, self._folder
        problem = f"{folder} has no meta/info.json"
        if (folder / "meta" / "info.json").exists():
            try:
                return self._read(str(folder), self._info_of(str(folder)), frames, size)
            except MissingFile as error:  # LeRobot would fetch the rest.
                problem = f"the copy in {folder} is incomplete ({error})"
        failure = f"`data.repo_id` is {repo_id!r}, but {problem}"
        advice = "Correct it, or set HF_LEROBOT_HOME to the folder that holds it."
        if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", repo_id):
            raise FileNotFoundError(f"{failure}, and the hub's names are ORG/NAME. {advice}")
        try:
            info = self._info_on_hub()
        except OSError as error:
            raise FileNotFoundError(f"{failure}, and {error} {advice}") from error
        return self._read(f"hf://datasets/{repo_id}@{info['commit']}", info, frames, size)

    def _info_on_hub(self) -> Any:
        url = f"hf://datasets/{self._data.repo_id}"
        for revision in _REVISIONS[:-1]:
            # Offline, only the revision that was downloaded answers.
            with contextlib.suppress(FileNotFoundError, ConnectionError):
                return self._info_of(url + revision)
        return self._info_of(url)

    def _info_of(self, path: str) -> Any:
        shared = ("storage_options", "stream", "options", "split", "where", "on_error", "edits")
        options = {name: self._options[name] for name in shared if name in self._options}
        return load(path, format="lerobot", keys="episode_index", limit=1, **options).info

    def _read(self, path: str, info: Any, frames: bool, size: FrameSize | None) -> Samples:
        _log.info("Reading %s", path)
        features = info["features"]
        windows = self._windows(features)
        wanted = self._wanted(features, windows)
        stored = tree_paths(features)
        moved = {n: f"stored/{p}" for n, p in stored.items() if root(p) in _TAKEN}
        paths = {n: moved.get(n, p) for n, p in stored.items() if wanted is None or n in wanted}
        # A camera with a time axis is always read, and as it is stored.
        cameras = {
            paths[name]: _frame_shape(features[name])
            for name in paths
            if _is_camera(features[name]) and name not in windows
        }
        keys = list(paths.values())
        if wanted is None:  # "*" passes over what cannot be read, and over text.
            texts = [paths[name] for name in paths if features[name].get("dtype") == "string"]
            keys = ["*", *cameras, *texts]
        options: dict[str, Any] = {"format": "lerobot"} | self._options
        options["rename"] = {moved[name]: stored[name] for name in moved}
        if not frames:
            keys = [key for key in keys if key not in cameras]
            options |= {"exclude": list(cameras) if wanted is None else (), "resize": None}
        elif size is not None:
            large = [camera for camera, shape in cameras.items() if _shrinks(shape, size)]
            options["resize"] = dict.fromkeys(large, resize_argument(size))
        episodes = load(path, keys=[*keys, "task_id"], **options)
        if episodes.num_steps < self._batch_size:
            raise ValueError(
                f"`batch_size` is {self._batch_size}, but {self._data.repo_id!r} has only "
                f"{episodes.num_steps} steps."
            )

        offsets = {paths[name]: range(self._horizon) for name in windows}
        source = (
            jaxtraj.WindowSource(episodes, offsets) if offsets else jaxtraj.StepSource(episodes)
        )
        given = {n: p for n, p in paths.items() if p in cameras or p in episodes.paths}
        lists = _lists_of_one(self._local_copy(info), features)
        make = _Maker(given, features, windows, lists, episodes.tasks, self._data.prompt_from_task)
        return Samples(source, make, cameras)

    def _windows(self, features: Any) -> list[str]:
        keys = self._data.action_sequence_keys
        if isinstance(keys, str):
            raise TypeError(f"`data.action_sequence_keys` must be a tuple, such as ({keys!r},).")
        for key in keys:
            if key not in features:
                raise ValueError(
                    f"`data.action_sequence_keys` has {key!r}, which {self._data.repo_id!r} "
                    f"lacks. It has {listing(features, 30)}."
                )
        return list(keys)

    def _wanted(self, features: Any, windows: list[str]) -> list[str] | None:
        """The features that the transforms can see; `None` if that may be any."""
        first: Any = next(iter(self._data.repack_transforms.inputs), None)
        if type(first) is not openpi_module("transforms").RepackTransform:
            return None
        keys = [*features, *(f"{name}_is_pad" for name in windows), "task"]
        keys += ["prompt"] if self._data.prompt_from_task else []
        named = jax.tree.leaves(first.structure)
        for key in named:
            if key not in keys:
                remedy = "Set `data.prompt_from_task`." if key == "prompt" else ""
                raise ValueError(
                    f"`data.repack_transforms` takes {key!r}, which the samples of "
                    f"{self._data.repo_id!r} lack. {remedy or f'They have {listing(keys, 30)}.'}"
                )
        return [name for name in features if name in named or name in windows]

    def _local_copy(self, info: Any) -> Path:
        if not info.get("commit"):
            return self._folder
        cache = require("huggingface_hub.constants", "hub", "Reading from the hub").HF_HUB_CACHE
        repository = "datasets--" + self._data.repo_id.replace("/", "--")
        return Path(cache, repository, "snapshots", info["commit"])


def lerobot_home() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    hub_home = os.path.expandvars(os.environ.get("HF_HOME", f"{cache}/huggingface"))
    return Path(os.environ.get("HF_LEROBOT_HOME", f"{hub_home}/lerobot")).expanduser()


class _Maker:
    """LeRobot gives float32 and int64, and frames from 0 to 1 with their channels first."""

    def __init__(
        self,
        paths: dict[str, str],
        features: Any,
        windows: list[str],
        lists: set[str],
        tasks: list[str],
        prompts: bool,
    ) -> None:
        self._leaves = [
            (name, path, _as_frames if _is_camera(features[name]) else _as_values)
            for name, path in paths.items()
        ]
        self._masks = {f"{name}_is_pad": f"mask/{paths[name]}" for name in windows}
        self._lists = lists & set(paths)
        self._tasks, self._prompts = tasks, prompts

    def __call__(self, record: FlatRecord, rng: np.random.Generator) -> Sample:
        sample = {name: convert(record[path]) for name, path, convert in self._leaves}
        for name in self._lists:
            sample[name] = sample[name][..., None]
        for name, path in self._masks.items():
            sample[name] = ~record[path]
        task = int(record["task_id"])
        if task >= 0:
            sample["task"] = self._tasks[task]
        if self._prompts:
            if task < 0:
                raise ValueError("`data.prompt_from_task` is set, but a step has no task.")
            sample["prompt"] = sample["task"]
        return sample


def _as_frames(frames: np.ndarray) -> np.ndarray:
    frames = frames.swapaxes(-1, -2).swapaxes(-2, -3)
    if frames.dtype != np.uint8:  # Depth keeps its unit.
        return frames.copy()
    return np.divide(frames, 255, dtype=np.float32)


def _as_values(values: np.ndarray) -> Any:
    kind = values.dtype.kind
    if kind == "f":
        return values.astype(np.float32)
    if kind in "iu":
        return values.astype(np.int64)
    return values.copy() if kind == "b" else values.tolist()


def _is_camera(feature: Any) -> bool:
    return feature.get("dtype") in CAMERA_DTYPES


def _frame_shape(feature: Any) -> tuple[int, ...]:
    """As declared, or else a usual one."""
    shape = feature.get("shape") or (480, 640, 3)
    return channels_last((*shape, 1, 1)[:3])


def _shrinks(shape: tuple[int, ...], size: FrameSize) -> bool:
    return shape[2] == 3 and shape[0] * shape[1] > size[0] * size[1]


def _lists_of_one(folder: Path, features: Any) -> set[str]:
    """The features of shape [1] that keep their axis in LeRobot, as they are stored as lists."""
    table = next(folder.glob("data/**/*.parquet"), None)
    if table is None:
        return set()
    schema = require("pyarrow.parquet", "lerobot", "Reading LeRobot").read_schema(table)
    lists = {field.name for field in schema if hasattr(field.type, "value_field")}
    return {
        name for name in features if name in lists and list(features[name].get("shape", ())) == [1]
    }
