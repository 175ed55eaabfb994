"""The `load` function."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jaxtraj._base.options import Align, Cache, LoadFormat, OnLoadError, SizeArgument
from jaxtraj._episodes.episodes import Episodes
from jaxtraj._load.loading import Loading
from jaxtraj._load.request import PathArgument, Request


def load(
    path: PathArgument,
    *,
    keys: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] = (),
    split: str | None = None,
    success_only: bool = False,
    where: Callable[[Mapping[str, Any]], object] | None = None,
    limit: int | None = None,
    align: Align | None = None,
    cache: Cache | None = "auto",
    max_memory: int | str | None = None,
    dtypes: Mapping[str, Any] | None = None,
    resize: Mapping[str, SizeArgument] | None = None,
    on_error: OnLoadError = "raise",
    format: LoadFormat | None = None,
    options: Mapping[str, Any] | None = None,
    progress: bool | None = None,
    rename: Mapping[str, str] | None = None,
    stream: bool = False,
    index: str | os.PathLike[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Episodes:
    """Reads a dataset as it is. Each leaf of an episode has shape `(T, ...)`, for T actions.

    Several files must mean the same, as the parts of a list in `concat` must.

    Args:
        path: A file, dataset folder, folder of files, glob, or list of these. The content tells
            the format. Also a URL, such as `hf://datasets/ORG/NAME` or `gs://BUCKET/PATH`.
        keys: Slash paths to load. A prefix takes its subtree, and `*` matches within a segment.
            `"*"` alone is the default selection, so `["*", "next_obs"]` adds to it. Simulator
            state, text, `next_obs`, `goal_obs`, `episode_id`, `step_id` and `task_id` load only
            when named.
        exclude: Paths to leave out. What is not selected is never decoded.
        split: A subset that the dataset names: a robomimic filter key, an RLDS or LeRobot split.
        success_only: Keeps the successful episodes. An error where success is unknown.
        where: Keeps the episodes for whose meta it returns true.
        limit: Keeps at most this many of the episodes that remain.
        align: For data with T observations, gives T - 1 steps and a terminal observation.
            `"drop_last_action"` if the last row only holds the terminal observation,
            `"drop_first_action"` if observations were recorded after their action. That is the
            default for LIBERO's own files; for all others it is `"as_stored"`, which drops nothing.
            A dropped last row's end flags move to the last step, as does an episode's only reward.
        cache: Where leaves of 4 KiB a step or more are kept: `"all"` in RAM, `"disk"` decoded in
            the cache folder, `"low_dim"` in the dataset. `"none"` or `None` leaves the small ones
            there too. `"auto"` takes `"all"` if it fits, else `"disk"` if that is already built,
            else `"low_dim"`. The values are the same in every mode.
        max_memory: What must fit for `"all"`: bytes, or text such as `"8GB"`. By default,
            `"auto"` allows half of what the process may still use.
        dtypes: `{path: dtype}`. A value that does not fit is an error.
        resize: `{path: (height, width)}`, or `(height, width, "pad")` to keep the aspect; see
            `jaxtraj.resize`. A prefix reaches the frames under it and leaves the rest alone.
            Labels, masks and depth take the nearest pixel.
        on_error: `"skip"` leaves out unreadable episodes and files with one warning, and lists
            them in `info["skipped"]`.
        format: Reads only datasets of this format, where a folder holds several.
        options: For the format that needs them, such as ALOHA's `{"bgr": True}`.
        progress: `None` shows a bar for work of over a second, on a terminal or in a notebook.
        rename: `{new path: path that load would give}`; a prefix moves its subtree. It comes first,
            so all other arguments see the new paths.
        stream: Touches a large leaf's bytes only when a batch needs them: no scan of shards, and no
            opening of each video. Damage there then shows in a batch. Implies `cache="low_dim"`.
        index: A file that keeps what this call had to find out, and the small leaves. It is written
            if absent, used if it fits the dataset and the arguments, and otherwise rebuilt with a
            warning. Small leaves that exceed `max_memory` are read from it for each batch.
        storage_options: For a URL: passed to fsspec or the hub's client, as for credentials or an
            endpoint. They are never printed or stored, but in a pickle of a stream, whose workers
            need them.

    Raises:
        FileNotFoundError: The path does not exist.
        FormatError: The data is unreadable or inconsistent.
        OSError: The storage failed, also when asked again. This is never skipped.

    Examples:
        >>> episodes = jaxtraj.load("demo.h5", keys=["obs", "action"], success_only=True, limit=10)
        >>> len(episodes), episodes[0]["obs"].shape, episodes[0]["action"].shape
        (10, (74, 42), (74, 4))
    """
    loading = Loading(Request(locals()))
    loading.keep_columns()
    return loading.finish()


def open_dataset(path: PathArgument, **arguments: Any) -> Loading:
    """A dataset that is listed, selected and checked as `load` would, with no step data read."""
    return Loading(Request({**(load.__kwdefaults__ or {}), "path": path, **arguments}))
