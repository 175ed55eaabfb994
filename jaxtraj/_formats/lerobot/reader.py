"""Listing a LeRobot dataset's episodes, and describing each from its table.

The list is first held against the count and the splits in `meta/info.json`, since a partial
download would otherwise pass for a smaller dataset.
"""

import bisect
import math
import re
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from jaxtraj._base.errors import FormatError, SelectionError, listing, warn
from jaxtraj._base.loose_values import as_bool, as_dict, as_int, as_rate
from jaxtraj._base.paths import Wants
from jaxtraj._containers.video.surplus import Surplus
from jaxtraj._episodes.subtasks import SUBTASK_ID, SUBTASKS, subtasks_in
from jaxtraj._formats.lerobot.cameras import Cameras
from jaxtraj._formats.lerobot.info import VERSION_1_INFO, DeclaredFeature, FileLayout, list_features
from jaxtraj._formats.lerobot.language import EVENTS, PERSISTENT, Subtasks, read_as_json
from jaxtraj._formats.lerobot.listing import (
    MARK,
    Listed,
    TaskResolver,
    exact_meta,
    exported_info,
    first_in_each_table,
    list_episodes,
    list_tasks,
)
from jaxtraj._formats.lerobot.modality import with_modality
from jaxtraj._formats.lerobot.scores import score_features
from jaxtraj._formats.lerobot.steps import StepsDescriber
from jaxtraj._formats.lerobot.table import StepTables
from jaxtraj._formats.reader import (
    Contents,
    Entry,
    Listing,
    Probe,
    StreamingReader,
    missing_numbers,
    remedy_for_missing,
)
from jaxtraj._io.locations import Location, MissingFile

_LISTS = ("episodes", "episodes.jsonl", "tasks.jsonl", "tasks.parquet")
# How many tables are read and described at a time, if each has one episode or many.
_TABLES_AT_A_TIME = {False: 64, True: 4}
_ALWAYS_OPENED = 1000
# The last is DROID's.
_SUCCESS_COLUMNS = ("next.success", "success", "is_episode_successful")
_BY_PLACE = "took the splits' ranges for places in the list of episodes"
_NOT_OPENED = (
    "only the first episodes' files were opened; the others are counted as the dataset lists "
    "them. `jaxtraj check` reads all."
)

_MAX_LOOK_UPS = 1000
_REMEDY = remedy_for_missing("`meta`")


