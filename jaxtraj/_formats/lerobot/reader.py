"""Listing a LeRobot dataset's episodes, and describing each from its table."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtraj._base.errors import FormatError, SelectionError, Unsupported, listing, warn
from jaxtraj._base.lazy import cached_property
from jaxtraj._base.loose_values import as_bool, as_dict, as_int
from jaxtraj._base.paths import Wants, root
from jaxtraj._columns.stored import Arrays, LoadedArray, StoredArray
from jaxtraj._containers.arrow.arrays import ArrowArray
from jaxtraj._containers.video.arrays import VideoArray
from jaxtraj._formats.lerobot.cameras import Cameras
from jaxtraj._formats.lerobot.features import Feature, list_features
from jaxtraj._formats.lerobot.layout import VERSION_1_INFO, Layout
from jaxtraj._formats.lerobot.listing import Listed, list_episodes, list_tasks
from jaxtraj._formats.lerobot.table import Table
from jaxtraj._formats.reader import Contents, Entry, Listing, Probe, Reader
from jaxtraj._io.locations import MissingFile

_INDEX_COLUMNS = ("episode_index", "frame_index", "timestamp", "task_index")
_LISTS = ("episodes", "episodes.jsonl", "tasks.jsonl", "tasks.parquet")
_ACTIONS = ("action", "actions")


class LeRobotReader(Reader):
    """`meta` lists the episodes and features, tables hold the steps, and videos the frames.

    In v2 an episode has files of its own. From v3.0 a file holds many: an episode's rows are found
    by their `episode_index`, and its frames by the times that the list gives.
    """

    format = "lerobot"
    opt_in = ("language_persistent", "language_events")
    terminal_roots = ()

    @classmethod
    def recognises(cls, probe: Probe) -> bool:
        if not probe.has("meta"):  # Version 1 is recognised in order to be refused by name.
            signs = ("train", "meta_data/episode_data_index.safetensors")
            return probe.has(VERSION_1_INFO) and any(map(probe.has, signs))
        found = [probe.has(f"meta/{name}") for name in ("info.json", *_LISTS)]
        if found[0] and not any(found[1:]):  # Nothing was recorded, or little downloaded.
            return b"codebase_version" in Probe(probe.location / "meta/info.json").head
        return sum(found) > 1

    def listing(self) -> Listing:
        self._layout = layout = Layout(self.location)
        self._features, former = list_features(layout)
        self._wanted: list[Feature] = []
        readable = {f.name for f in self._features if not f.refusal}
        self._success = [name for name in ("next.success", "success") if name in readable][:1]
        self._noticed: set[Feature] = set()
        self._tables: dict[str, Table | FormatError] = {}
        episodes, unreadable = list_episodes(layout)
        self._task_texts = list_tasks(layout)
        declared = layout.info["features"]
        names = {f.path: as_dict(declared[f.name]).get("names") for f in self._features}
        info = layout.info | {
            "fps": as_int(layout.fps) or layout.fps,
            "splits": list(layout.splits),
            "names": {old: names[path] for path, old in former.items()} | names,
        }
        if not unreadable:
            episodes = self._reconciled(episodes)
        self._cameras = Cameras(layout, episodes)
        self._require_own_files(episodes)
        entries = [self._entry(episode) for episode in episodes]
        # These may stand for episodes of any split, and raise when they are described.
        anywhere = {"splits": tuple(layout.splits)}
        entries += [Entry(n, self.path, anywhere, error) for n, error in unreadable.items()]
        return Listing(entries, info, list(self._task_texts.values()), former)

    def contents(self, entry: Entry, wants: Wants) -> Contents:
        if isinstance(entry.where, FormatError):
            raise entry.where
        wanted = [feature for feature in self._features if wants(feature.path)]
        # The first request for arrays is the user's. A later one is for all that there is.
        self._wanted = self._wanted or wanted
        return self._contents(entry, wanted)

    def verify(self, entry: Entry) -> None:
        """Looks for surplus frames. Whatever else is wrong with a video, reading it will say."""
        needs_index = self.options.cache not in ("auto", "disk")
        for feature in self._wanted:
            if feature.dtype != "video" or feature.refusal or feature in self._absent_cameras:
                continue
            with contextlib.suppress(FormatError, ImportError):
                if self._cameras.has_a_frame_a_step(feature, entry.where, needs_index):
                    continue
                array = self._contents(entry, [feature]).arrays.get(feature.path)
                if isinstance(array, VideoArray) and (
                    message := self._cameras.surplus(feature, entry.where, array)
                ):
                    self.notice("surplus-frames", message, episode=entry.name, key=feature.path)

    def in_split(self, name: str, listed: Listing) -> Sequence[Entry]:
        entries = super().in_split(name, listed)
        if self._layout.splits[name] is None:
            raise SelectionError(
                f"{self._layout.info_path}: the split {name!r} is "
                f"{self._layout.info['splits'][name]!r}, not a range of episodes such as '0:50'. "
                "Repair the file, or choose episodes with `where`."
            )
        return entries

    def close(self) -> None:
        self._tables = {}

    def _entry(self, episode: Listed) -> Entry:
        ranges = self._layout.splits.items()
        known = {
            "success": as_bool(episode.record.get("success")),
            "task": next(iter(episode.tasks), None),  # Until the table tells which comes first.
            "seed": as_int(episode.record.get("seed")),
            "splits": tuple(name for name, numbers in ranges if episode.number in (numbers or ())),
        }
        meta = episode.own_meta() | known
        return Entry(episode.name, self.path, meta, episode, episode.length or 1)

    def _require_own_files(self, episodes: list[Listed]) -> None:
        """In v2, a template that lacks the episode's number would give all of them one file."""
        if self._layout.is_packed or len(episodes) < 2:
            return
        videos = [f.name for f in self._features if f.dtype == "video" and not f.refusal]
        for key in (None, *videos[:1]):
            first, second = (self._layout.name_of(e.number, e.record, key) for e in episodes[:2])
            if first == second:
                raise FormatError(
                    f"it gives {episodes[0].name!r} and {episodes[1].name!r} the same file, "
                    f"{first}. Put `{{episode_index:06d}}` into its path template.",
                    file=self._layout.info_path,
                )

    @cached_property
    def _absent_cameras(self) -> set[Feature]:
        """Declared videos of which no file exists. If no camera is left, they are missing."""
        cameras = [f for f in self._features if f.is_camera and not f.refusal]
        absent = {f for f in cameras if f.dtype == "video" and not self._cameras.has_files(f)}
        return absent if len(absent) < len(cameras) else set()

    def _reconciled(self, episodes: list[Listed]) -> list[Listed]:
        """Warns if the list and `total_episodes` disagree, and drops records with no data."""
        total = as_int(self._layout.info.get("total_episodes"))
        if total is None or total == len(episodes) or not episodes:
            return episodes
        absent = {e.number for e in episodes if e.number >= total and not self._has_rows(e)}
        outcome = f"Left out {listing(sorted(absent))}, with no data." if absent else ""
        warn(
            f"{self.path}: `meta` lists {len(episodes)} episodes, but meta/info.json counts "
            f"{total}. {outcome or 'Going on with those that are listed.'}"
        )
        return [episode for episode in episodes if episode.number not in absent]

    def _has_rows(self, episode: Listed) -> bool:
        try:
            return bool(self._locate(episode, [])[1])
        except FormatError as error:
            return not isinstance(error, MissingFile)

    def _contents(self, entry: Entry, wanted: Sequence[Feature]) -> Contents:
        episode: Listed = entry.where
        if episode.problem is not None:
            raise episode.problem
        if episode.length == 0:
            return Contents(0, {})
        table, rows = self._locate(episode, [f.name for f in wanted if self._is_eager(f)])
        if episode.length not in (None, len(rows)):
            raise FormatError(
                f"has {len(rows)} rows in {table.file.path}, but {episode.source.path} gives it "
                f"{episode.length} steps. Download both again, or leave the episode out with "
                "on_error='skip'."
            )
        if not rows:
            return Contents(0, {})
        arrays: Arrays = {}
        times = self._frame_times(table, rows) if wanted else None
        for feature in wanted:
            try:
                if feature.refusal is not None:
                    arrays[feature.path] = feature.refusal
                elif feature.dtype == "video":
                    arrays[feature.path] = self._video(feature, episode, table, rows, times)
                elif feature.name in table.names:
                    arrays[feature.path] = self._column(feature, table, rows)
                else:
                    self._notice_absent_column(feature, episode, table)
            except Unsupported as error:  # Training cannot do without its actions and states.
                is_vital = feature.path in (*_ACTIONS, "obs/state")
                arrays[feature.path] = FormatError(str(error)) if is_vital else error
            except (FormatError, ImportError) as error:
                arrays[feature.path] = error
        task, step_tasks = self._tasks(episode, table, rows)
        meta = entry.meta | {"task": task}
        if not meta["tasks"] and task is not None:  # LeRobot's image-to-video tool drops them.
            meta["tasks"] = tuple(dict.fromkeys(step_tasks or [task]))
        for name in table.names.intersection(self._success):
            with contextlib.suppress(FormatError):  # Then it stays unknown.
                meta["success"] = as_bool(table.values(name, rows[-1:]).ravel().tolist())
        return Contents(len(rows), arrays, meta, step_tasks)

    def _video(
        self, feature: Feature, episode: Listed, table: Table, rows: range, times: np.ndarray | None
    ) -> VideoArray:
        if feature not in self._absent_cameras:
            return self._cameras.video(feature, episode, table.file, len(rows), times)
        message = (
            "meta/info.json declares this camera, but none of its videos is there. Download "
            "them, or leave the key out with `exclude`."
        )
        if feature in self._wanted:
            self.notice("absent-key", message, key=feature.path)
        raise Unsupported(message)

    def _notice_absent_column(self, feature: Feature, episode: Listed, table: Table) -> None:
        """Once, for an action or an observation. Tools often leave other declarations behind."""
        code = "no-action" if feature.path in _ACTIONS else "absent-key"
        matters = code == "no-action" or root(feature.path) == "obs"
        if matters and feature not in self._noticed and feature in self._wanted:
            self._noticed.add(feature)
            message = (
                f"meta/info.json declares {feature.name!r}, but {table.file.path} has no such "
                "column, so the episodes lack this key. Convert or download the dataset again."
            )
            self.notice(code, message, episode=episode.name, key=feature.path)

    def _is_eager(self, feature: Feature) -> bool:
        """Whether it will be in RAM anyway, and so is read while its file is open."""
        return feature.is_small and self.options.cache != "none"

    def _column(self, feature: Feature, table: Table, rows: range) -> StoredArray:
        if feature.dtype == "image":
            return self._cameras.images(feature, table.file, rows)
        is_eager = self._is_eager(feature)
        values = table.values(feature.name, rows) if is_eager else table.example(feature.name)
        # LeRobot's shape of a scalar, which other writers store as a list of one.
        if feature.shape == values.shape[1:] == (1,):
            values = values[:, 0]
        if is_eager:
            return LoadedArray(values, (table.file,))
        shape = (len(rows), *values.shape[1:])
        return ArrowArray(shape, values.dtype, (table.file,), feature.name, rows.start)

    def _locate(self, episode: Listed, columns: list[str]) -> tuple[Table, range]:
        """The episode's table, with these columns loaded, and its rows there."""
        path = self._layout.name_of(episode.number, episode.record)
        if not self._layout.is_packed:
            table = self._table(path, columns)
            self._tables = {path: table}
            return table, range(table.rows)
        # LeRobot itself reads all tables as one, so wrong file numbers go unnoticed there.
        try:
            is_there = episode.number in self._table(path, columns).episodes
        except MissingFile:
            is_there = False
        table = self._table(path if is_there else self._holders.get(episode.number, path), columns)
        if (rows := table.episodes.get(episode.number, range(0))) is None:
            raise FormatError(
                f"its rows in {table.file.path} are mixed with those of other episodes. Sort the "
                "file by `episode_index` and `frame_index`."
            )
        return table, rows

    @cached_property
    def _holders(self) -> dict[int, str]:
        """For each episode that lies in exactly one table, that table."""
        holders: dict[int, list[str]] = {}
        for path in self._layout.parquet_names("data"):
            with contextlib.suppress(FormatError):
                for number in Table(self._layout.file(path), ["episode_index"]).episodes:
                    holders.setdefault(number, []).append(path)
        return {number: paths[0] for number, paths in holders.items() if len(paths) == 1}

    def _table(self, path: str, columns: list[str]) -> Table:
        if path not in self._tables:
            try:
                names = list(dict.fromkeys([*_INDEX_COLUMNS, *self._success, *columns]))
                self._tables[path] = Table(self._layout.file(path), names)
            except FormatError as error:
                self._tables[path] = error.with_traceback(None)
        if isinstance(table := self._tables[path], FormatError):
            raise table.within()
        table.load(columns)
        return table

    def _frame_times(self, table: Table, rows: range) -> np.ndarray | None:
        """When each step's frame is shown, from the episode's start; `None` if step n is frame n.

        LeRobot goes by `timestamp` alone. Where `frame_index` agrees with it to half a frame, that
        is taken instead, since it has none of a real clock's jitter.
        """
        steps = np.arange(len(rows))
        numbers = table.scalars("frame_index", rows)
        if numbers is None or (numbers == steps).all():
            numbers = steps
        elif (numbers[1:] < numbers[:-1]).any():
            raise FormatError(
                f"its rows in {table.file.path} are not in the order of `frame_index`. Sort them."
            )
        if not (fps := self._layout.fps):
            return None
        if (times := table.scalars("timestamp", rows)) is not None:
            with np.errstate(all="ignore"):
                if not np.abs(times * np.float64(fps) - numbers).max() < 0.5:
                    return times.astype(np.float64)
        return None if numbers is steps else numbers / np.float64(fps)

    def _tasks(self, episode: Listed, table: Table, rows: range) -> tuple[Any, list[str] | None]:
        """The first task, and the task at each step if it changes."""
        numbers = table.scalars("task_index", rows)
        if numbers is None:
            return (episode.tasks[0] if len(episode.tasks) == 1 else None), None
        is_steady = (numbers == numbers[0]).all()
        try:
            texts = [self._task_texts[n] for n in (numbers[:1] if is_steady else numbers).tolist()]
        except KeyError as error:
            if is_steady and len(episode.tasks) == 1:
                return episode.tasks[0], None
            raise FormatError(
                f"has the task_index {error.args[0]}, which the list of tasks in `meta` lacks. "
                "Add it there, or download the list again."
            ) from None
        return texts[0], None if is_steady else texts
