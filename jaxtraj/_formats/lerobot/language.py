"""Subtasks, and the other rows of LeRobot's two language columns.

In `language_persistent` every step lists rows with a style, a text and a time, and a row holds
from its time until the next of its style. Older datasets have a `subtask_index` instead, which is
a row of `meta/subtasks.parquet`.
"""

import contextlib
import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.array import TEXT
from jaxtraj._base.errors import FormatError, Unsupported
from jaxtraj._base.threads import map_in_threads
from jaxtraj._containers.arrow.table import ArrowTable, open_table
from jaxtraj._containers.arrow.values import arrow, to_numpy
from jaxtraj._episodes.subtasks import NO_SUBTASK, SUBTASK_ID, numbered
from jaxtraj._formats.lerobot.info import DeclaredFeature, FileLayout
from jaxtraj._formats.lerobot.listing import Listed, first_in_each_table
from jaxtraj._formats.lerobot.table import StepTable
from jaxtraj._io.files import File

PERSISTENT, EVENTS = "language_persistent", "language_events"
_INDEX, _INDEX_TEXTS = "subtask_index", "meta/subtasks.parquet"
# Every step repeats all rows of its episode, so a whole column can take gigabytes.
_BLOCK_STEPS = 2048
_REPAIR = f"Repair the annotations, or leave {SUBTASK_ID!r} out of `keys`."

# A table's distinct texts, and each step's place in them.
_StepTexts = tuple[list[str], np.ndarray]


class Subtasks:
    """Each step's subtask.

    Attributes:
        numbers: Of each text, once `read` has found them.
    """

    def __init__(self, layout: FileLayout, known: Sequence[str]) -> None:
        self._layout = layout
        self.numbers = {text: number for number, text in enumerate(dict.fromkeys(known))}
        self._ids: dict[str, np.ndarray | FormatError] = {}

    @staticmethod
    def are_declared(layout: FileLayout) -> bool:
        declared = layout.info["features"]
        has_index = _INDEX in declared and (layout.root / _INDEX_TEXTS).exists()
        return SUBTASK_ID not in declared and (PERSISTENT in declared or has_index)

    def read(self, episodes: Sequence[Listed]) -> None:
        """Goes through all tables, so that any two selections number their subtasks alike."""
        layout = self._layout
        names = dict.fromkeys(layout.parquet_names("data"))
        for episode in first_in_each_table(episodes, layout):  # A web server lists no folder.
            with contextlib.suppress(FormatError):
                names[layout.name_of(episode.number, episode.record)] = None
        layout.root.look_up(names)
        files = list(filter(None, ((layout.root / name).find() for name in names)))
        texts = None if PERSISTENT in layout.info["features"] else _indexed_texts(layout)
        numbered(texts or (), self.numbers)
        for file, labels in zip(files, map_in_threads(lambda f: _labels(f, texts), files)):
            if isinstance(labels, FormatError):
                self._ids[file.path] = labels
            else:
                self._ids[file.path] = numbered(labels[0], self.numbers)[labels[1]]

    def feature(self) -> DeclaredFeature:
        """Without `read`, it only tells the shape."""
        return DeclaredFeature(SUBTASK_ID, SUBTASK_ID, "int32", (1,), {}, compute=self._of)

    def _of(self, episode: int, table: StepTable, rows: range) -> np.ndarray:
        if not self._ids:
            return np.zeros(len(rows), np.int32)
        if isinstance(ids := self._ids[table.file.path], FormatError):
            raise ids.within()
        return ids[rows.start : rows.stop]


def _indexed_texts(layout: FileLayout) -> list[str]:
    """LeRobot takes a `subtask_index` for a row's position, and the row's pandas index as text."""
    file = layout.file(_INDEX_TEXTS)
    with open_table(file, "lerobot") as table:
        columns = table.read(["subtask", "__index_level_0__", _INDEX])
    own = {name: values.to_pylist() for name, values in columns.items()}
    texts = own.get("subtask") or own.get("__index_level_0__") or []
    in_order = list(range(len(texts)))
    if own.get(_INDEX, in_order) != in_order or not all(isinstance(text, str) for text in texts):
        raise FormatError(
            f"it must have a text for each `{_INDEX}` from 0 on, in order. {_REPAIR}",
            file=file.path,
        )
    return texts


