"""The dataset's own lists of episodes and tasks."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from jaxtraj._base.errors import FormatError
from jaxtraj._base.loose_values import as_int
from jaxtraj._containers.arrow.table import open_table
from jaxtraj._formats.lerobot.layout import Layout, bad_record
from jaxtraj._io.files import File
from jaxtraj._io.metadata import read_json_lines

# Where the episode's rows and frames are, and statistics: of no use as meta.
PLUMBING = ("stats/", "data/", "videos/", "meta/", "dataset_from_index", "dataset_to_index")
# The text is a pandas index, which older writers left unnamed.
_TASK_COLUMNS = ("task", "__index_level_0__")
_MAX_LENGTH = 2**31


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


def list_episodes(layout: Layout) -> tuple[list[Listed], dict[str, FormatError]]:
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


def first_in_each_table(episodes: Sequence[Listed], layout: Layout) -> Sequence[Listed]:
    """The episodes that the list puts in another table than the one before them."""
    if not layout.is_packed:
        return episodes
    by_table = itertools.groupby(
        episodes, lambda e: (e.record.get("data/chunk_index"), e.record.get("data/file_index"))
    )
    return [next(alike) for _, alike in by_table]


def list_tasks(layout: Layout) -> dict[int, str]:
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


def _list_names(layout: Layout) -> list[str]:
    names = layout.parquet_names("meta/episodes") if layout.is_packed else ["meta/episodes.jsonl"]
    if not names:
        raise FormatError(
            "the list of episodes, chunk-*/file-*.parquet, is missing. Download the whole folder "
            "`meta`. If this is a recording of your own, it has no episodes yet, or its recorder "
            "did not call `finalize()`.",
            file=(layout.root / "meta/episodes").path,
        )
    return names


def _read_records(layout: Layout, name: str) -> tuple[File, list[dict[str, Any]]]:
    file = (layout.root / name).file()
    if not layout.is_packed:
        return file, read_json_lines(file)
    with open_table(file, "lerobot") as table:
        names = [name for name in table.schema.names if not name.startswith("stats/")]
        columns = {name: values.to_pylist() for name, values in table.read(names).items()}
    return file, [dict(zip(columns, row)) for row in zip(*columns.values())]
