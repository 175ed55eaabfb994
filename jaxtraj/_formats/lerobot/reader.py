"""Listing a LeRobot dataset's episodes, and describing each from its table."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtraj._base.errors import FormatError, SelectionError, listing, warn
from jaxtraj._base.lazy import cached_property
from jaxtraj._base.loose_values import as_bool, as_dict, as_int
from jaxtraj._base.paths import Wants
from jaxtraj._columns.stored import Arrays, LoadedArray, StoredArray
from jaxtraj._containers.arrow.arrays import ArrowArray
from jaxtraj._formats.lerobot.cameras import Cameras
from jaxtraj._formats.lerobot.features import Feature, list_features
from jaxtraj._formats.lerobot.layout import Layout, data_file
from jaxtraj._formats.lerobot.listing import Listed, list_episodes, list_tasks
from jaxtraj._formats.lerobot.table import Table
from jaxtraj._formats.reader import Contents, Entry, Listing, Probe, Reader
from jaxtraj._io.locations import MissingFile

_INDEX_COLUMNS = ("episode_index", "frame_index", "timestamp", "task_index")
_LISTS = ("episodes", "episodes.jsonl", "tasks.jsonl", "tasks.parquet")


class LeRobotReader(Reader):
    format = "lerobot"
    opt_in = ("language_persistent", "language_events")
    terminal_roots = ()

    @classmethod
    def recognises(cls, probe: Probe) -> bool:
        if not probe.has("meta"):
            return False
        signs = [probe.has(f"meta/{name}") for name in ("info.json", *_LISTS)]
        if signs[0] and not any(signs[1:]):  # Nothing was recorded, or little downloaded.
            return b"codebase_version" in Probe(probe.location / "meta/info.json").head
        return sum(signs) > 1

    def listing(self) -> Listing:
        self._layout = layout = Layout(self.path)
        self._features = list_features(layout)
        self._success = [f.name for f in self._features if f.path == "success" and not f.refusal]
        self._tables: dict[str, Table | FormatError] = {}
        episodes, unreadable = list_episodes(layout)
        self._task_texts = list_tasks(layout)
        declared = layout.info["features"]
        info = layout.info | {
            "fps": as_int(layout.fps) or layout.fps,
            "splits": list(layout.splits),
            "names": {f.path: as_dict(declared[f.name]).get("names") for f in self._features},
        }
        if not unreadable:
            episodes = self._reconciled(episodes)
        self._cameras = Cameras(layout, episodes)
        entries = [self._entry(episode) for episode in episodes]
        # These may stand for episodes of any split, and raise when they are described.
        anywhere = {"splits": tuple(layout.splits)}
        entries += [Entry(n, self.path, anywhere, error) for n, error in unreadable.items()]
        return Listing(entries, info, list(self._task_texts.values()))

    def contents(self, entry: Entry, wants: Wants) -> Contents:
        if isinstance(entry.where, FormatError):
            raise entry.where
        return self._contents(entry, [f for f in self._features if wants(f.path)])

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
        return Entry(
            f"episode_{episode.number:06d}",
            self.path,
            episode.own_meta() | known,
            episode,
            episode.length or 1,
        )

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
        numbers = self._frame_numbers(table, rows) if wanted else None
        for feature in wanted:
            try:
                if feature.refusal is not None:
                    arrays[feature.path] = feature.refusal
                elif feature.kind == "video":
                    video = self._cameras.video(feature, episode, table.file, len(rows), numbers)
                    arrays[feature.path] = video
                elif feature.name in table.names:
                    arrays[feature.path] = self._column(feature, table, rows)
            except FormatError as error:
                arrays[feature.path] = error
            except ImportError as error:
                arrays[feature.path] = error
        task, step_tasks = self._tasks(episode, table, rows)
        meta = entry.meta | {"task": task}
        for name in table.names.intersection(self._success):
            with contextlib.suppress(FormatError):  # Then it stays unknown.
                meta["success"] = as_bool(table.values(name, rows[-1:]).ravel().tolist())
        return Contents(len(rows), arrays, meta, step_tasks)

    def _is_eager(self, feature: Feature) -> bool:
        """Whether it will be in RAM anyway, and so is read while its file is open."""
        is_small = feature.kind == "values" and not feature.is_large and not feature.refusal
        return is_small and self.options.cache != "none"

    def _column(self, feature: Feature, table: Table, rows: range) -> StoredArray:
        if feature.kind == "image":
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
        path = self._layout.file_of(episode.number, episode.record)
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
        for path in self._layout.parquet_files("data"):
            with contextlib.suppress(FormatError):
                for number in Table(data_file(path), ["episode_index"]).episodes:
                    holders.setdefault(number, []).append(path)
        return {number: paths[0] for number, paths in holders.items() if len(paths) == 1}

    def _table(self, path: str, columns: list[str]) -> Table:
        if path not in self._tables:
            try:
                names = list(dict.fromkeys([*_INDEX_COLUMNS, *self._success, *columns]))
                self._tables[path] = Table(data_file(path), names)
            except FormatError as error:
                self._tables[path] = error.with_traceback(None)
        if isinstance(table := self._tables[path], FormatError):
            raise type(table)(str(table))
        table.load(columns)
        return table

    def _frame_numbers(self, table: Table, rows: range) -> range | np.ndarray | None:
        """Each step's frame in the episode's video; `None` if the table leaves that in doubt."""
        numbers = table.scalars("frame_index", rows)
        steps = np.arange(len(rows))
        if numbers is None or (numbers == steps).all():
            numbers = steps
        elif (numbers[1:] < numbers[:-1]).any():
            raise FormatError(
                f"its rows in {table.file.path} are not in the order of `frame_index`. Sort them."
            )
        elif numbers.dtype.kind not in "iu" or numbers[0] < 0 or not np.diff(numbers).all():
            return None
        times = table.scalars("timestamp", rows)
        if times is not None and self._layout.fps:
            with np.errstate(all="ignore"):
                if not np.abs(times * np.float64(self._layout.fps) - numbers).max() < 0.5:
                    return None
        return range(len(rows)) if numbers is steps else numbers.astype(np.int64)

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
