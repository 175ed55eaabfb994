"""`Writer`, and the checks that all formats share."""

import dataclasses
import os
import threading
from collections.abc import Collection, Mapping, Sequence, Set
from typing import Any, Self

from jaxtraj._base.arguments import SaveFormat, one_of, whole_number
from jaxtraj._base.errors import FormatError
from jaxtraj._base.loose_values import whole_if_possible
from jaxtraj._episodes.agreement import NAMES
from jaxtraj._episodes.build import one_episode
from jaxtraj._episodes.synchronize import checked_rate
from jaxtraj._io.atomic import remove_abandoned
from jaxtraj._io.disk import make_folder
from jaxtraj._io.locations import Location
from jaxtraj._io.urls import local_path
from jaxtraj._write.arrays import ArraysWriter
from jaxtraj._write.episodes import EpisodesToWrite, EpisodeToWrite
from jaxtraj._write.format import FormatWriter, WriteOptions, is_taken
from jaxtraj._write.lerobot.writer import LeRobotWriter

# By the name for `format=`. A new format adds its line here, and its name to `SaveFormat`.
WRITERS: dict[str, type[FormatWriter]] = {
    "arrays": ArraysWriter,
    "lerobot": LeRobotWriter,
}


class Writer:
    """Stores episodes one at a time, as they are recorded or converted.

    Args:
        path: A folder that does not exist yet, or is empty.
        format: `"arrays"` is plain HDF5 that `load` gives back exactly. `"lerobot"` is v3.0.
        jpeg: For `"arrays"`: stores colour frames as JPEG of this quality, from 1 to 100.
        fps: Steps per second, for `info["fps"]`.
        names: For `info["names"]`: by a vector's path, the name of each of its dimensions.
        append: Adds to the dataset at `path`, if there is one. With `"arrays"`, others may read it
            and append to it at the same time.

    Examples:
        >>> with jaxtraj.Writer("rollouts") as writer:
        ...     writer.add({"obs": np.zeros((6, 3)), "action": np.ones((5, 2))}, {"success": True})
        >>> jaxtraj.load("rollouts", keys=["*", "next_obs"])[0]["next_obs"].shape
        (5, 3)
    """

    __module__ = "jaxtraj"

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        format: SaveFormat = "arrays",
        jpeg: int | None = None,
        fps: float | None = None,
        names: Mapping[str, Sequence[str]] | None = None,
        append: bool = False,
    ) -> None:
        kind = WRITERS[one_of("format", format, WRITERS)]
        folder = Location(local_path(path, "The folder to save to"))
        self._names = _names(names)
        info = {NAMES: self._names} if self._names else {}
        options = WriteOptions(checked_quality(jpeg), checked_fps(fps), bool(append), info)
        remove_abandoned(folder.resolved().path)
        if is_taken(folder) and not (append and kind.holds_dataset(folder)):
            raise FileExistsError(
                f"{folder.path} is not a dataset that jaxtraj saved as {format!r}, so nothing can "
                "be appended to it. Choose another path, or first `save` its episodes to one."
                if append
                else f"{folder.path} already exists. Choose another path, or pass append=True."
            )
        self._writer: FormatWriter | None = kind(folder, options)
        make_folder(folder.path)
        self._lock = threading.Lock()

    def add(self, episode: Mapping[str, Any], meta: Mapping[str, Any] | None = None) -> None:
        """Stores one episode. With `"arrays"` it is on disk for good when this returns.

        Args:
            episode: Nested dicts of arrays of shape `(T, ...)`, as for `from_episodes`. Leaves
                under `obs` may have T + 1 rows. Keys, shapes and dtypes are as in the first one.
                A camera may be a list of JPEG files as `bytes`; `"arrays"` keeps them as they are.
            meta: `name`, `success`, `task`, `seed`, `splits` and anything else.

        Raises:
            FormatError: It does not fit the others or the format. Nothing is stored, and the
                writer goes on.
        """
        if not (meta is None or isinstance(meta, Mapping)):
            raise TypeError(f"`meta` must be a mapping, not {meta!r}.")
        [to_write] = EpisodesToWrite(one_episode(episode, meta or {})).each()
        for path, names in self._names.items():
            rows = to_write.leaves.get(path)
            if rows is None or rows.shape != (len(names),):
                found = "is not in the episode" if rows is None else f"has steps of {rows.shape}"
                raise FormatError(f"it {found}, but `names` gives it {len(names)}.", key=path)
        if (meta or {}).get("name") is None:
            unnamed = {key: value for key, value in to_write.meta.items() if key != "name"}
            to_write = dataclasses.replace(to_write, meta=unnamed)
        with self._lock:
            if self._writer is None:
                raise ValueError("This writer is closed. Open another with append=True.")
            _require_match(self._writer, to_write, self._writer.folder.path)
            self._writer.add(to_write)
            self._writer.specs = self._writer.specs or to_write.specs

    def close(self) -> None:
        """Finishes the dataset, as the end of a `with` block does."""
        with self._lock:
            writer, self._writer = self._writer, None
            if writer is not None:
                writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _require_match(writer: FormatWriter, episode: EpisodeToWrite, path: str) -> None:
    try:
        writer.require_match(episode)
    except FormatError as error:
        raise error.within(path, episode.meta.get("name")) from None


def checked_quality(jpeg: Any) -> int | None:
    if jpeg is None:
        return None
    quality = whole_number("jpeg", jpeg)
    if not 1 <= quality <= 100:
        raise ValueError(f"`jpeg` is a quality from 1 to 100, such as 95, not {quality}.")
    return quality


def _names(names: Any) -> dict[str, list[str]]:
    def are_names(own: Any) -> bool:
        is_list = isinstance(own, Collection) and not isinstance(own, str | Mapping | Set)
        return is_list and all(isinstance(name, str) for name in own)

    if not (names is None or (isinstance(names, Mapping) and all(map(are_names, names.values())))):
        raise TypeError(f"`names` must be like {{'action': ['x', 'y']}}, not {names!r}.")
    return {path: list(map(str, own)) for path, own in (names or {}).items()}


def checked_fps(fps: Any) -> float | None:
    return None if fps is None else whole_if_possible(float(checked_rate(fps)))