class LeRobotReader(StreamingReader):
    """`meta` lists the episodes and features, tables hold the steps, and videos the frames.

    In v2 an episode has files of its own. From v3.0 a file holds many: an episode's rows are found
    by their `episode_index`, and its frames by the times that the list gives.
    """

    format = "lerobot"
    option_names = ("surplus_frames", "tasks_from", "modality")
    version_tags = MappingProxyType(dict.fromkeys(("v3.0", "v2.1", "v2.0"), "meta/info.json"))

    # The positions of the latest neighbours, and for each `wants`, the regular ones' contents.
    _neighbours: range
    _regular: dict[Wants, dict[int, Contents]]
    _wanted: dict[Wants, list[DeclaredFeature]]

    @classmethod
    def recognises(cls, probe: Probe) -> bool:
        if not probe.has("meta"):  # Version 1 is recognised in order to be refused by name.
            if not probe.has(VERSION_1_INFO):
                return False
            # Its `meta_data` may be left over beside files of another kind.
            has_others = any(n.endswith((".h5", ".hdf5", ".npz")) for n in probe.location.names())
            has_index = probe.has("meta_data/episode_data_index.safetensors")
            return probe.has("train") or (has_index and not has_others)
        found = [probe.has(f"meta/{name}") for name in ("info.json", *_LISTS)]
        if found[0] and not any(found[1:]):  # Nothing was recorded, or little downloaded.
            return b"codebase_version" in Probe(probe.location / "meta/info.json").head
        return sum(found) > 1

    @classmethod
    def look_for(cls, folder: Location) -> None:
        """The parts of the list of episodes are numbered without a gap."""
        folder.look_up([*(f"meta/{name}" for name in ("info.json", *_LISTS[1:])), MARK])
        chunk = file = 0
        while (folder / "meta").exists():
            if (folder / f"meta/episodes/chunk-{chunk:03}/file-{file:03}.parquet").exists():
                file += 1
            elif file:
                chunk, file = chunk + 1, 0
            else:
                return

    def listing(self) -> Listing:
        self.close()
        self._layout = layout = FileLayout(self.location)
        self._features = list_features(layout)
        readable = {feature.name for feature in self._features if not feature.refusal}
        success = next((name for name in _SUCCESS_COLUMNS if name in readable), None)
        self._tables = StepTables(layout, success)
        episodes, unreadable = list_episodes(layout)
        texts = list_tasks(layout)
        self._exported = exported_info(self.location) if layout.is_packed else None
        if not unreadable:
            episodes, unreadable = _reconciled(layout, self._tables, episodes)
        for position, episode in enumerate(episodes):
            episode.position = position
        self._episodes = episodes
        self._splits = _splits_by_number(layout, episodes)
        if self._splits != layout.splits:
            self.corrected(_BY_PLACE, 'a `where` that goes by meta["episode_index"]')
        subtasks = self._add_annotations(texts)
        self._prepare_describing(texts, is_whole=not unreadable)
        self._require_own_files(episodes)

        entries = [self._entry(episode) for episode in episodes]
        info = self._info()
        if self._exported is not None:
            # Only its record tells an exported episode's splits. Without one, it may be in any.
            splits = dict.fromkeys(name for entry in entries for name in entry.meta["splits"])
            info = info | self._exported | {"splits": list(splits)}
            for entry in entries:
                if not entry.locator.record:
                    entry.meta["splits"] = tuple(splits)
        if subtasks:
            info[SUBTASKS] = subtasks
        entries += [Entry(name, self.path, error=error) for name, error in unreadable.items()]
        cameras = [feature.path for feature in self._features if feature.is_camera]
        return Listing(
            entries,
            info,
            tasks=list(texts.values()),
            opt_in=(PERSISTENT, EVENTS, *{SUBTASK_ID}.difference(layout.info["features"])),
            cameras=cameras,
            terminal_roots=(),
        )

    def contents(self, entry: Entry, wants: Wants) -> Contents:
        """`load` asks for one episode at a time, but neighbours are far cheaper together.

        So the second question with the same `wants` has all the episode's neighbours described,
        and the following ones are answered from those. Any that is not regular is described alone.
        """
        episode: Listed = entry.locator
        if episode.position not in self._neighbours:
            if not (self._trusts_list() and self._regular.get(wants)):
                self._neighbours, self._regular = self._neighbours_of(episode.position), {}
            elif episode.length and len(episode.tasks) == 1 and episode.problem is None:
                self.notice("not-opened", _NOT_OPENED)
                like = next(iter(self._regular[wants].values()))
                return Contents(episode.length, like.arrays, start=0)
        if wants not in self._wanted:  # Only a second call shows that many episodes are wanted.
            self._wanted[wants] = [feature for feature in self._features if wants(feature.path)]
        elif wants not in self._regular:
            neighbours = self._episodes[episode.position : self._neighbours.stop]
            self._regular[wants] = self._steps.together(neighbours, self._wanted[wants])
        own = self._regular.get(wants, {}).get(episode.position)
        own = own or self._steps.alone(episode, self._wanted[wants])
        told = own.meta or {}
        success = entry.meta["success"]
        if self._exported is not None and success is not None:
            if told.get("success", success) != success:
                self.corrected("`success` is the exported episode's, not its last step's", None)
            told = told | {"success": success}
        meta = None if told.items() <= entry.meta.items() else entry.meta | told
        return Contents(own.length, own.arrays, meta, own.step_tasks, own.start)

    def in_split(self, name: str, listed: Listing) -> Sequence[Entry]:
        entries = super().in_split(name, listed)
        if name in self._layout.splits and self._layout.splits[name] is None:
            raise SelectionError(
                f"{self._layout.info_path}: the split {name!r} is "
                f"{self._layout.info['splits'][name]!r}, not a range of episodes such as '0:50'. "
                "Repair the file, or choose episodes with `where`."
            )
        if (stated := self._layout.splits.get(name)) != self._splits.get(name):
            where = f'where=lambda meta: meta["episode_index"] in {stated}'
            self.corrected(_BY_PLACE, f"split=None, {where}")
        return entries

    def close(self) -> None:
        self._neighbours, self._regular, self._wanted = range(0), {}, {}
        if hasattr(self, "_steps"):
            self._steps.close()
        if hasattr(self, "_tables"):
            self._tables.close()

    def _info(self) -> dict[str, Any]:
        layout = self._layout
        declared = layout.info["features"]
        names = {
            f.path: _names(declared[f.name], f.dims)
            for f in self._features
            if not f.compute and f.name in declared
        }
        fps = as_rate(layout.fps)
        return layout.info | {"fps": fps, "splits": list(layout.splits), "names": names}

    def _add_annotations(self, tasks: Mapping[int, str]) -> list[str]:
        """Adds the features that `meta/info.json` does not describe. Returns the subtasks."""
        layout, asks_for = self._layout, self.options.asks_for
        if not isinstance(modality := self.options.options.get("modality", False), bool):
            raise ValueError(f"The option 'modality' must be True or False, not {modality!r}.")
        if modality:
            self._features = with_modality(layout, self._features, tasks)
        for feature in self._features:
            if feature.name in (PERSISTENT, EVENTS) and asks_for(feature.path):
                read_as_json(feature)
        paths = {feature.path for feature in self._features}
        if "scores" not in paths:
            scores = score_features(layout, self._episodes, asks_for)
            self._features += [feature for feature in scores if feature.path not in paths]
        if not Subtasks.are_declared(layout):
            return []
        subtasks = Subtasks(layout, subtasks_in(self._exported or {}))
        if asks_for(SUBTASK_ID) and not self._trusts_list():
            subtasks.read(self._episodes)
        self._features.append(subtasks.feature())
        return list(subtasks.numbers)

    def _prepare_describing(self, texts: Mapping[int, str], is_whole: bool) -> None:
        """Sets up what `contents` needs, once the list of episodes is settled."""
        layout, episodes = self._layout, self._episodes
        surplus = Surplus.of(self.options.options)
        tasks = TaskResolver(self, texts, episodes)
        cameras = Cameras(layout, episodes, self._features, surplus, is_whole)
        rows = sum(episode.length or 0 for episode in episodes)
        self._steps = StepsDescriber(
            layout, self._tables, cameras, tasks, rows, self._fits(rows), self.notice
        )
        # Where each run of neighbours begins, and where the last one ends.
        firsts = first_in_each_table(episodes, layout)[:: _TABLES_AT_A_TIME[layout.is_packed]]
        self._edges = [*(episode.position for episode in firsts), len(episodes)]

    def _fits(self, rows: int) -> bool:
        """Whether the small columns will be in RAM anyway."""
        values = sum(math.prod(f.shape) for f in self._features if f.is_small)
        budget = self.options.eager_bytes
        return budget > 0 and 4 * values * rows <= budget

    def _neighbours_of(self, position: int) -> range:
        """The positions of the episodes that are described along with this one."""
        number = bisect.bisect_right(self._edges, position)
        return range(*self._edges[number - 1 : number + 1])

    def _trusts_list(self) -> bool:
        """In a summary of many episodes, later ones count as listed, with the first's arrays."""
        is_many = len(self._episodes) > _ALWAYS_OPENED
        return self.options.trusts_lists and is_many and not self._tables.success

    def _entry(self, episode: Listed) -> Entry:
        ranges = self._splits.items()
        meta = episode.own_meta()
        meta["success"], meta["seed"] = as_bool(meta.get("success")), as_int(meta.get("seed"))
        meta["task"] = next(iter(episode.tasks), None)  # Until the table tells which comes first.
        meta["splits"] = tuple([name for name, own in ranges if episode.number in (own or ())])
        meta |= exact_meta(episode.record, episode.source.path)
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