def _labels(file: File, indexed: list[str] | None) -> _StepTexts | FormatError:
    try:
        with open_table(file, "lerobot") as table:
            if (PERSISTENT if indexed is None else _INDEX) not in table.schema.names:
                return [NO_SUBTASK], np.zeros(table.rows, np.int32)
            return _from_language(table) if indexed is None else _from_index(table, indexed)
    except FormatError as error:
        return error


def _from_index(table: ArrowTable, texts: list[str]) -> _StepTexts:
    """Annotation tools put -1 or a null where there is no subtask."""
    column = table.read([_INDEX])[_INDEX]
    if not column.type.num_fields:
        column = column.cast("float64", safe=False).fill_null(-1)
    index = np.nan_to_num(to_numpy(column), nan=-1).astype(np.int64).ravel()
    if len(index) != table.rows or (index >= len(texts)).any():
        raise FormatError(
            f"{table.file.path} has a `{_INDEX}` that {_INDEX_TEXTS} lacks. {_REPAIR}"
        )
    return [*texts, *[NO_SUBTASK] * bool((index < 0).any())], np.where(index < 0, len(texts), index)


def _from_language(table: ArrowTable) -> _StepTexts:
    numbers: dict[str, int] = {}
    ids = np.empty(table.rows, np.int32)
    try:
        times, start = to_numpy(table.read(["timestamp"])["timestamp"]).ravel(), 0
        for block in _blocks(table, PERSISTENT):
            stop = start + len(block)
            texts, places = _active(block, times[start:stop])
            used, first, inverse = np.unique(places, return_index=True, return_inverse=True)
            numbered((texts[place] for place in used[first.argsort()]), numbers)
            ids[start:stop] = numbered((texts[place] for place in used), numbers)[inverse]
            start = stop
    except FormatError as error:
        raise FormatError(f"in {table.file.path}, {error}") from error
    except (arrow().ArrowException, AttributeError, KeyError, TypeError, ValueError) as error:
        raise FormatError(
            f"`{PERSISTENT}` of {table.file.path} is not as LeRobot writes it ({error!r}). "
            + _REPAIR
        ) from error
    return list(numbers), ids


def _blocks(table: ArrowTable, column: str) -> Iterator[Any]:
    for group in range(len(table.group_rows())):
        yield from table.blocks(column, group, _BLOCK_STEPS)


def _active(block: Any, times: np.ndarray) -> _StepTexts:
    """For each step, the latest subtask that has begun by its time."""
    compute, rows = arrow(module="pyarrow.compute"), block.flatten()
    places = np.zeros(len(block), np.int64)
    if not len(rows):  # The rows of a file that has none have no fields either.
        return [NO_SUBTASK], places
    is_subtask = compute.equal(rows.field("style").cast("string"), "subtask").fill_null(False)
    contents = rows.field("content").filter(is_subtask).cast("string").fill_null(NO_SUBTASK)
    contents = contents.dictionary_encode()
    own = to_numpy(contents.indices) + 1
    steps = to_numpy(compute.list_parent_indices(block).filter(is_subtask))
    # LeRobot casts both to float32, though its annotation pipeline stores the rows' as float64.
    begins = to_numpy(rows.field("timestamp").filter(is_subtask)).astype(np.float32)
    has_begun = begins <= times.astype(np.float32)[steps]
    latest = np.full(len(block), -np.inf, np.float32)
    np.maximum.at(latest, steps[has_begun], begins[has_begun])
    holds = begins == latest[steps]
    places[steps[holds]] = own[holds]
    if (ties := holds & (places[steps] != own)).any():
        raise FormatError(f"two subtasks of one episode begin at {begins[ties][0]:g} s. {_REPAIR}")
    return [NO_SUBTASK, *contents.dictionary.to_pylist()], places


def read_as_json(feature: DeclaredFeature) -> None:
    """Makes a language column a text leaf: each step's rows, as LeRobot's reader gives them."""

    @functools.lru_cache(maxsize=1)
    def texts_of(file: File) -> np.ndarray:
        with open_table(file, "lerobot") as table:
            if feature.name not in table.schema.names:
                raise Unsupported(f"{file.path} has no such column.")
            texts: list[str] = []
            for block in _blocks(table, feature.name):
                last = None
                for step in block:
                    is_new = last is None or not step.equals(last)
                    texts.append(json.dumps(step.as_py() or []) if is_new else texts[-1])
                    last = step
        return np.array(texts, TEXT)

    feature.refusal = None
    feature.compute = lambda episode, table, rows: texts_of(table.file)[rows.start : rows.stop]
