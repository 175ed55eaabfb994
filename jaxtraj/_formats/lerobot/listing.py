"""The dataset's own lists of episodes and tasks, and what jaxtraj's exports add to them.

An episode's task is told twice: by its rows' `task_index`, and as text in the list of episodes. An
export keeps what LeRobot's format has no place for where LeRobot passes over it.
"""

import functools
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._base.errors import FormatError, listing
from jaxtraj._base.lazy import cached_property
from jaxtraj._base.loose_values import as_int
from jaxtraj._containers.arrow.table import open_table
from jaxtraj._formats.lerobot.info import FileLayout, bad_record
from jaxtraj._formats.reader import REMARK, Reader
from jaxtraj._formats.saved.manifest import MALFORMED, from_json
from jaxtraj._io.files import File
from jaxtraj._io.locations import Location
from jaxtraj._io.metadata import read_json, read_json_lines

# Where the episode's rows and frames are, and statistics: of no use as meta.
PLUMBING = ("stats/", "data/", "videos/", "meta/", "dataset_from_index", "dataset_to_index")
# The text is a pandas index, which older writers left unnamed.
_TASK_COLUMNS = ("task", "__index_level_0__")
_MAX_LENGTH = 2**31

_BY_ROWS = "options={'tasks_from': 'steps'}"

# The file that marks an export. It has the keys of `info` that `meta/info.json` has no place for.
MARK = "meta/jaxtraj.json"
# In the list of episodes: JSON of the metadata that the other columns do not give back as it was.
EXACT_META = "meta/jaxtraj"


class Listed:
    """An episode's record.

    Attributes:
        number: Its `episode_index`.
        source: The file that lists it.
        tasks: In no particular order.
        problem: Why the record cannot be used.
        position: Among the dataset's episodes, once those are settled.
    """

    __slots__ = ("length", "number", "position", "problem", "record", "source", "tasks")

    def __init__(self, number: int, record: dict[str, Any], source: File) -> None:
        self.number, self.record, self.source = number, record, source
        length, tasks = as_int(record.get("length")), record.get("tasks")
        self.length = length if length is not None and 0 <= length < _MAX_LENGTH else None
        listed = tasks if isinstance(tasks, list) else [tasks]
        self.tasks = tuple([text for text in listed if isinstance(text, str)])
        self.problem: FormatError | None = None
        self.position = -1

    @property
    def name(self) -> str:
        return f"episode_{self.number:06d}"

    def own_meta(self) -> dict[str, Any]:
        own = {key: self.record[key] for key in _meta_keys(tuple(self.record))}
        own["episode_index"], own["tasks"] = self.number, self.tasks
        return own


@functools.lru_cache(maxsize=16)
def _meta_keys(keys: tuple[str, ...]) -> list[str]:
    return [key for key in keys if not key.startswith(PLUMBING)]


def list_episodes(layout: FileLayout) -> tuple[list[Listed], dict[str, FormatError]]:
    """The episodes by rising number, and by name, the parts of the list that are unreadable."""
    episodes: dict[int, Listed] = {}
    unreadable: dict[str, FormatError] = {}
    for name in _list_names(layout):
        try:
            source, records = _read_records(layout, name)
        except FormatError as error:
            unreadable[name] = error
            continue
        for line, record in enumerate(records, 1):
            number = as_int(record.get("episode_index"))
            if number is None or not 0 <= number < 2**62:
                unreadable[f"record {line} of {name}"] = bad_record(record, "episode_index")
            elif number not in episodes:
                episodes[number] = Listed(number, record, source)
            elif record != episodes[number].record:
                episodes[number].problem = FormatError(
                    f"{source.path} lists it twice, with differing records. Remove the wrong one."
                )
    if unreadable and not episodes:
        raise next(iter(unreadable.values())).within(layout.root.path)
    return [episodes[number] for number in sorted(episodes)], unreadable


def first_in_each_table(episodes: Sequence[Listed], layout: FileLayout) -> Sequence[Listed]:
    """The episodes that the list puts in another table than the one before them."""
    if not layout.is_packed:
        return episodes
    by_table = itertools.groupby(
        episodes, lambda e: (e.record.get("data/chunk_index"), e.record.get("data/file_index"))
    )
    return [next(alike) for _, alike in by_table]


def list_tasks(layout: FileLayout) -> dict[int, str]:
    """Each text by its `task_index`, in rising order."""
    name = "meta/tasks.parquet" if layout.is_packed else "meta/tasks.jsonl"
    source, records = _read_records(layout, name)
    tasks: dict[int, str] = {}
    for record in records:
        number = as_int(record.get("task_index"))
        texts = (record.get(name) for name in _TASK_COLUMNS)
        text = next((text for text in texts if isinstance(text, str)), None)
        if number is not None and text is not None and tasks.setdefault(number, text) != text:
            raise FormatError(
                f"task_index {number} is both {tasks[number]!r} and {text!r}. "
                "Remove the wrong one.",
                file=source.path,
            )
    return dict(sorted(tasks.items()))


