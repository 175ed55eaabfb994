"""Adding episodes to a LeRobot dataset, so that it is whole after each of them."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from jaxtraj._arrays.array import TEXT
from jaxtraj._base.errors import FormatError, warn
from jaxtraj._base.loose_values import as_dict, as_number, whole_if_possible
from jaxtraj._containers.arrow.values import arrow
from jaxtraj._episodes.mixture import DATASETS
from jaxtraj._episodes.subtasks import subtasks_in
from jaxtraj._formats.lerobot.language import EVENTS, PERSISTENT
from jaxtraj._formats.lerobot.listing import MARK
from jaxtraj._io.atomic import AtomicFile, another_writer, is_temporary, written_in_order
from jaxtraj._io.destination import Destination
from jaxtraj._io.disk import locked, make_folder, remove_empty_folders, remove_file
from jaxtraj._io.files import File
from jaxtraj._io.locations import Location
from jaxtraj._write.episodes import EpisodeToWrite
from jaxtraj._write.format import FormatWriter, Skipped, WriteOptions, as_json, require_same
from jaxtraj._write.lerobot import language
from jaxtraj._write.lerobot import manifest as files
from jaxtraj._write.lerobot.features import (
    counter_leaves,
    declarations,
    features_of,
    is_from_lerobot,
    kept_name,
    losses,
    require_exact_labels,
    require_unpadded,
    stored_specs,
    tells_more,
    with_counters_kept,
    with_validity,
)
from jaxtraj._write.lerobot.manifest import ExportManifest, numbered
from jaxtraj._write.lerobot.meta import Splits, are_mixed, meta_columns, require_unmixed
from jaxtraj._write.lerobot.steps import StepsWriter, stored_quantiles

OWN_FILE = re.compile(
    r"meta/(jaxtraj\.json|info\.json|stats\.json|tasks\.parquet)"
    r"|(data|meta/episodes|videos/[^/]+)/chunk-\d+/file-\d+\.(parquet|mp4)"
)
# Keys of `Episodes.info` that are written anew, or that tell of a load and not of the data.
_INFO_KEYS = {
    *("format", "fps", "splits", "skipped", "notices", "names", "robot_type"),
    *("corrections", "edits_digest", "fps_range"),
    DATASETS,  # Each episode keeps its `dataset`.
    *("codebase_version", "features", "data_path", "video_path", "chunks_size"),
    *("data_files_size_in_mb", "video_files_size_in_mb"),
    *(f"total_{what}" for what in ("episodes", "frames", "tasks", "videos", "chunks")),
}
_MAX_FPS = 10_000


class LeRobotWriter(FormatWriter):
    """Writers take turns by a lock on the folder, and each catches up with the others first.

    The `MARK` is written first, so that even a folder with no finished episode is known as ours.
    """

    format = "lerobot"
    vital = "meta"

    def __init__(self, folder: Location, options: WriteOptions) -> None:
        super().__init__(folder, options)
        if options.jpeg is not None:
            raise ValueError("`jpeg` is for format='arrays'. LeRobot's frames are stored as video.")
        arrow("lerobot")
        self._noticed: set[str] = set()
        self._tasks: dict[str, int] = {}
        self._subtasks = subtasks_in(options.info)
        self._rows = None  # The last part of the list, unless it is full or has not been read.
        self._is_current = False
        self._splits: set[Splits] = set()
        self._kept_counters: set[str] | None = None  # Only `expect` can know them.
        self._manifest = files.read_manifest(folder) if options.append else None
        self._mark: File | None = (folder / MARK).find() if self._manifest else None
        stored_fps = self._manifest and self._manifest.fps
        self._fps = _rate(options.fps or stored_fps or options.info.get("fps"))
        self._require_same_rate()
        if manifest := self._manifest:
            names = {f.path: manifest.declared[f.name]["names"] for f in manifest.features}
            self.require_same_names(names)

    @classmethod
    def holds_dataset(cls, folder: Location) -> bool:
        if (folder / MARK).find() is not None:
            return True
        # As a kill leaves it just before the mark.
        is_begun = (folder / "meta").is_folder() and all(
            map(is_temporary, (folder / "meta").names())
        )
        return is_begun and [name for name in folder.names() if not is_temporary(name)] == ["meta"]

    @classmethod
    def foreign_files(cls, folder: Location) -> list[str]:
        names = _files_in(folder)
        foreign = [
            n for n in names if not (OWN_FILE.fullmatch(n) or is_temporary(n.split("/")[-1]))
        ]
        try:
            files.read_manifest(folder)
        except FormatError:
            foreign.append("episodes that another program wrote")
        return foreign

    def expect(self, episodes: Iterable[EpisodeToWrite]) -> None:
        """`save` shows all episodes first."""
        kept: set[str] = set()
        splits = set()
        for episode in episodes:
            episode = language.with_subtasks(episode, self._subtasks)
            splits.add(episode.meta["splits"])
            for name in counter_leaves(episode):
                with contextlib.suppress(FormatError):  # `add` will meet it again.
                    if name not in kept and tells_more(episode, name, self._fps):
                        kept.add(name)
            require_unpadded(with_counters_kept(episode, kept))
        require_unmixed(splits)
        self._kept_counters = kept

    def require_match(self, episode: EpisodeToWrite) -> None:
        episode = self.as_stored(episode)
        require_unpadded(episode)
        specs = stored_specs(episode)
        if self._manifest is None:
            features_of(specs)
        else:
            require_same(specs, self._manifest.specs)
            require_exact_labels(self._manifest.features)
        if not are_mixed(self._splits):  # An export by jaxtraj 0.2 may be.
            require_unmixed({*self._splits, episode.meta["splits"]})

    def add(self, episode: EpisodeToWrite) -> None:
        with locked(self.folder.path), self._marked():
            self._catch_up()
            self.require_match(episode)
            episode = self.as_stored(episode)
            self._is_current = False  # Until all of it is written.
            self._add(episode, self._manifest or self.first_manifest(episode))
            self._splits.add(episode.meta["splits"])
            self._is_current = True

    def close(self) -> None:
        """Adds the quantiles, which take a pass over all tables."""
        if self._mark is None:
            return
        with locked(self.folder.path):
            self._mark.check()
            self._catch_up()
            if (manifest := self._manifest) is None:
                return
            found = stored_quantiles(Destination(self.folder.path), manifest)
            with written_in_order(self._paths(files.STATS, files.INFO)) as (stats, info):
                manifest.write_stats(stats, found)
                manifest.write_info(info, len(self._tasks))

    @contextlib.contextmanager
    def _marked(self) -> Iterator[None]:
        """Makes sure that the folder is this writer's. A failed first episode leaves it empty."""
        if self._mark is not None:
            self._mark.check()  # Or this might land in a dataset that has replaced ours.
            yield
            return
        self.require_free()
        is_first = False
        try:
            if not (self.folder / MARK).exists():
                is_first = self._write_mark()
            if not (is_first or self.options.append):
                raise another_writer(self.folder.path)
            self._mark = (self.folder / MARK).file()
            yield
        except BaseException:
            if is_first and files.read_manifest(self.folder) is None:
                for path in self._paths(*filter(OWN_FILE.fullmatch, _files_in(self.folder))):
                    remove_file(path)
                self._mark = None
            for path in self._paths("meta", "data", "videos") if self._mark is None else ():
                remove_empty_folders(path)
            self.folder = Location(self.folder.path)  # The old one takes "empty" for an outage.
            raise

    def _write_mark(self) -> bool:
        """False if another writer was quicker."""
        folder, name = (self.folder / MARK).parent.path, (self.folder / MARK).name
        content = self.encoded_mark()
        make_folder(folder)
        with AtomicFile(folder) as temporary:
            temporary.stream.write(content)
            return temporary.publish(name)

    def encoded_mark(self, skipped: Skipped = (), job: str | None = None) -> bytes:
        mark: dict[str, Any] = {"version": files.VERSION}
        items = self.options.info.items()
        if info := {k: value for k, value in items if k not in _INFO_KEYS and value is not None}:
            mark["info"] = json.loads(as_json("info", info))
        if job:
            mark["job"] = job
        if skipped:
            mark["skipped"] = list(skipped)
        return json.dumps(mark).encode()

    def as_stored(self, episode: EpisodeToWrite) -> EpisodeToWrite:
        """With the leaves that are named as counters kept under other names, or left out."""
        episode = language.with_subtasks(episode, self._subtasks)
        episode = with_validity(episode, self._manifest.specs if self._manifest else None)
        if self._kept_counters is not None:
            return with_counters_kept(episode, self._kept_counters)
        kept = []
        for name in counter_leaves(episode):
            if self._manifest is None:
                # A recording's clock may be regular in its first episode alone.
                is_own = not is_from_lerobot(episode)
                if is_own or tells_more(episode, name, self._fps):
                    kept.append(name)
            elif kept_name(episode, name) in self._manifest.leaves:
                kept.append(name)
            elif tells_more(episode, name, self._fps):
                raise FormatError(
                    "LeRobot replaces it by its own numbering, and the dataset has no feature "
                    "that would keep its values, so the episode was not added. Leave the leaf "
                    "out, move it to `meta`, or `rename` it and write to another folder.",
                    key=name,
                )
        return with_counters_kept(episode, kept)

    def _add(self, episode: EpisodeToWrite, before: ExportManifest) -> None:
        """Writes the episode's own files, and all of `meta` that changes with it.

        They are written under temporary names, and then get their own in this order: table and
        videos, tasks, the list of episodes, statistics and `info.json`. The episode counts from the
        moment that the list names it, so a kill leaves it either whole or not there.
        """
        for message in losses(episode, before.features):
            self._notice(message)
        meta, kinds = meta_columns(episode, before.meta_kinds)
        texts = self.task_texts(episode)
        tasks = self._tasks
        has_new_tasks = self._manifest is None or not all(text in tasks for text in texts)
        if has_new_tasks:
            known = dict.fromkeys([*tasks, *self.options.tasks, *texts])
            tasks = {text: number for number, text in enumerate(known)}
        steps = StepsWriter(episode, before, [tasks[text] for text in texts])

        number = before.episodes
        table = numbered(files.TABLE, before.next_file)
        videos = [numbered(files.VIDEO, before.next_file, f.name) for f in before.videos]
        first_list = numbered(files.LIST, 0)
        last_list = numbered(files.LIST, number // files.EPISODES_PER_LIST)
        # LeRobot reads all parts of the list as having the columns of the first.
        widens_first = last_list != first_list and kinds != before.meta_kinds
        names = [table, *videos]
        if has_new_tasks:
            names.append(files.TASKS)
        if widens_first:
            names.append(first_list)
        names += [last_list, files.STATS, files.INFO]

        with written_in_order(self._paths(*names)) as opened:
            streams = dict(zip(names, opened))
            steps.write(streams[table], [streams[video] for video in videos])
            steps.inspect(self._notice)
            manifest = before.after(episode.length, kinds, steps.statistics, steps.pixels)
            record = before.record(episode.length, list(dict.fromkeys(texts)), steps.statistics)
            pa = arrow("lerobot")
            parts = filter(None, [self._rows, pa.Table.from_pylist([record | meta])])
            rows = pa.concat_tables([manifest.with_meta_columns(p, list(record)) for p in parts])
            rows = rows.combine_chunks()
            manifest.write_list(streams[last_list], rows)
            if widens_first:
                widened = manifest.with_meta_columns(files.read_list(self.folder, 0), list(record))
                manifest.write_list(streams[first_list], widened)
            if has_new_tasks:
                files.write_tasks(streams[files.TASKS], list(tasks))
            manifest.write_stats(streams[files.STATS], {})
            manifest.write_info(streams[files.INFO], len(tasks))
        self._manifest, self._tasks = manifest, tasks
        self._rows = rows if manifest.episodes % files.EPISODES_PER_LIST else None

    def first_manifest(self, episode: EpisodeToWrite) -> ExportManifest:
        info, specs = self.options.info, stored_specs(episode)
        leaves = {
            path: [list(shape), "text" if dtype == TEXT else dtype.name]
            for path, (shape, dtype, _) in specs.items()
        }
        robot = info.get("robot_type")
        declared = declarations(features_of(specs), self._fps, info)
        if episode.subtasks:
            declared |= language.DECLARATION
        source = as_dict(info.get("features"))
        if EVENTS in source or (PERSISTENT in source and not episode.subtasks):
            self._notice(
                "Of the source's language columns, only the subtasks are exported, and only if "
                "`keys` names 'subtask_id'."
            )
        return ExportManifest(
            self._fps, robot if isinstance(robot, str) else None, leaves, declared
        )

    def _catch_up(self) -> None:
        """With other writers, and with an `add` that failed or was killed, whose files go."""
        file = self._manifest.next_file if self._manifest else 0
        if self._is_current and not (self.folder / numbered(files.TABLE, file)).exists():
            return
        self._manifest = manifest = files.read_manifest(self.folder)
        self._require_same_rate()
        self._tasks, self._rows = {}, None
        self._splits = files.read_splits(self.folder, manifest) if manifest else set()
        count, file = (manifest.episodes, manifest.next_file) if manifest else (0, 0)
        if count:
            self._tasks = {text: n for n, text in enumerate(files.read_tasks(self.folder))}
        if count % files.EPISODES_PER_LIST:
            self._rows = files.read_list(self.folder, count // files.EPISODES_PER_LIST)
        unlisted = [numbered(files.VIDEO, file, n) for n in (self.folder / "videos").folder_names()]
        temporaries = [name for name in _files_in(self.folder) if is_temporary(name.split("/")[-1])]
        for path in self._paths(*temporaries, *unlisted, numbered(files.TABLE, file)):
            remove_file(path)
        self._is_current = True

    def _require_same_rate(self) -> None:
        if self._manifest is not None and self._manifest.fps != self._fps:
            raise ValueError(
                f"{self.folder.path} has fps={self._manifest.fps}, so episodes at {self._fps} "
                "cannot be appended to it."
            )

    def task_texts(self, episode: EpisodeToWrite) -> list[str]:
        return [self._unknown_task(episode) if text is None else text for _, text in episode.tasks]

    def _unknown_task(self, episode: EpisodeToWrite) -> str:
        name = episode.meta.get("env_id") or self.options.info.get("env_id")
        text = name if isinstance(name, str) else ""
        self._notice(
            f"LeRobot needs a task for each step, so episodes that have none get {text!r}. Give "
            "them one with `with_meta(task=...)`, or with `meta` in `add`."
        )
        return text

    def _paths(self, *names: str) -> list[str]:
        return [(self.folder / name).path for name in names]

    def _notice(self, message: str) -> None:
        if message not in self._noticed:
            warn(message)
            self._noticed.add(message)


def _rate(fps: Any) -> float:
    rate = as_number(fps)
    if rate is None or not 1 / _MAX_FPS <= rate <= _MAX_FPS:
        cause = "the dataset does not tell them" if fps is None else f"cannot take {fps!r}"
        raise ValueError(
            f"LeRobot needs the steps per second, and {cause}. Pass `fps`, such as fps=20, or "
            "--fps on the command line."
        )
    return whole_if_possible(rate)


def _files_in(folder: Location, depth: int = 4) -> list[str]:
    """By slash path, with hidden ones. A folder that is deeper than any of ours counts as one."""
    folders = set(folder.folder_names()) if depth > 1 else set()
    paths = []
    for name in folder.names():
        if name not in folders:
            paths.append(name)
        elif not is_temporary(name):  # That is the folder of a `save`, which sees to it.
            paths += [f"{name}/{inner}" for inner in _files_in(folder / name, depth - 1)]
    return paths
