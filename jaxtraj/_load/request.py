"""One call of `load`: its arguments, checked, and what it leaves out as `on_error` says."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from fractions import Fraction
from typing import Any, get_args

import numpy as np

from jaxtraj._arrays.resize import Size
from jaxtraj._base.arguments import Cache, OnLoadError, one_of, whole_number
from jaxtraj._base.errors import FormatError, place, warn
from jaxtraj._base.executors import Executor, require_executor
from jaxtraj._base.memory import available_memory, parse_bytes
from jaxtraj._base.paths import as_patterns, natural_key
from jaxtraj._containers.video.surplus import SurplusFrames
from jaxtraj._episodes.build import ALIGNMENTS
from jaxtraj._episodes.corrections import correction
from jaxtraj._episodes.selection import Selection
from jaxtraj._formats import FORMATS, STREAMING_READERS
from jaxtraj._formats.reader import QUIET_CODES, ReadOptions
from jaxtraj._io.destination import locate
from jaxtraj._io.locations import AccessLog
from jaxtraj._io.remote.remotes import Remotes
from jaxtraj._io.urls import is_url, local_path, shares_options, without_secrets
from jaxtraj._load.edits import Edits

PathArgument = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_SURPLUS = correction("skipped episodes with surplus frames", "options={'surplus_frames': 'end'}")


class Request:
    """One call of `load`. Each attribute is the argument of that name, unless it is listed here.

    `stream` and `max_memory` each stand for several things. They are taken apart here, so that
    every later step asks for the one that it means.

    Attributes:
        paths: `path`, as a list. URLs are without their passwords and queries.
        edits: The decisions of that file.
        selection: `keys` and `exclude`.
        locate_index: Gives the location of `index`, as it is at that moment.
        skips: Whether `on_error` is `"skip"`.
        cache: As given, but `"low_dim"` where a stream was left at `"auto"`.
        checks_ahead: Whether the load scans shards and opens each video. Otherwise damage in a
            large leaf shows in a batch. False for a stream.
        downloads: Whether remote files are copied to this machine. False for a stream.
        fetches_episodes: Whether iterators fetch whole episodes ahead. True for a stream.
        defers_looking: Whether a large saved dataset's files are looked at only when first read.
            Not if the load must skip or index them, or may leave small leaves out of RAM.
        max_loaded_bytes: What the leaves may take in RAM, if `max_memory` says; see `budget`.
        max_fetched_bytes: What an iterator's fetched episodes may take, if `max_memory` says.
    """

    def __init__(self, given: Mapping[str, Any]) -> None:
        stream = bool(given["stream"])
        self.cache = _cache_mode(given["cache"], stream)
        self.checks_ahead = self.downloads = not stream
        self.fetches_episodes = stream
        max_memory = _optional(parse_bytes, "max_memory", given["max_memory"])
        self.max_loaded_bytes = self.max_fetched_bytes = max_memory

        self.where = _predicate(given["where"])
        self.split = _split_name(given["split"])
        self.options = _mapping(given["options"], "`options` must be a mapping")
        self.align: str | None = one_of("align", given["align"], ALIGNMENTS)
        self.limit = _optional(whole_number, "limit", given["limit"], least=1)
        self.rename = _renames(given["rename"])
        self.success_only = bool(given["success_only"])
        self.edits = Edits(given["edits"])
        self.selection = Selection(given["keys"], given["exclude"])
        self.skips = one_of("on_error", given["on_error"], get_args(OnLoadError)) == "skip"
        self.dtypes = _mapping(given["dtypes"] or None, "`dtypes` must be a mapping from paths")
        self.resize = _sizes(given["resize"])
        self.format = one_of("format", given["format"], [None, *FORMATS])
        if self.format is None and "topics" in self.options:
            self.format = "rosbag"
        self.progress: bool | None = given["progress"]

        storage_options = given["storage_options"]
        if not isinstance(storage_options, Mapping | None):
            raise TypeError("`storage_options` must be a mapping.")  # It may hold a secret.
        tags = {tag: name for own in STREAMING_READERS for tag, name in own.version_tags.items()}
        self.remotes = Remotes(storage_options or {}, tags, not self.downloads, self.progress)
        self.paths = [self.remotes.add(p) if is_url(p) else p for p in _path_list(given["path"])]
        self.has_urls = any(map(is_url, self.paths))
        self.index = _index_path(given["index"])
        if not shares_options(self.index or "", self.paths):
            storage_options = None
        self.locate_index = functools.partial(locate, given["index"], storage_options, "`index`")
        self.executor: Executor | None = given["executor"]
        require_executor(self.executor)

        self.defers_looking = (
            given.get("may_defer", False)
            and (stream and self.has_urls and self.cache == "low_dim")
            and (self.index is None and not self.skips and self.format in (None, "arrays"))
        )
        self._eager_bytes = given.get("eager_bytes", math.inf)  # From `jaxtraj convert`.
        # Only `jaxtraj info` gives these two.
        self._reads_values = given.get("reads_values", True)
        self._trusts_lists = given.get("trusts_lists", False)

    @property
    def gives_values(self) -> bool:
        """False if only a summary is wanted, and no index is written for a later load either."""
        return self._reads_values or self.index is not None

    @property
    def fetches_files(self) -> bool:
        """Whether there are files to download or unpack whole, once they are known to be needed."""
        return self._reads_values and self.remotes.copies_files()

    def access_log(self, records: bool = False) -> AccessLog:
        """A new one. All see the same versions of remote files, and none sees the index."""
        return AccessLog(records, self.index, self.remotes)

    def budget(self) -> int:
        """The bytes that columns may take in RAM."""
        room = available_memory()
        return room // 2 if self.max_loaded_bytes is None else min(self.max_loaded_bytes, room)

    def for_readers(self) -> ReadOptions:
        named = Selection([*self.selection.keys, *self.rename.values()])
        options = ReadOptions(
            options=self.options,
            rename=self.rename,
            chooses=functools.partial(self.selection.touches, opt_in=("next_obs",)),
            asks_for=named.names,
            progress=self.progress,
            skips=self.skips,
            checks_ahead=self.checks_ahead,
            downloads=self.downloads,
            executor=self.executor,
            budget=self.budget(),
        )
        if self.index is not None:  # What it holds must not depend on the cache mode.
            return dataclasses.replace(options, eager_bytes=0 if self.executor else self.budget())
        return dataclasses.replace(
            options,
            eager_bytes=0 if self.cache == "none" else self._eager_bytes,
            keeps_scans=self.cache == "disk",
            trusts_lists=self._trusts_lists,
        )


def _cache_mode(cache: Any, stream: bool) -> str:
    mode: str = one_of("cache", cache, (*get_args(Cache), None)) or "none"
    if stream and mode in ("all", "disk"):
        raise ValueError(
            f"stream=True leaves the frames in the dataset, but cache={mode!r} reads "
            "them all. Leave out one of the two."
        )
    return "low_dim" if stream and mode == "auto" else mode


def _predicate(where: Any) -> Callable[[Mapping[str, Any]], object] | None:
    if not (where is None or callable(where)):
        raise TypeError(f"`where` must be a function of an episode's meta, not {where!r}.")
    return where


def _split_name(split: Any) -> str | None:
    if not (split is None or isinstance(split, str)):
        raise TypeError(
            f"`split` is the name of one of the dataset's own subsets, not {split!r}. "
            "For a fraction, use `episodes.split`."
        )
    return split


def _renames(rename: Any) -> dict[str, str]:
    """`{new path: old path}`."""
    table = _mapping(rename, "`rename` must map new paths to old")
    new_paths = as_patterns("rename", list(table))
    old_paths = as_patterns("rename", list(table.values()))
    renames = dict(zip(new_paths, old_paths))
    for new, old in renames.items():
        if "*" in new + old or not all(f"{new}/{old}".split("/")):
            raise ValueError(
                f"Cannot rename {old!r} to {new!r}. Name a leaf or a branch, with no `*`."
            )
    if len(set(renames.values())) < len(table):
        raise ValueError(
            "`rename` has a path twice. It maps new paths to old ones; for one leaf under two "
            "names, use `episodes.select` after loading."
        )
    return renames


def _sizes(resize: Any) -> dict[str, Size]:
    sizes = _mapping(resize, "`resize` must map paths to sizes, as in {'obs': (224, 224)}")
    return {key: Size.parse(f"resize[{key!r}]", size) for key, size in sizes.items()}


def _index_path(index: Any) -> str | None:
    if not isinstance(index, str | os.PathLike | None) or index == "":
        raise TypeError(f"`index` must be the path of a file, not {index!r}.")
    if isinstance(index, str) and is_url(index := index.removeprefix("file://")):
        return without_secrets(index)
    return None if index is None else os.path.abspath(local_path(index, "`index`"))


def _optional(parse: Callable[..., int], name: str, value: Any, **limits: int) -> int | None:
    return None if value is None else parse(name, value, **limits)


def _mapping(value: Any, expectation: str) -> dict[str, Any]:
    if not (value is None or isinstance(value, Mapping)):
        raise TypeError(f"{expectation}, not {value!r}.")
    return _plain(value or {})


def _plain(value: Any) -> Any:
    """With the numbers and mappings of JSON, since it goes into the names of cache entries."""
    if isinstance(value, Mapping):
        return {key: _plain(own) for key, own in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if isinstance(value, Fraction):
        return float(value)
    return value.item() if isinstance(value, np.generic) else value


def _path_list(path: Any) -> list[str]:
    single = isinstance(path, str | bytes | os.PathLike) or not isinstance(path, Iterable)
    items = [path] if single else list(path)
    if not items or any(item == "" for item in items):
        raise ValueError("`path` is empty. Give a file, a folder, a glob or a list of these.")
    for item in items:
        if not isinstance(item, str | bytes | os.PathLike):
            raise TypeError(f"`path` must be a path or a list of paths, not {item!r}.")
    names = [os.fsdecode(item) for item in items]
    return sorted(names, key=natural_key) if isinstance(path, set | frozenset) else names


class Problems:
    """The files and episodes that one call of `load` leaves out."""

    def __init__(self, skips: bool) -> None:
        self.skips = skips
        self.skipped: list[dict[str, str | None]] = []
        self.corrections: list[Mapping[str, Any]] = []

    def add(self, error: FormatError, file: str, episode: str | None = None) -> None:
        error.file, error.episode = error.file or file, error.episode or episode
        if not self.skips:
            raise error from error.__cause__
        self.skipped.append({"file": file, "episode": episode, "reason": str(error)})
        if isinstance(error, SurplusFrames):
            self.corrections = [_SURPLUS]

    @contextlib.contextmanager
    def guard(self, file: str, episode: str | None = None) -> Iterator[None]:
        try:
            yield
        except FormatError as error:
            self.add(error, file, episode)

    def require_survivors(self, survivors: int) -> None:
        if self.skipped and not survivors:
            raise FormatError(
                f"No episode is left after skipping {len(self.skipped)} unreadable file(s) or "
                f"episode(s). The first: {self.skipped[0]['reason']}"
            )

    def report(self) -> None:
        if self.skipped:
            reasons = "".join(f"\n  {entry['reason']}" for entry in self.skipped[:3])
            warn(
                f"Skipped {len(self.skipped)} unreadable file(s) or episode(s); "
                f"info['skipped'] lists them all.{reasons}"
            )


def report_notices(notices: Iterable[Mapping[str, Any]]) -> None:
    """One warning for each code and key, but for what only `check` need tell."""
    alike: dict[tuple[str, str | None], list[Mapping[str, Any]]] = {}
    for notice in notices:
        if notice["code"] not in QUIET_CODES:
            alike.setdefault((notice["code"], notice["key"]), []).append(notice)
    for first, *others in alike.values():
        more = f" So it is with {len(others)} more; see info['notices']." if others else ""
        warn(f"{place(first['file'], first['episode'], first['key'])}: {first['message']}{more}")