def _list_names(layout: FileLayout) -> list[str]:
    names = layout.parquet_names("meta/episodes") if layout.is_packed else ["meta/episodes.jsonl"]
    if not names:
        raise FormatError(
            "the list of episodes, chunk-*/file-*.parquet, is missing. Download the whole folder "
            "`meta`. If this is a recording of your own, it has no episodes yet, or its recorder "
            "did not call `finalize()`.",
            file=(layout.root / "meta/episodes").path,
        )
    return names


def _read_records(layout: FileLayout, name: str) -> tuple[File, list[dict[str, Any]]]:
    file = (layout.root / name).file()
    if not layout.is_packed:
        return file, read_json_lines(file)
    with open_table(file, "lerobot") as table:
        names = [name for name in table.schema.names if not name.startswith("stats/")]
        columns = {name: values.to_pylist() for name, values in table.read(names).items()}
    return file, [dict(zip(columns, row)) for row in zip(*columns.values())]


class TaskResolver:
    """Goes by the rows, as LeRobot does, unless the list shows that they may be another task's.

    Attributes:
        texts: By their `task_index`.
    """

    def __init__(self, reader: Reader, texts: Mapping[int, str], episodes: Sequence[Listed]):
        self.texts, self._reader, self._episodes = texts, reader, episodes
        self._source = reader.options.options.get("tasks_from")
        if self._source not in (None, "steps", "episodes"):
            raise ValueError(
                f"The option 'tasks_from' must be 'steps' or 'episodes', not {self._source!r}."
            )

    def is_plain(self, episode: Listed, text: str | None) -> bool:
        """Whether there is no doubt of an episode whose rows all have this task."""
        return text is not None and (not episode.tasks or text in episode.tasks)

    def of(
        self, episode: Listed, numbers: np.ndarray | None
    ) -> tuple[dict[str, Any], list[str] | None]:
        """Its meta, and the task at each step if that changes. `numbers` is its `task_index`."""
        only = episode.tasks[0] if len(episode.tasks) == 1 else None
        if numbers is None or (only is not None and self._source == "episodes"):
            return {"task": only}, None
        is_steady = (numbers == numbers[0]).all()
        try:
            texts = [self.texts[n] for n in (numbers[:1] if is_steady else numbers).tolist()]
        except KeyError as error:
            if is_steady and only is not None:
                return {"task": only}, None
            raise FormatError(
                f"has the task_index {error.args[0]}, which the list of tasks in `meta` lacks. "
                "Add it there, or download the list again."
            ) from None
        meta = task_meta(episode, texts)
        if episode.tasks and set(texts).isdisjoint(episode.tasks):
            meta |= self._settled(episode, tuple(dict.fromkeys(texts)))
        return meta, None if is_steady else texts

    def _settled(self, episode: Listed, texts: tuple[str, ...]) -> dict[str, Any]:
        """For an episode whose rows have none of the tasks that the list gives it."""
        if self._source == "steps":
            return {"tasks": texts}
        both = (
            f"its rows have the task {listing(texts, 3)}, but {episode.source.path} gives it "
            f"{listing(episode.tasks, 3)}"
        )
        # Not all of its tasks need be reworded: GR00T lists "valid" beside the instruction.
        if not self._in_table.issuperset(episode.tasks) and self._in_list.isdisjoint(texts):
            message = (
                f"{both}. The task was reworded in one of the two lists; going by the rows, as "
                "LeRobot does."
            )
            self._reader.notice(REMARK, message, episode=episode.name)
            return {}
        self._reader.corrected("skipped episodes whose two task labels disagree", _BY_ROWS)
        by_list = ", or options={'tasks_from': 'episodes'}" if len(episode.tasks) == 1 else ""
        raise FormatError(
            f"{both}. A merge that does not renumber `task_index` does this. Say which is right, "
            f"with {_BY_ROWS}, which is how LeRobot reads it{by_list}."
        )

    @cached_property
    def _in_table(self) -> set[str]:
        return set(self.texts.values())

    @cached_property
    def _in_list(self) -> set[str]:
        return {text for episode in self._episodes for text in episode.tasks}


def task_meta(episode: Listed, texts: Sequence[str]) -> dict[str, Any]:
    if episode.tasks:
        return {"task": texts[0]}
    # LeRobot's image-to-video tool drops the list of each episode's tasks.
    return {"task": texts[0], "tasks": tuple(dict.fromkeys(texts))}


def exported_info(root: Location) -> dict[str, Any] | None:
    """`None` if the dataset is no export of ours."""
    if (file := (root / MARK).find()) is None:
        return None
    stored = read_json(file)
    try:
        return {**from_json(stored.get("info", {}))}
    except MALFORMED as error:
        raise _damaged("`info`", file.path) from error


def exact_meta(record: Mapping[str, Any], file: str) -> dict[str, Any]:
    if not (text := record.get(EXACT_META)):
        return {}
    try:
        return {**from_json(json.loads(text))}
    except MALFORMED as error:
        raise _damaged(f"column {EXACT_META!r}", file) from error


def _damaged(what: str, file: str) -> FormatError:
    return FormatError(
        f"its {what} is not as jaxtraj wrote it. Restore the file, or export the dataset again.",
        file=file,
    )
