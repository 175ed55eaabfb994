"""From a catalog to `Episodes` whose leaves still read from the dataset's files.

Each stored array is joined over the episodes once, and `obs`, `next_obs` and `goal_obs` are views
of the same rows. The leaves of a saved mixture get back what they knew of its parts.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from jaxtraj._arrays.array import TEXT, Array
from jaxtraj._arrays.dtypes import common_dtype, is_numeric, native
from jaxtraj._arrays.fill import UnreadableEpisodes
from jaxtraj._arrays.resize import ResizedArray, Size
from jaxtraj._arrays.streamed import StreamedArray
from jaxtraj._arrays.views import ReorderedArray, RepeatedRow
from jaxtraj._base.errors import FormatError, SelectionError, Unsupported
from jaxtraj._base.paths import reroot, root, under
from jaxtraj._base.segments import starts_of
from jaxtraj._episodes.agreement import Orders
from jaxtraj._episodes.episodes import Episodes
from jaxtraj._episodes.implied import (
    dataset_id_leaf,
    implied_leaf,
    padded_task_ids,
    present_leaf,
    with_present,
)
from jaxtraj._episodes.kinds import kind_of
from jaxtraj._episodes.leaf import Leaf
from jaxtraj._episodes.meta import Meta
from jaxtraj._episodes.mixture import part_names
from jaxtraj._episodes.selection import STEP_VALID, deciding_keys
from jaxtraj._episodes.tasks import UNKNOWN_TASK, Tasks, are_flags, numbering, valid_leaf
from jaxtraj._load.catalog import Catalog, Described
from jaxtraj._load.consistency import consistent, joined
from jaxtraj._load.plan import LeafPlan, leaf_sizes, plan_leaves, stored_sizes, without_images
from jaxtraj._load.renaming import OpenDataset
from jaxtraj._load.request import Problems, Request
from jaxtraj._load.subtasks import join_subtasks

# An episode that lacks a leaf keeps this many rows in its column, so that the column's episodes
# stay those of the load. `with_absent_zeroed` moves it off them when the load is finished.
_ROWS_OF_ABSENT = 2


def assemble(catalog: Catalog, request: Request, problems: Problems) -> Episodes:
    """Describes the chosen episodes, decides on the leaves, and keeps the episodes that agree.

    An episode whose dtype cannot be joined with the others' shows only when the columns are made.
    With `on_error="skip"`, they are then made again without it.
    """
    request.selection = request.selection.with_defaults(catalog.default_paths())
    selection, cameras = request.selection, catalog.cameras()
    wanted = without_images(selection, cameras)
    described = catalog.describe(wanted.filter(catalog.opt_in))
    subtasks = join_subtasks(catalog, described, request.rename)
    plan = plan_leaves(described, request, cameras)
    catalog.used = plan.stored
    sizes = leaf_sizes(request.resize, plan, described, request.rename)
    resized = stored_sizes(sizes, plan)
    described = consistent(described, plan.stored, problems, resized, selection.keys)
    _require_terminals(described, plan)
    texts = list(catalog.tasks(numbered="task_id" in plan.is_implied))
    # `jaxtraj info` describes also what cannot be joined, which is how to find out why.
    orders: Mapping[OpenDataset, Orders] = {}
    if request.gives_values:
        orders, info = joined(catalog, described, request.rename)
    else:
        info = catalog.info()
    while True:
        try:
            return _episodes(described, plan, request, sizes, orders, texts, info | subtasks)
        except UnreadableEpisodes as damage:
            for number, error in sorted(damage.errors.items()):
                problems.add(error, described[number].entry.file, described[number].entry.name)
            described = [e for number, e in enumerate(described) if number not in damage.errors]


def _require_terminals(described: Sequence[Described], plan: LeafPlan) -> None:
    """`align` would give `next_obs` to all files, but would pair one kind of them wrongly."""
    files = {episode.align: episode.entry.file for episode in described}
    if len(files) > 1 and "next_obs" in map(root, plan.is_implied):
        plain = files.pop(None)
        raise SelectionError(
            f"{plain}: has no terminal observation for `next_obs`, while {files.popitem()[1]} "
            "gets one from its format's own alignment. Load files of the first kind apart, with "
            "align='drop_last_action', and join the two with `concat`."
        )


def _episodes(
    described: Sequence[Described],
    plan: LeafPlan,
    request: Request,
    sizes: Mapping[str, Size],
    orders: Mapping[OpenDataset, Orders],
    task_texts: Iterable[str],
    info: Mapping[str, Any],
) -> Episodes:
    present = described[0].contents.arrays
    sources = {p: source for p, source in plan.sources.items() if not source or source in present}
    stored = [path for path, source in sources.items() if source]
    padding = _Padding(described)
    columns = _ColumnMaker(described, request, sizes, orders, stored, padding)
    steps = _StepRows(described, plan)
    meta = [episode.meta for episode in described]
    tasks = _tasks(described, task_texts)
    if request.gives_values:
        tasks = tasks.with_valid(_validity(described))

    leaves = {}
    for path, source in sources.items():
        if source is None and path == "task_id" and padding:
            leaves[path] = padded_task_ids(tasks, meta)
        elif source is None:
            leaves[path] = implied_leaf(path, {}, meta, tasks)
        elif path not in plan.is_implied and not columns.is_constant(source):
            leaves[path] = padding.applied_to(steps.leaf(columns.get(path, source)))
        elif root(source) != "obs":  # A constant, or a goal that is the last stored `next_obs`.
            column = columns.get(path, source, last_row_only=True)
            leaves[path] = padding.applied_to(Leaf(column, column.starts, stride=0))
        else:
            observation = padding.applied_to(steps.leaf(columns.get(path, source)))
            leaves[path] = implied_leaf(path, {source: observation}, meta, tasks)
    for new, old in sorted(request.rename.items()):  # An action stays one under any name.
        for path in [path for path in leaves if under(path, new)]:
            kind = kind_of(old + path[len(new) :], leaves[path])
            leaves[path] = leaves[path].replace(kind=kind)
    return Episodes(_with_mixture_keys(leaves, meta, info, request), meta, tasks, info, "none")


class _StepRows:
    """Which rows of a column are the episodes' steps.

    A column has all rows as stored, and `align` copies none. It only has the leaves that go with
    the action begin one row later, or leaves an episode's last row beyond its steps. For an
    observation, such a row is the terminal one.
    """

    def __init__(self, described: Sequence[Described], plan: LeafPlan) -> None:
        first = described[0]
        self._plan = plan
        self._first_length = first.meta["length"]
        self._first_steps = np.array([episode.first_step for episode in described], np.int64)
        # What goes with the action matters only to a dataset whose first action is dropped.
        self._shifted = described[int(self._first_steps.argmax())].dataset
        self._is_aligned_alike = all(episode.align == first.align for episode in described)

    def leaf(self, column: StreamedArray) -> Leaf:
        path = column.key
        starts = column.starts + (0 if self._shifted.is_observed(path) else self._first_steps)
        last_rows = column.starts + column.counts - 1
        # The goal is the last of the stored `next_obs`, or else of `obs`, unless it is stored.
        is_last_observed = root(path) == "next_obs" or (
            root(path) == "obs" and path not in self._plan.has_stored_next
        )
        is_apart = is_last_observed and reroot(path, "goal_obs") in self._plan.own_goals
        final = last_rows if is_last_observed and not is_apart else None
        has_row_beyond = bool(starts[0] + self._first_length <= last_rows[0])
        has_terminal = root(path) == "obs" and self._is_aligned_alike and has_row_beyond
        return Leaf(column, starts, 1, final, has_terminal, has_goal_apart=is_apart)


class _Padding:
    """What the chosen episodes say of their padding. It is false for an ordinary dataset."""

    def __init__(self, described: Sequence[Described]) -> None:
        self._described = described
        self._is_padded = any(episode.contents.padding is not None for episode in described)

    def __bool__(self) -> bool:
        return self._is_padded

    def lacks(self, source: str) -> np.ndarray:
        return self._table(source, 1)[0] == 0

    def applied_to(self, leaf: Leaf) -> Leaf:
        """A leaf of a stored column, with its widths and the terminal rows that are real."""
        column = leaf.column
        if not (self and isinstance(column, StreamedArray)):
            return leaf
        widths, is_real = self._table(column.key, leaf.full_width)
        if root(column.key) != "obs":
            return leaf.replace(widths=widths)
        lengths = [episode.meta["length"] for episode in self._described]
        terminals = (column.counts > lengths) & (is_real > 0)
        has_terminal = bool((terminals | (widths == 0)).all())
        some = terminals if terminals.any() and not has_terminal else None
        return leaf.replace(widths=widths, has_terminal=has_terminal, some_terminals=some)

    def _table(self, source: str, width: int) -> np.ndarray:
        entries = ((e.contents.padding or {}).get(source, (width, True)) for e in self._described)
        return np.array(list(entries), np.int64).T


class _ColumnMaker:
    """Makes each column once, so that `obs` and its views share one.

    A column is one stored path's rows of all episodes, end to end. Episodes may share their
    arrays, as when a file holds thousands, so a column lists each array once, and for each episode
    a span: the array's number, the first row there, and the number of rows.
    """

    def __init__(
        self,
        described: Sequence[Described],
        request: Request,
        sizes: Mapping[str, Size],
        orders: Mapping[OpenDataset, Orders],
        paths: list[str],
        padding: _Padding,
    ) -> None:
        self._padding = padding
        self._owners = [(episode.entry.file, episode.entry.name) for episode in described]
        # Episodes that share their arrays have the very same dict of them.
        contents = [episode.contents for episode in described]
        self._groups = list({id(own.arrays): own.arrays for own in contents}.values())
        numbers = {id(arrays): number for number, arrays in enumerate(self._groups)}
        self._orders = {
            numbers[id(episode.contents.arrays)]: orders[episode.dataset]
            for episode in described
            if episode.dataset in orders
        }
        self._is_shared = np.array([own.start is not None for own in contents])
        self._spans = np.array(
            [(numbers[id(own.arrays)], own.start or 0, own.length) for own in contents], np.int64
        ).T
        self._options = sorted(request.options.items())
        if request.rename:  # The same path may now be another array.
            self._options.append(("rename", sorted(request.rename.items())))
        keys = deciding_keys("dtypes", request.dtypes, paths)
        self._dtypes = {path: request.dtypes[key] for path, key in keys.items()}
        self._sizes = sizes
        self._made: dict[tuple[Any, ...], StreamedArray] = {}

    def is_constant(self, source: str) -> bool:
        is_repeated = (isinstance(group[source], RepeatedRow) for group in self._groups)
        return root(source) not in ("obs", "next_obs") and all(is_repeated)

    def get(self, path: str, source: str, last_row_only: bool = False) -> StreamedArray:
        arrays = [cast(Array, group[source]) for group in self._groups]
        dtype = self._dtype(path, source, arrays)
        size = self._sizes.get(path)
        identity = source, dtype, size, last_row_only
        if identity not in self._made:
            numbers, firsts, counts = spans = self._spans.copy()
            whole = np.array([array.shape[0] for array in arrays], np.int64)[numbers]
            np.copyto(counts, whole, where=~self._is_shared)
            if self._padding:
                np.minimum(counts, _ROWS_OF_ABSENT, out=counts, where=self._padding.lacks(source))
            if last_row_only:
                firsts += counts - 1
                counts[:] = 1
            if size is not None:
                arrays = [array.resized(size) or ResizedArray(array, size) for array in arrays]
            variant: list[Any] = [self._options, size, last_row_only]
            for number, orders in self._orders.items():
                if source in orders:
                    arrays[number] = ReorderedArray(arrays[number], orders[source])
                    variant.append([number, orders[source]])
            self._made[identity] = StreamedArray(
                arrays, spans, dtype, source, self._owners, variant
            )
        return self._made[identity]

    def _dtype(self, path: str, source: str, arrays: list[Array]) -> np.dtype:
        """As `dtypes` says, or else the most common one, widened to hold the others exactly."""
        counts: collections.Counter[np.dtype] = collections.Counter()
        for array, episodes in zip(arrays, np.bincount(self._spans[0]).tolist()):
            counts[array.dtype] += episodes
        if path in self._dtypes and TEXT not in counts:
            dtype = native(np.dtype(self._dtypes[path]))
            if not is_numeric(dtype):
                raise ValueError(f"`dtypes` gives {path!r} the type {dtype}; it must be numeric.")
            return dtype
        common, misfits = counts.most_common(1)[0][0], set()
        for dtype, _ in counts.most_common():
            wider = common_dtype([common, dtype])
            if wider is None:
                misfits.add(dtype)
            else:
                common = wider
        if misfits:
            remedy = f"Choose one with dtypes={{{path!r}: ...}}."
            if TEXT in counts:
                remedy = "Leave the key out of `keys`, or the episode out with on_error='skip'."
            raise UnreadableEpisodes(
                {
                    episode: FormatError(
                        f"is {arrays[number].dtype}, but {common} in other episodes, and no type "
                        f"holds both exactly. {remedy}"
                    ).within(*self._owners[episode], source)
                    for episode, number in enumerate(self._spans[0].tolist())
                    if arrays[number].dtype in misfits
                }
            )
        return common


def _tasks(described: Sequence[Described], texts: Iterable[str]) -> Tasks:
    """One number for each episode, unless some change their task; then one for each step."""
    tasks = Tasks.of([episode.meta["task"] for episode in described], texts)
    changing = {
        number: episode.contents.step_tasks
        for number, episode in enumerate(described)
        if episode.contents.step_tasks is not None
    }
    if not changing:
        return tasks
    numbers = numbering(
        [*tasks.texts, *(text for steps in changing.values() for text in dict.fromkeys(steps))]
    )
    lengths = np.array([episode.meta["length"] for episode in described])
    ids, starts = tasks.ids.column.take(tasks.ids.rows(lengths)), starts_of(lengths)
    for number, steps in changing.items():
        kept = steps[described[number].first_step :][: lengths[number]]
        ids[starts[number] :][: len(kept)] = [numbers.get(text, UNKNOWN_TASK) for text in kept]
    return Tasks(tuple(numbers), Leaf.per_step(ids, lengths))


def _validity(described: Sequence[Described]) -> Leaf | None:
    """From each episode's `step_valid`, if it has one, and from the edits."""
    load = functools.cache(lambda array: array.load().ravel())  # Episodes may share an array.
    found, errors = {}, {}
    for number, episode in enumerate(described):
        if episode.edit is None and STEP_VALID not in episode.contents.arrays:
            continue
        try:
            found[number] = _stored_validity(episode, load)
        except FormatError as error:
            errors[number] = error.within(episode.entry.file, episode.entry.name, STEP_VALID)
            continue
        if episode.edit is not None:
            episode.edit.mark(found[number])
    if errors:
        raise UnreadableEpisodes(errors)
    if all(flags.all() for flags in found.values()):
        return None
    lengths = np.array([episode.meta["length"] for episode in described])
    starts, valid = starts_of(lengths + 1), np.ones((lengths + 1).sum(), bool)
    for number, flags in found.items():
        valid[starts[number] :][: len(flags)] = flags
    return valid_leaf(valid, lengths)