def _names(declaration: Any, dims: range | None) -> Any:
    """What a feature calls its dimensions, or those of them that are in a slice."""
    names = as_dict(declaration).get("names")
    if dims is None:
        return names
    return (
        names[dims.start : dims.stop]
        if isinstance(names, list) and len(names) >= dims.stop
        else None
    )


def _reconciled(
    layout: FileLayout, tables: StepTables, episodes: list[Listed]
) -> tuple[list[Listed], dict[str, FormatError]]:
    """The episodes, and by name, the parts of the list that are missing.

    An episode that has data but no record is among them, with its `problem`. Surplus records with
    no data are dropped. A count that is merely stale is a warning.
    """
    total = as_int(layout.info.get("total_episodes"))
    if total is None or total == len(episodes) or not episodes:
        return episodes, {}
    counts = f"`meta` lists {len(episodes)} episodes, but meta/info.json counts {total}"
    if total > len(episodes):
        if numbers := _unlisted(layout, tables, episodes, total):
            unlisted = [Listed(number, {}, layout.info_file) for number in numbers]
            for episode in unlisted:
                episode.problem = FormatError(f"has data, but no record: {counts}. {_REMEDY}")
            return [*episodes, *unlisted], {}
        if name := _missing_part(layout):
            return episodes, {name: MissingFile(f"this file is missing: {counts}. {_REMEDY}")}
    absent = {e.number for e in episodes if e.number >= total and not _has_rows(tables, e)}
    outcome = f"Left out {listing(sorted(absent))}, with no data." if absent else ""
    warn(f"{layout.root.path}: {counts}. {outcome or 'Going on with those that are listed.'}")
    return [episode for episode in episodes if episode.number not in absent], {}


