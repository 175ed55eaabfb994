"""The `Episodes` sequence."""

import copy
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, cast, overload

import numpy as np
from numpy.typing import NDArray

from jaxtraj._arrays.array import TEXT
from jaxtraj._base.arguments import CacheMode, OnLoadError, SaveFormat, whole_number
from jaxtraj._base.errors import SelectionError, listing, printable, warn
from jaxtraj._base.executors import Executor
from jaxtraj._base.lazy import cached_property
from jaxtraj._base.memory import available_memory, collection_paused, format_bytes, require_memory
from jaxtraj._base.paths import Tree, as_patterns, nest, root
from jaxtraj._episodes.agreement import with_names_moved, with_recomputed
from jaxtraj._episodes.corrections import following_leaves, with_corrections
from jaxtraj._episodes.cutting import (
    Cuts,
    cut_leaves,
    listed_cuts,
    segment_meta,
    stretches,
    valid_goals,
)
from jaxtraj._episodes.deriving import (
    EpisodeFunction,
    RowFunction,
    derived_leaves,
    filled,
    mapped_leaves,
)
from jaxtraj._episodes.implied import chosen_leaves, recount
from jaxtraj._episodes.leaf import Leaf, narrow_leaves
from jaxtraj._episodes.meta import (
    SEGMENT_OF,
    FrozenDict,
    Meta,
    having,
    make_meta,
    plain,
    with_steps,
)
from jaxtraj._episodes.mixture import regrouped
from jaxtraj._episodes.selection import STEP_VALID
from jaxtraj._episodes.split import held_out
from jaxtraj._episodes.subsampling import (
    Reduction,
    subsample_corrections,
    subsampled_info,
    subsampled_leaves,
    subsampled_lengths,
    without_restated_actions,
)
from jaxtraj._episodes.subtasks import SUBTASK_ID, SUBTASKS, holding, numbered, subtasks_in
from jaxtraj._episodes.tasks import Tasks, are_flags, numbering, valid_in_groups
from jaxtraj._episodes.values import (
    Positions,
    as_indices,
    counts_for,
    meta_rows,
    require_settable,
    require_tree,
)

Counts = int | Sequence[int] | np.ndarray | Mapping[str, int]

_MOST_LEAVES_SHOWN = 16
READ_LESS = "Take fewer episodes or keys, or go through the episodes one at a time."
# By `id`. A save asks these before it replaces a folder, which one of them may still read from.
_LIVE: "weakref.WeakValueDictionary[int, Episodes]" = weakref.WeakValueDictionary()


class Displayable(Protocol):
    """What a notebook shows as HTML."""

    def _repr_html_(self) -> str: ...