def _stored_validity(episode: Described, load: Callable[[Array], np.ndarray]) -> np.ndarray:
    """For each step, and then for the terminal observation."""
    contents, length = episode.contents, episode.meta["length"]
    array = contents.arrays.get(STEP_VALID)
    if isinstance(array, FormatError) and not isinstance(array, Unsupported):
        raise array
    if not (isinstance(array, Array) and are_flags(array)):
        return np.ones(length + 1, bool)
    if not 0 <= contents.rows(array) - contents.length <= 1:
        raise FormatError(
            f"it has {contents.rows(array)} rows for {contents.length} steps. Give it one for each."
        )
    rows = load(array)[contents.start or 0 :][: contents.rows(array)]
    flags = np.append(rows, rows[-1])[: length + 1]
    flags[:length] &= rows[episode.first_step :][:length]  # The action may come from the next row.
    return flags


def _with_mixture_keys(
    leaves: Mapping[str, Leaf], meta: Sequence[Meta], info: Mapping[str, Any], request: Request
) -> dict[str, Leaf]:
    """With `present` and `dataset_id` made as `concat` makes them, where they were loaded."""
    made = dict(leaves)
    if "dataset_id" in made and not made["dataset_id"].stride and part_names(info):
        made["dataset_id"] = dataset_id_leaf(info, meta)
    mirrors = [
        path
        for path, leaf in leaves.items()
        if root(path) == "present" and not leaf.stride and leaf.widths is not None
    ]
    selection = request.selection
    is_as_saved = selection.keys == ("*",) and not selection.exclude and not request.rename
    asks_for_present = "*" in selection.keys or "present" in selection.keys
    is_whole = asks_for_present and not any(root(out) == "present" for out in selection.exclude)
    data = {path: leaf for path, leaf in made.items() if path not in mirrors}
    if mirrors and data and is_whole and not is_as_saved:
        return with_present(data)
    mirrored = {path: data.get(path.removeprefix("present/")) for path in mirrors}
    return made | {path: present_leaf(leaf) for path, leaf in mirrored.items() if leaf}