def _splits_by_number(layout: FileLayout, episodes: Sequence[Listed]) -> dict[str, range | None]:
    """`layout.splits` as ranges of `episode_index`.

    Writers put `"0:COUNT"` whatever the episodes' numbers are. So where these have gaps and reach
    beyond COUNT, ranges that end at COUNT are places in the list.
    """
    numbers = sorted(episode.number for episode in episodes)
    ranges = [own for own in layout.splits.values() if own is not None]
    count = max((own.stop for own in ranges), default=0)
    if not numbers or numbers[-1] < max(count, len(numbers)):
        return layout.splits
    is_counted = count == as_int(layout.info.get("total_episodes"))

    def by_number(places: range | None) -> range | None:
        if places == range(count) and (is_counted or count == len(numbers)):
            return range(numbers[-1] + 1)
        if places and count == len(numbers):
            return range(numbers[places[0]], numbers[places[-1]] + 1)
        return places

    return {name: by_number(places) for name, places in layout.splits.items()}


def _has_rows(tables: StepTables, episode: Listed) -> bool:
    try:
        return bool(tables.locate(episode, [])[1])
    except FormatError as error:
        return not isinstance(error, MissingFile)


def _unlisted(
    layout: FileLayout, tables: StepTables, episodes: Sequence[Listed], total: int
) -> list[int]:
    """The numbers of the episodes that have rows and no record."""
    listed = {episode.number for episode in episodes}
    if layout.is_packed:
        return sorted(n for n in map(as_int, tables.holders) if n is not None and n not in listed)
    # The numbers may have gaps, which only a listing shows. A web server gives none.
    pattern = re.sub(r"\{.*?\}", "*", layout.info["data_path"])
    digits = (re.findall(r"[0-9]{1,18}", table.name) for table in layout.root.glob(pattern))
    guesses = {int(own[-1]) for own in digits if own} - listed
    guesses |= set(missing_numbers(listed, total, _MAX_LOOK_UPS))
    names = {number: layout.name_of(number, {}) for number in sorted(guesses)}
    layout.root.look_up(names.values())
    return [number for number, name in names.items() if (layout.root / name).exists()]


def _missing_part(layout: FileLayout) -> str | None:
    """The first file that the numbering of the list's other files shows to be missing."""
    names = layout.parquet_names("meta/episodes") if layout.is_packed else []
    chunk = file = 0
    for name in names:
        match = re.search(r"/chunk-([0-9]+)/file-([0-9]+)\.parquet$", name)
        if match is None:
            return None
        if file and int(match[1]) != chunk:
            chunk, file = chunk + 1, 0
        if (int(match[1]), int(match[2])) != (chunk, file):
            return f"meta/episodes/chunk-{chunk:03}/file-{file:03}.parquet"
        file += 1
    return None
