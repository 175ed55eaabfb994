"""The dataset's own lists of episodes and tasks."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import Any

from jaxtraj._base.errors import FormatError
from jaxtraj._base.loose_values import as_int
from jaxtraj._containers.arrow.table import open_table
from jaxtraj._formats.lerobot.layout import Layout, bad_record, data_file
from jaxtraj._io.files import File
from jaxtraj._io.locations import Location
from jaxtraj._io.metadata import read_json_lines

# Where the episode's rows and frames are, and statistics: of no use as meta.
_PLUMBING = ("stats/", "data/", "videos/", "meta/", "dataset_from_index", "dataset_to_index")
# The text is a pandas index, which older writers left unnamed.
_TASK_COLUMNS = ("task", "__index_level_0__")
_MAX_LENGTH = 2**31


@dataclasses.dataclass
class Listed:
    """An episode's record.

    Attributes:
        number: Its `episode_index`.
        source: The file that lists it.
        problem: Why the record cannot be used.
    """

    number: int
    record: dict[str, Any]
    source: File
    problem: FormatError | None = None

    @property
    def length(self) -> int | None:
        length = as_int(self.record.get("length"))
        return length if length is not None and 0 <= length < _MAX_LENGTH else None

    @property
    def tasks(self) -> tuple[str, ...]:
        """In no particular order."""
        tasks = self.record.get("tasks")
        return tuple(
            t for t in (tasks if isinstance(tasks, list) else [tasks]) if isinstance(t, str)
        )

    def own_meta(self) -> dict[str, Any]:
        own = {key: value for key, value in self.record.items() if not key.startswith(_PLUMBING)}
        return own | {"episode_index": self.number, "tasks": self.tasks}


def list_episodes(layout: Layout) -> tuple[list[Listed], dict[str, FormatError]]:
    """The episodes by rising number, and by name, the parts of the list that are unreadable."""
    episodes: dict[int, Listed] = {}
    unreadable: dict[str, FormatError] = {}
    for path, read in _lists(layout):
        name = os.path.relpath(path, layout.root).replace(os.sep, "/")
        try:
            source, records = read(path)
        except FormatError as error:
            unreadable[name] = error
            continue
        for place, record in enumerate(records, 1):
            number = as_int(record.get("episode_index"))
            if number is None or not 0 <= number < 2**62:
                unreadable[f"record {place} of {name}"] = bad_record(record, "episode_index")
            elif number not in episodes:
                episodes[number] = Listed(number, record, source)
            elif record != episodes[number].record:
                episodes[number].problem = FormatError(
                    f"{path} lists it twice, with differing records. Remove the wrong one."
                )
    if unreadable and not episodes:
        raise next(iter(unreadable.values())).within(layout.root)
    return [episodes[number] for number in sorted(episodes)], unreadable


def list_tasks(layout: Layout) -> dict[int, str]:
    """Each text by its `task_index`, in rising order."""
    if layout.is_packed:
        path = layout.path("meta", "tasks.parquet")
        _, records = _parquet_records(path)
    else:
        path = layout.path("meta", "tasks.jsonl")
        records = read_json_lines(Location(path).file())
    tasks: dict[int, str] = {}
    for record in records:
        number = as_int(record.get("task_index"))
        texts = (record.get(name) for name in _TASK_COLUMNS)
        text = next((text for text in texts if isinstance(text, str)), None)
        if number is not None and text is not None and tasks.setdefault(number, text) != text:
            raise FormatError(
                f"task_index {number} is both {tasks[number]!r} and {text!r}. "
                "Remove the wrong one.",
                file=path,
            )
    return dict(sorted(tasks.items()))


_Records = tuple[File, list[dict[str, Any]]]


def _lists(layout: Layout) -> Iterator[tuple[str, Callable[[str], _Records]]]:
    if not layout.is_packed:
        yield layout.path("meta", "episodes.jsonl"), _json_records
        return
    if not (paths := layout.parquet_files("meta", "episodes")):
        raise FormatError(
            "the list of episodes, chunk-*/file-*.parquet, is "
            "missing. Download the whole folder `meta`. If this is a recording of your own, it "
            "has no episodes yet, or its recorder did not call `finalize()`.",
            file=layout.path("meta", "episodes"),
        )
    yield from ((path, _parquet_records) for path in paths)


def _json_records(path: str) -> _Records:
    file = Location(path).file()
    return file, read_json_lines(file)


def _parquet_records(path: str) -> _Records:
    file = data_file(path)
    with open_table(file, "lerobot") as table:
        names = [name for name in table.schema.names if not name.startswith("stats/")]
        columns = {name: values.to_pylist() for name, values in table.read(names).items()}
    return file, [dict(zip(columns, row)) for row in zip(*columns.values())]
