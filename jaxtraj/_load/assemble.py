"""Building `Episodes` whose columns still read from the dataset's files."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from jaxtraj._base.errors import place
from jaxtraj._base.paths import root
from jaxtraj._columns.column import TEXT
from jaxtraj._columns.dtypes import common_dtype, is_numeric, native
from jaxtraj._columns.fill import UnreadableEpisodes
from jaxtraj._columns.resize import ResizedArray, Size
from jaxtraj._columns.stored import SlicedArray, StoredArray
from jaxtraj._columns.streamed import StreamedColumn
from jaxtraj._episodes.episodes import Episodes
from jaxtraj._episodes.implied import implied_leaf
from jaxtraj._episodes.leaf import Leaf
from jaxtraj._episodes.selection import deciding_keys
from jaxtraj._episodes.tasks import UNKNOWN_TASK, Tasks, numbering
from jaxtraj._load.catalog import Choice, Described
from jaxtraj._load.leaf_plan import LeafPlan


@dataclasses.dataclass(frozen=True)
class Decoding:
    """The arguments of `load` that change a leaf's values. `resize` is by leaf, not by pattern."""

    dtypes: Mapping[str, Any]
    resize: Mapping[str, Size]
    options: Mapping[str, Any]


def assemble(
    described: Sequence[Described],
    plan: LeafPlan,
    choice: Choice,
    decoding: Decoding,
    task_texts: Iterable[str],
    info: Mapping[str, Any],
) -> Episodes:
    present = described[0].contents.arrays
    sources = {p: source for p, source in plan.sources.items() if not source or source in present}
    columns = _Columns(described, decoding, [path for path, source in sources.items() if source])
    meta = [episode.meta for episode in described]
    tasks = _tasks(described, choice, task_texts)
    leaves = {}
    for path, source in sources.items():
        if source is None:
            leaves[path] = implied_leaf(path, {}, meta, tasks)
        elif path not in plan.is_implied:
            leaves[path] = _stored_leaf(columns.get(path, source), described[0], choice, plan)
        elif root(source) == "next_obs":
            column = columns.get(path, source, last_row_only=True)
            leaves[path] = Leaf(column, column.starts, stride=0)
        else:
            observation = _stored_leaf(columns.get(path, source), described[0], choice, plan)
            leaves[path] = implied_leaf(path, {source: observation}, meta, tasks)
    return Episodes(leaves, meta, tasks, info, "none")


def _stored_leaf(column: StreamedColumn, first: Described, choice: Choice, plan: LeafPlan) -> Leaf:
    top, last_rows = root(column.key), column.starts + column.counts - 1
    if top != "obs":
        starts = column.starts + (0 if top in first.reader.with_obs else choice.first_step)
        return Leaf(column, starts, final=last_rows if top == "next_obs" else None)
    has_terminal = bool(column.counts[0] > first.meta["length"])
    final = None if column.key in plan.has_stored_next else last_rows
    return Leaf(column, column.starts, final=final, has_terminal=has_terminal)


class _Columns:
    """Makes each column once, so that `obs` and its views share one."""

    def __init__(
        self, described: Sequence[Described], decoding: Decoding, paths: list[str]
    ) -> None:
        self._described = described
        self._owners = [(episode.entry.file, episode.entry.name) for episode in described]
        self._options = sorted(decoding.options.items())
        keys = deciding_keys("dtypes", decoding.dtypes, paths)
        self._dtypes = {path: decoding.dtypes[key] for path, key in keys.items()}
        self._sizes = decoding.resize
        self._made: dict[tuple[Any, ...], StreamedColumn] = {}

    def get(self, path: str, source: str, last_row_only: bool = False) -> StreamedColumn:
        arrays = [cast(StoredArray, e.contents.arrays[source]) for e in self._described]
        dtype = self._dtype(path, source, arrays)
        size = self._sizes.get(path)
        identity = source, dtype, size, last_row_only
        if identity not in self._made:
            if size is not None:
                arrays = [array.resized(size) or ResizedArray(array, size) for array in arrays]
            if last_row_only:
                arrays = [SlicedArray(a, a.shape[0] - 1, a.shape[0]) for a in arrays]
            variant = [self._options, size, last_row_only]
            self._made[identity] = StreamedColumn(arrays, dtype, source, self._owners, variant)
        return self._made[identity]

    def _dtype(self, path: str, source: str, arrays: list[StoredArray]) -> np.dtype:
        counts = collections.Counter(array.dtype for array in arrays)
        if path in self._dtypes and TEXT not in counts:
            dtype = native(np.dtype(self._dtypes[path]))
            if not is_numeric(dtype):
                raise ValueError(f"`dtypes` gives {path!r} the type {dtype}; it must be numeric.")
            return dtype
        common, misfits = counts.most_common(1)[0][0], set()
        for dtype, _ in counts.most_common():
            if (wider := common_dtype([common, dtype])) is None:
                misfits.add(dtype)
            else:
                common = wider
        if misfits:
            raise UnreadableEpisodes(
                {
                    number: f"{place(*self._owners[number], source)}: is {array.dtype}, but "
                    f"{common} in other episodes, and no type holds both exactly. Choose one with "
                    f"dtypes={{{path!r}: ...}}."
                    for number, array in enumerate(arrays)
                    if array.dtype in misfits
                }
            )
        return common


def _tasks(described: Sequence[Described], choice: Choice, texts: Iterable[str]) -> Tasks:
    tasks = Tasks.of([episode.meta["task"] for episode in described], texts)
    changing = [e.contents.step_tasks for e in described if e.contents.step_tasks is not None]
    if not changing:
        return tasks
    numbers = numbering(
        [*tasks.texts, *(text for steps in changing for text in dict.fromkeys(steps))]
    )
    ids = []
    for episode in described:
        length, steps = episode.meta["length"], episode.contents.step_tasks
        if steps is None:
            ids.append(np.full(length, numbers.get(episode.meta["task"], UNKNOWN_TASK), np.int32))
        else:
            kept = steps[choice.first_step : choice.first_step + length]
            ids.append(np.fromiter(map(numbers.__getitem__, kept), np.int32, length))
    lengths = np.array([len(part) for part in ids])
    return Tasks(tuple(numbers), Leaf.per_step(np.concatenate(ids), lengths))