class Episodes(Sequence[Tree]):
    """An immutable sequence of episodes, each a tree of arrays of shape `(T, ...)`.

    A tree is nested dicts, each array in it is a leaf, and T is the episode's number of steps.

    Get one from `load`, `from_episodes`, `from_steps` or `concat`. Subsets share storage with
    their parent, and arrays that are views of it are read-only. To JAX it is the list of its
    episodes, so `jax.tree.map(f, episodes)` returns a list of trees.

    Examples:
        >>> episodes = jaxtraj.load("demo.h5")
        >>> episodes[0]["action"].shape
        (74, 4)
        >>> len(episodes[2:8]), len(episodes[[4, 1]])
        (6, 2)
    """

    __module__ = "jaxtraj"

    def __init__(
        self,
        leaves: Mapping[str, Leaf],
        meta: Sequence[Meta],
        tasks: Tasks,
        info: Mapping[str, Any],
        cache: str,
        origins: Sequence[Meta] | None = None,
        places: np.ndarray | None = None,
    ) -> None:
        self._leaves = dict(leaves)
        self._meta = tuple(meta)
        self._tasks = tasks
        self._info = FrozenDict(info)
        self._cache = cache
        # Each episode's meta as it was loaded or built, by which `split` knows a repeat.
        self._origins = self._meta if origins is None else tuple(origins)
        # For each, the steps that `trim` has taken off its start, and the k of `subsample`.
        self._places = np.tile([0, 1], (len(self._meta), 1)) if places is None else places
        _LIVE[id(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        """Small leaves go by value, with only their own rows; large ones as references."""
        narrow = narrow_leaves(self._all_leaves(), self.lengths, lambda c, rows: c.narrowed(rows))
        own = self._with_all_leaves(narrow)
        held = [path for path, leaf in self._leaves.items() if not leaf.column.is_streamed]
        fields = own._leaves, self._meta, own._tasks, self._info, self._cache
        return _unpickled, (*fields, held, self._origins, self._places)

    def __copy__(self) -> "Episodes":
        return self

    def __deepcopy__(self, memo: Any) -> "Episodes":
        return self._with(
            meta=copy.deepcopy(self._meta, memo), info=copy.deepcopy(self._info, memo)
        )

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        """The number of steps of each episode, as int64 of shape `(len(self),)`."""
        lengths = np.array([entry["length"] for entry in self._meta], np.int64)
        lengths.flags.writeable = False
        return lengths

    @property
    def num_steps(self) -> int:
        """The sum of `lengths`."""
        return int(self.lengths.sum())

    @property
    def paths(self) -> list[str]:
        """The slash path of each leaf in stored order, which JAX's sorted order loses."""
        return list(self._leaves)

    @property
    def spec(self) -> Tree:
        """The tree of one step, as `jax.ShapeDtypeStruct`s."""
        import jax  # Loading and describing a dataset need no JAX.

        columns = {path: leaf.column for path, leaf in self._leaves.items()}
        return nest(
            {path: jax.ShapeDtypeStruct(c.row_shape, c.dtype) for path, c in columns.items()}
        )

    @property
    def meta(self) -> Sequence[Mapping[str, Any]]:
        """A read-only mapping for each episode; `pandas.DataFrame(episodes.meta)` tabulates them.

        Each has `id`, `name`, `file`, `length`, `success`, `task`, `seed` (`None` where
        unknown) and `splits`, then whatever else the dataset says of that episode.
        """
        return self._meta

    @property
    def tasks(self) -> list[str]:
        """The dataset's distinct task texts. Subsets keep all, so a `task_id` keeps its meaning."""
        return list(self._tasks.texts)

    @property
    def subtasks(self) -> list[str]:
        """The texts that `subtask_id` holds places in. A step that has no subtask gets `""`."""
        return subtasks_in(self._info)

    @property
    def info(self) -> Mapping[str, Any]:
        """`format`, `env_id`, `fps`, `splits`, `skipped`, `notices`, then the dataset's own."""
        return self._info

    @property
    def cache(self) -> CacheMode:
        """The cache mode that was taken: `"all"`, `"disk"`, `"low_dim"` or `"none"`."""
        return cast(CacheMode, self._cache)

    def __len__(self) -> int:
        return len(self._meta)

    def __iter__(self) -> Iterator[Tree]:
        return map(self._episode, range(len(self)))

    @overload
    def __getitem__(self, index: int | np.integer) -> Tree: ...

    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray) -> "Episodes": ...

    def __getitem__(self, index: Any) -> "Tree | Episodes":
        """One episode, or a subset of them.

        Args:
            index: An integer gives that episode's tree. A slice, a list of integers or a bool for
                each episode gives `Episodes`.
        """
        if isinstance(index, slice):
            return self._subset(np.arange(len(self))[index])
        if isinstance(index, str):
            raise TypeError(
                f"Episodes are indexed by number. For a key, use episodes[0][{index!r}], "
                f"episodes.steps()[{index!r}] or episodes.select({index!r})."
            )
        array = np.asarray(index)
        if array.dtype == bool and array.ndim == 1:
            return self._subset(np.arange(len(self))[array])
        if array.ndim > 1 or isinstance(index, tuple):
            raise TypeError("Index episodes with a number, a slice or a flat list.")
        numbers = as_indices(array, len(self), "episode")
        return self._subset(numbers) if numbers.ndim else self._episode(int(numbers))

    def steps(self) -> Tree:
        """One tree of all episodes end to end, with leaves of shape `(num_steps, ...)`.

        Examples:
            >>> episodes.steps()["action"].shape == (episodes.num_steps, 4)
            True
        """
        mapped = self._is_too_large_to_copy()
        views = {path: leaf.whole_view(self.lengths, mapped) for path, leaf in self._leaves.items()}
        copied = {path: self._leaves[path] for path, view in views.items() if view is None}
        require_memory(self._nbytes(copied.values()), "steps()", READ_LESS)
        return nest(views | {p: x.column.take(x.rows(self.lengths)) for p, x in copied.items()})

    def filter(
        self, fn: Callable[[Mapping[str, Any]], object] | None = None, /, **equals: Any
    ) -> "Episodes":
        """The episodes whose meta has these values and passes `fn`; there may be none.

        Args:
            fn: Takes an episode's meta, and returns whether to keep the episode.
            **equals: For a meta key, the value to keep, or a list of such values.
                `splits="train"` keeps the episodes that belong to that split.

        Examples:
            >>> len(episodes.filter(lambda meta: meta["length"] < 60, success=True)) < len(episodes)
            True
        """
        keep = np.ones(len(self), bool)
        corrections = []
        for key, wanted in equals.items():
            has_it, own = having(self._meta, key, wanted)
            keep &= has_it
            corrections += own
        numbers = [n for n in np.flatnonzero(keep) if fn is None or fn(self._meta[n])]
        whole = self._with(info=with_corrections(self._info, corrections))
        return whole._subset(np.array(numbers, np.int64))

    def split(
        self,
        fraction: float,
        *,
        seed: int = 0,
        by: str | None = None,
        stratify: str | None = None,
        stable: bool = False,
    ) -> tuple["Episodes", "Episodes"]:
        """Returns `(rest, held_out)`, the same on every machine and in every release.

        Repeats and segments of an episode stay on one side and count once. So do copies, which have
        the same small observations and actions bit for bit; no frame is read to find them.

        Args:
            fraction: `round(fraction * n)` episodes are held out, but neither side is empty.
            seed: Picks the episodes.
            by: A meta key. Whole groups with one value of it are held out, and n counts them.
                Groups that share a copy are one. `"id"` looks for no repeats or copies.
            stratify: A meta key whose values keep their proportions on both sides.
            stable: An episode keeps its side when others come and go. The seed and its name
                (from before any export), or its value of `by`, decide alone, so `fraction` is only
                its chance to be held out. Copies on opposite sides are an error, unless
                `by="name"`.

        Examples:
            >>> train, val = episodes[:20].split(0.1, seed=0)
            >>> len(train), len(val)
            (18, 2)
        """
        chosen, corrections = held_out(
            self._meta, self._origins, self._leaves, fraction, seed, by, stratify, stable
        )
        whole = self._with(info=with_corrections(self._info, corrections))
        return whole[~chosen], whole[chosen]

    def with_meta(self, **columns: Iterable[Any]) -> "Episodes":
        """The same episodes, with meta keys added or replaced.

        Args:
            **columns: For a meta key, one value for each episode; such a `task` also renumbers
                `tasks`. Or a mapping from some episodes' names or positions to their values. The
                others keep theirs, or get `None`.

        Examples:
            >>> episodes[:2].with_meta(operator=[7, 9]).meta[1]["operator"]
            9
            >>> episodes.with_meta(success={"traj_3": False}).meta[3]["success"]
            False
        """
        require_settable(columns)
        by_name = {key: own for key, own in columns.items() if isinstance(own, Mapping)}
        listed = {key: own for key, own in columns.items() if key not in by_name}
        rows = [old | new for old, new in zip(self._meta, meta_rows(listed, len(self)))]
        tasks = self._tasks
        if "task" in listed:
            tasks = Tasks.of([row["task"] for row in rows]).with_valid(tasks.valid)
        for key, values in by_name.items():
            positions = Positions(self._meta)
            given = {positions.of(episode): plain(value) for episode, value in values.items()}
            for number, row in enumerate(rows):
                row[key] = given.get(number, row.get(key))
            if key == "task":
                tasks = tasks.relabelled(given, self.lengths)
        meta = [make_meta(r["id"], str(r["name"]), r["file"], r["length"], r) for r in rows]
        info = regrouped(self._info, meta) if "dataset" in columns else self._info
        return self._with(meta=meta, tasks=tasks, info=info)._recounted({})

    def select(self, keys: str | Iterable[str] | Mapping[str, str]) -> "Episodes":
        """Keeps some leaves, perhaps under new paths. Nothing is read or copied.

        Args:
            keys: Slash paths, or `{new path: old path}`. A prefix takes its subtree. `next_obs`,
                `goal_obs`, `episode_id`, `step_id`, `task_id` and `step_valid` can be named too;
                `["*", "step_id"]` adds one to the other leaves. So can a mixture's `dataset_id`
                and `present`, which then mirrors the chosen leaves.

        Examples:
            >>> episodes.select({"obs/state": "obs", "target": "action"}).paths
            ['obs/state', 'target']
        """
        leaves, sources = chosen_leaves(keys, self._leaves, self._meta, self._tasks, self._info)
        info = with_names_moved(following_leaves(self._info, sources.items()), sources)
        return self._with(leaves=leaves, info=info)._with_validity()

    def trim(self, start: Counts = 0, end: Counts = 0) -> "Episodes":
        """Cuts steps off both ends of each episode.

        `step_id` counts from the new first step. `goal_obs` stays the last valid observation of
        the whole episode. Episodes with no step left are dropped, with a warning.

        Args:
            start: How many of the first steps to leave out: one count for all episodes, a list with
                one for each, or a mapping from some episodes' names to theirs.
            end: How many of the last steps to leave out, likewise.

        Examples:
            >>> episodes.trim(start=4, end=10)[0]["action"].shape
            (60, 4)
        """
        starts, ends = counts_for("start", start, self._meta), counts_for("end", end, self._meta)
        cuts = starts + ends
        left = self.lengths - cuts
        kept, starts = self._with_valid_goals(ends > 0)[left > 0], starts[left > 0]
        cut = cuts[0] if len(set(cuts.tolist())) == 1 else "these"
        if len(self) and not len(kept):
            raise SelectionError(
                f"Trimming {cut} steps leaves no episode: the longest has {self.lengths.max()}."
            )
        if len(kept) < len(self):
            names = [self._meta[number]["name"] for number in np.flatnonzero(left <= 0)]
            warn(f"Trimming {cut} steps leaves nothing of {listing(names)}; they are left out.")
        tasks = kept._tasks.changed(lambda leaf: leaf.shifted(starts))
        steps = zip(kept._meta, starts.tolist(), left[left > 0].tolist(), tasks.first())
        meta = [with_steps(entry, first, count, task=task) for entry, first, count, task in steps]
        leaves = {path: leaf.shifted(starts) for path, leaf in kept._leaves.items()}
        places = kept._places + np.outer(starts, [1, 0])
        return kept._with(meta=meta, tasks=tasks, places=places)._recounted(leaves)

    def cut(
        self, segments: Iterable[Mapping[str, Any]] | None = None, *, by: str | None = None
    ) -> "Episodes":
        """Makes stretches of steps into episodes of their own. Nothing is copied.

        Windows, `next_obs`, `goal_obs` and goals stop at a segment's edge, and `split` keeps an
        episode's segments together. Each has its episode's meta, with a new `id`, a name such as
        `traj_3[12:40]`, `segment_of` and `segment_start`. Its `success` is `None`, unless it ends
        where its episode does.

        Args:
            segments: For each, `{"episode": name or position, "start": 12, "stop": 40}`, with
                `stop` left out of it as in a slice. Other keys go into its meta, `task` among them.
            by: Instead, the path of a leaf. A segment is a stretch of one value, or for a bool
                leaf a stretch of True.

        Examples:
            >>> grasp = {"episode": "traj_3", "start": 12, "stop": 40, "task": "grasp"}
            >>> meta = episodes.cut([grasp]).meta[0]
            >>> meta["name"], meta["length"], meta["task"]
            ('traj_3[12:40]', 28, 'grasp')
        """
        if (segments is None) == (by is None):
            raise TypeError("`cut` needs either `segments` or `by`, to tell where to cut.")
        if segments is not None:
            return self._cut(listed_cuts(segments, self._meta))
        [path] = as_patterns("by", [cast(str, by)])
        leaf = self.select({"by": path})._leaves.get("by")
        if leaf is None:
            raise ValueError(f"`by` must name one leaf, but {path!r} is a branch.")
        return self._cut(stretches(path, leaf, self.lengths))

    def derive(
        self,
        path: str,
        fn: EpisodeFunction,
        *,
        keys: str | Iterable[str],
    ) -> "Episodes":
        """Adds or replaces a leaf, computed now and kept in RAM.

        Integers under `task_id` are places in `tasks`, and become the task of each step.
        Bools under `step_valid` become its validity, and texts under `subtask_id` its subtask.

        Args:
            path: Where the new leaf goes.
            fn: Takes the tree of one episode's `keys` and its meta; returns shape `(T, ...)`.
                Under `obs` it may add a row, the terminal observation.
            keys: What `fn` needs. No other leaf is read.

        Examples:
            >>> speed = lambda episode, meta: np.abs(episode["action"]).sum(axis=1)
            >>> episodes.derive("speed", speed, keys=["action"])[0]["speed"].shape
            (74,)
        """
        [path] = as_patterns("path", [path])
        require_tree({*self._leaves, path})
        patterns = as_patterns("keys", keys)
        inputs: dict[str, Leaf] = {}
        read: dict[str, str] = {}
        if patterns:
            inputs, read = chosen_leaves(
                patterns, self._leaves, self._meta, self._tasks, self._info
            )
        made = derived_leaves(path, fn, inputs, self._leaves, self._meta)
        sources = [(kept, kept) for kept in self._leaves if kept not in made]
        sources += [(new, old) for new in made if made[new].role is None for old in read.values()]
        info = with_recomputed(following_leaves(self._info, sources), made)
        info = with_corrections(info, filled(path, self._leaves.get(path), made[path]))
        column = made[path].column
        if path == SUBTASK_ID and column.dtype == TEXT and not column.row_shape:
            # Under another path, the earlier subtasks need their numbers.
            others = (x for p, x in self._leaves.items() if p != path)
            numbers = numbering(self.subtasks if any(x.kind == "subtask" for x in others) else ())
            made[path] = holding(made[path], self.lengths, lambda texts: numbered(texts, numbers))
            info = {**info, SUBTASKS: list(numbers)}
        return self._with(info=info)._with_values(made)

    def map(self, functions: Mapping[str, RowFunction], /) -> "Episodes":
        """Changes leaves row by row. Large leaves are changed as they are read, with no storage.

        A function for `obs` also holds for `next_obs`, `goal_obs` and goals. In a padded mixture,
        it gets each part's vectors at their own width, and nothing that is absent.

        Args:
            functions: For a path or a prefix, a function from a NumPy array of any N rows, which
                it may overwrite, to N rows. It may change their shape and dtype.

        Examples:
            >>> episodes.map({"action": lambda rows: rows[:, :3]}).spec["action"].shape
            (3,)
        """
        made = mapped_leaves(self._leaves, self.lengths, functions)
        return self._with(info=with_recomputed(self._info, made))._with_values(made)

    def subsample(self, k: int, *, reduce: Mapping[str, Reduction] | None = None) -> "Episodes":
        """Keeps steps 0, k, 2k, ... of each episode, and its terminal observation.

        `next_obs` becomes the next observation that is kept, and `info["fps"]` is divided by k.
        Rewards are summed, discounts multiplied, and an end or success flag is set if any of its k
        steps had it; an episode's last `success` stays. All of these keep their dtypes.
        A step is valid if all of its k steps were.

        Args:
            k: How many steps become one.
            reduce: For a path or a prefix, how the k steps from t on become one: `"first"`,
                `"last"`, `"sum"`, `"mean"`, or a function from shape `(N, k, ...)` to `(N, ...)`.
                An episode's last steps may be fewer than k. It must name every action, since
                deltas add up and targets do not. An `action_dict` that it does not name is left
                out, unless `action` takes `"first"`. A leaf such as `next_state` takes its last
                value, and others keep their value at t.

        Examples:
            >>> episodes.subsample(10, reduce={"action": "sum"})[0]["action"].shape
            (8, 4)
        """
        k, reduce = whole_number("k", k, least=1), {} if reduce is None else reduce
        loses_goal = (self.lengths - 1) % k > 0
        for path, leaf in self._leaves.items():
            loses_goal &= ~(leaf.terminals() | leaf.is_next | (root(path) == "next_obs"))
        whole = self._with_valid_goals(loses_goal)._leaves
        kept, reduce, left_out = without_restated_actions(whole, k, reduce)
        leaves, folded = subsampled_leaves(kept, self.lengths, k, reduce)
        ids, _ = subsampled_leaves({"ids": self._tasks.ids}, self.lengths, k, {})
        counts = subsampled_lengths(self.lengths, k)
        valid = valid_in_groups(self._tasks.valid, self.lengths, counts, k)
        corrections = subsample_corrections(reduce, left_out, folded)
        trimmed, strides = self._places.T
        return self._with(
            leaves=kept,
            meta=[with_steps(entry, 0, n, k) for entry, n in zip(self._meta, counts.tolist())],
            tasks=self._tasks.with_ids(ids.get("ids", self._tasks.ids)).with_valid(valid),
            info=with_corrections(subsampled_info(self._info, k), corrections),
            places=np.stack([trimmed // k, strides * k], axis=1),
        )._with_values(leaves)

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        format: SaveFormat = "arrays",
        jpeg: int | None = None,
        fps: float | None = None,
        overwrite: bool = False,
        on_error: OnLoadError = "raise",
        executor: Executor | None = None,
        resume: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        """Writes these episodes into a new folder, a piece at a time.

        Args:
            path: A folder that does not exist yet, or is empty. Also a bucket's URL.
            format: `"arrays"` is plain HDF5 that `load` gives back exactly. `"lerobot"` is v3.0.
            jpeg: For `"arrays"`: stores colour frames as JPEG of this quality, from 1 to 100.
            fps: Steps per second, in place of `info["fps"]`.
            overwrite: Replaces a saved dataset at `path`, once the new one is complete. It never
                replaces anything else, nor a dataset that is being read from. In a bucket, the old
                one is removed first.
            on_error: `"skip"` goes on past episodes that do not decode, and lists them in
                `jaxtraj.json`.
            executor: Anything with `submit(fn, *args).result()`, such as a process pool or Dask's.
                Its workers read and write the episodes themselves. The result is the same.
            resume: Writes only what an earlier call with the same data and options left undone.
            storage_options: For a bucket, as in `load`. Workers are sent them.

        Examples:
            >>> episodes[:3].save("curated")
            >>> len(jaxtraj.load("curated"))
            3
        """
        from jaxtraj._write.save import save  # Writing and drawing lie above this package.

        save(
            self,
            path,
            format=format,
            jpeg=jpeg,
            fps=fps,
            overwrite=overwrite,
            on_error=on_error,
            executor=executor,
            resume=resume,
            storage_options=storage_options,
        )

    def show(self, n: int | str = 0) -> Displayable:
        """Plays an episode in a notebook: its cameras, instruction and traces, with a slider.

        The player is HTML of at most 8 MB that needs no kernel, so a saved notebook keeps it.
        Cameras need the extra `plot`.

        Args:
            n: The episode's position, or its `meta["name"]`.

        Examples:
            >>> episodes.show(3)
            <Player of 'traj_3'...>
        """
        from jaxtraj._view.player import show

        return show(self, n)

    def _repr_html_(self) -> str:
        from jaxtraj._view.markup import episodes_table

        return episodes_table(self)

    def __repr__(self) -> str:
        shown = list(self._leaves.items())[:_MOST_LEAVES_SHOWN]
        width = max((len(path) for path, _ in shown), default=0)
        lines = [f"Episodes({', '.join(facts_of(self))})"]
        for path, leaf in shown:
            dtype = "text" if leaf.column.dtype == TEXT else leaf.column.dtype
            lines.append(f"  {path:{width}}  {dtype}{list(leaf.column.row_shape)}")
        if len(shown) < len(self._leaves):
            lines.append(f"  and {len(self._leaves) - len(shown)} more; see .paths")
        return "\n".join(map(printable, lines))

    def _episode(self, number: int, mapped: bool = False) -> Tree:
        length = self._meta[number]["length"]
        return nest({path: x.read(number, 0, length, mapped) for path, x in self._leaves.items()})

    def _is_too_large_to_copy(self) -> bool:
        """Whether the whole of it must come as views of the disk cache, as a last resort."""
        copied = [leaf for leaf in self._leaves.values() if leaf.column.view(0, 1) is None]
        return bool(copied) and self._nbytes(copied) > available_memory() // 2

    def _nbytes(self, leaves: Iterable[Leaf]) -> int:
        return self.num_steps * sum(leaf.column.row_bytes for leaf in leaves)

    def _subset(self, numbers: np.ndarray) -> "Episodes":
        return self._with(
            leaves={path: leaf.subset(numbers) for path, leaf in self._leaves.items()},
            meta=[self._meta[number] for number in numbers.tolist()],
            origins=[self._origins[number] for number in numbers.tolist()],
            places=self._places[numbers],
            tasks=self._tasks.changed(lambda leaf: leaf.subset(numbers)),
        )

    def _cut(self, cuts: Cuts) -> "Episodes":
        tasks = self._tasks.changed(lambda leaf: leaf.subset(cuts.episodes).shifted(cuts.starts))
        texts = {number: own["task"] for number, own in cuts.given.items() if "task" in own}
        tasks = tasks.relabelled(texts, cuts.stops - cuts.starts)
        numbers, trimmed = cuts.episodes.tolist(), self._places[:, 0].tolist()
        rows = zip(numbers, cuts.starts.tolist(), cuts.stops.tolist(), tasks.first())
        with collection_paused():
            meta = [
                segment_meta(self._meta[old], n, start, stop, task, cuts.given.get(n), trimmed[old])
                for n, (old, start, stop, task) in enumerate(rows)
            ]
        is_regrouped = any("dataset" in own for own in cuts.given.values())
        return self._with(
            meta=meta,
            origins=[self._origins[number] for number in numbers],
            places=self._places[cuts.episodes],
            tasks=tasks,
            info=regrouped(self._info, meta) if is_regrouped else self._info,
        )._recounted(cut_leaves(self._leaves, self.lengths, cuts))

    def _with_valid_goals(self, among: np.ndarray) -> "Episodes":
        """For episodes that are about to lose their last steps, and with those their validity."""
        if self._tasks.valid is None or not among.any():
            return self
        valid = self._tasks.valid.values(self.lengths + 1) | np.repeat(~among, self.lengths + 1)
        return with_leaves(self, valid_goals(self._leaves, self.lengths, valid))

    def _with_validity(self) -> "Episodes":
        """A user's bool leaf under `step_valid` becomes the validity, and then follows that."""
        leaf = self._leaves.get(STEP_VALID)
        if leaf is None or leaf.role or not are_flags(leaf.column):
            return self
        tasks = self._tasks.with_flags(leaf, self.lengths)
        return self._with(tasks=tasks)._recounted({STEP_VALID: leaf.replace(role=STEP_VALID)})

    def _with_values(self, changed: Mapping[str, Leaf]) -> "Episodes":
        """With leaves that a user has computed. The episodes' tasks follow a new `task_id`."""
        new, old = changed.get("task_id"), self._leaves.get("task_id")
        # A dataset's own leaf of that name, or a one-hot vector, is no place in `tasks`.
        is_ours = bool(self._tasks.texts) and (old is None or old.role == "task_id")
        if new is None or not is_ours or new.column.row_shape or new.column.dtype == TEXT:
            return self._recounted(changed)._with_validity()
        tasks = self._tasks.following(new, self.lengths)
        meta = [Meta(entry | {"task": task}) for entry, task in zip(self._meta, tasks.first())]
        counter = {"task_id": new.replace(role="task_id")}
        return (
            self._with(meta=meta, tasks=tasks)._recounted({**changed, **counter})._with_validity()
        )

    def _recounted(self, changed: Mapping[str, Leaf]) -> "Episodes":
        """With these leaves, and with the counters and `present` made anew."""
        leaves = recount({**self._leaves, **changed}, self._meta, self._tasks, self._info)
        return self._with(leaves=leaves)

    def _all_leaves(self) -> list[Leaf]:
        """With those of the tasks last."""
        return [*self._leaves.values(), *self._tasks.leaves]

    def _with_all_leaves(self, leaves: list[Leaf]) -> "Episodes":
        tasks = Tasks(self._tasks.texts, *leaves[len(self._leaves) :])
        return self._with(leaves=dict(zip(self._leaves, leaves)), tasks=tasks)

    def _with(self, **changes: Any) -> "Episodes":
        fields: dict[str, Any] = {"leaves": self._leaves, "meta": self._meta, "tasks": self._tasks}
        fields.update(
            info=self._info, cache=self._cache, origins=self._origins, places=self._places
        )
        return Episodes(**fields | changes)


# What other packages may know of the inside of `Episodes`. `storing.py` has what they may do.


def facts_of(episodes: Episodes) -> list[str]:
    """What `repr` and the notebook's table say of the whole."""
    facts = [f"{len(episodes):,} episodes", f"{episodes.num_steps:,} steps"]
    facts += [str(episodes._info[key]) for key in ("format", "env_id") if episodes._info.get(key)]
    outcomes = [entry["success"] for entry in episodes._meta if entry["success"] is not None]
    if outcomes:
        facts.append(f"{sum(outcomes):,} successful")
    if len(episodes._tasks.texts) > 1:
        facts.append(f"{len(episodes._tasks.texts):,} tasks")
    facts += [
        format_bytes(episodes._nbytes(episodes._leaves.values())),
        f"cache={episodes._cache!r}",
    ]
    return facts


def live_episodes() -> list[Episodes]:
    """All that exist in this process. Other threads may make more meanwhile."""
    found = (reference() for reference in _LIVE.valuerefs())
    return [episodes for episodes in found if episodes is not None]


def leaves_of(episodes: Episodes) -> Mapping[str, Leaf]:
    """Each leaf by its path, in stored order."""
    return episodes._leaves


def with_leaves(episodes: Episodes, changed: Mapping[str, Leaf]) -> Episodes:
    return episodes._with(leaves={**episodes._leaves, **changed})


def tasks_of(episodes: Episodes) -> Tasks:
    return episodes._tasks


def valid_steps(episodes: Episodes) -> np.ndarray | None:
    """A bool for each step, episodes end to end; `None` if all are valid."""
    valid = episodes._tasks.valid
    flags = None if valid is None else valid.values(episodes.lengths)
    return None if flags is None or flags.all() else flags


def shortened_episodes(episodes: Episodes) -> list[str]:
    """The names of those whose steps no longer count as the stored ones do. A segment knows how."""
    return [
        meta["name"]
        for meta, (trimmed, stride) in zip(episodes._meta, episodes._places.tolist())
        if stride > 1 or (trimmed and SEGMENT_OF not in meta)
    ]


def _unpickled(
    leaves: dict[str, Leaf],
    meta: Any,
    tasks: Tasks,
    info: Any,
    cache: str,
    held: list[str],
    origins: Any,
    places: np.ndarray,
) -> Episodes:
    lost = [path for path in held if leaves[path].column.is_streamed]
    if lost:
        warn(
            f"This copy of the episodes, as in a worker process, reads {listing(lost)} from the "
            "dataset for every batch, which the original had in RAM or in a disk cache that is now "
            "gone. Load with cache='disk', which workers share, and keep that cache."
        )
        cache = cache if cache == "none" else "low_dim"
    return Episodes(leaves, meta, tasks, info, cache, origins, places)
