"""From `Episodes` to what a format writes: one episode at a time, with nothing read yet.

A loaded leaf may be a view of another (`next_obs`, `goal_obs`) or a counter, and `load` will make
those again. This module tells them from the leaves that take storage, so that no format has to.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.array import Array, IndexedArray
from jaxtraj._base.errors import SelectionError
from jaxtraj._base.executors import SMALL_LEAF_WEIGHT
from jaxtraj._base.paths import reroot, root
from jaxtraj._base.progress import Advance
from jaxtraj._base.threads import default_threads, for_each
from jaxtraj._episodes.episodes import Episodes, leaves_of, tasks_of
from jaxtraj._episodes.implied import observation_view
from jaxtraj._episodes.leaf import Leaf
from jaxtraj._episodes.selection import COUNTERS, OBS_VIEWS, STEP_VALID
from jaxtraj._episodes.storing import meta_to_save
from jaxtraj._formats.saved.manifest import Spec

# These say where an episode is now, which saving changes.
_NOT_SAVED = ("id", "file", "length")


BLOCK_BYTES = 32 << 20
_LEAST_THREAD_BYTES = 1 << 20

Specs = Mapping[str, Spec]


@dataclasses.dataclass(frozen=True)
class LeafRows:
    """One leaf of one episode, not read yet.

    Attributes:
        first: The column's row for the first step.
        count: T, or T + 1 if it `has_terminal`, as only a leaf under `obs` can.
        is_constant: Whether one row holds for every step, as for `goal_obs`.
        is_implied: Whether `load` can make it from the rest: a counter, or a view of `obs`.
        advance: Is told the bytes that `blocks` has handed over, for the progress bar.
        width: In a padded mixture, this episode's entry of `Leaf.widths`.
        repeats_last: Whether the terminal row only repeats the last, as its part has none.
    """

    column: Array
    first: int
    count: int
    has_terminal: bool = False
    is_constant: bool = False
    is_implied: bool = False
    advance: Advance = lambda amount: None
    width: int | None = None
    repeats_last: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.column.row_shape

    @property
    def dtype(self) -> np.dtype:
        return self.column.dtype

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype, self.has_terminal)

    def read(self, start: int, stop: int) -> np.ndarray:
        """Rows `start` to `stop`, C-contiguous and perhaps read-only."""
        if self.is_constant:
            return self.column.take(np.full(stop - start, self.first))
        view = self.column.view(self.first + start, self.first + stop)
        if view is not None:
            return np.ascontiguousarray(view)
        rows = np.arange(self.first + start, self.first + stop)
        out = np.empty((len(rows), *self.shape), self.dtype)
        # A column decodes one episode in one thread.
        threads = min(default_threads(), len(rows), out.nbytes // _LEAST_THREAD_BYTES)
        count = max(1, threads * self.column.is_large)
        parts = list(zip(np.array_split(rows, count), np.array_split(out, count)))
        for_each(lambda part: self.column.read(*part), parts)
        return out

    def blocks(self, stop: int | None = None) -> Iterator[np.ndarray]:
        """The first `stop` rows, or all, in pieces of bounded size."""
        stop = self.count if stop is None else stop
        # The rows' numbers and a text's characters take memory too.
        step = max(1, BLOCK_BYTES // max(256, self.column.row_bytes))
        for start in range(0, stop, step):
            yield self.read(start, min(start + step, stop))
            self.advance(min(step, stop - start) * self.column.row_bytes)


@dataclasses.dataclass(frozen=True)
class EpisodeToWrite:
    """An episode on its way out.

    Attributes:
        length: T, which is at least 1.
        meta: `success`, `task`, `seed` and `splits`, then anything else. It has no `id`, `file` or
            `length`, and no `name` if nobody gave one.
        leaves: By path, in the order of `Episodes.paths`.
        tasks: Each step at which the task changes, from 0, with the task from then on.
        goals: `goal_obs` by path, where it is not the last of the observations, as after `trim`.
            It is here whether or not it is among the leaves.
        unknown_goals: The paths of `goal_obs` that the leaves cannot tell.
        subtasks: As `tasks`, where a format keeps them in place of the leaf `subtask_id`.
        valid: If the episodes say: whether each step is valid, and then the terminal observation.
            It is here whether or not it is among the leaves.
    """

    length: int
    meta: Mapping[str, Any]
    leaves: Mapping[str, LeafRows]
    tasks: Sequence[tuple[int, str | None]]
    goals: Mapping[str, LeafRows] = dataclasses.field(default_factory=dict)
    unknown_goals: Sequence[str] = ()
    subtasks: Sequence[tuple[int, str]] = ()
    valid: np.ndarray | None = None

    @property
    def is_padded(self) -> bool:
        return any(rows.width is not None for rows in self.leaves.values())

    @property
    def specs(self) -> Specs:
        return {path: rows.spec for path, rows in self.leaves.items()}


class EpisodesToWrite:
    """A dataset's episodes one at a time, with nothing read.

    Attributes:
        sizes: Each episode's bytes, of the leaves that take storage.
        weights: The same, for cutting tasks.
    """

    def __init__(self, episodes: Episodes) -> None:
        self._episodes = episodes
        self._leaves = leaves_of(episodes)
        self._valid = tasks_of(episodes).valid
        if self._valid and any(
            root(p) == STEP_VALID and not x.role for p, x in self._leaves.items()
        ):
            raise SelectionError(
                f"The data has a key named {STEP_VALID!r}, where the steps' validity would go. "
                "Rename or drop it with `select`."
            )
        observations = [path for path in self._leaves if root(path) == "obs"]
        self._terminals = {
            path: self._leaves[path].terminals()
            for path in observations
            if _keeps_terminals(self._leaves[path])
        }
        self._natural = {reroot(p, "goal_obs"): self._last_observation(p) for p in observations}
        self._implied = self._implied_paths()
        self._goals, self._unknown_goals = self._goals_apart()
        self._meta = meta_to_save(episodes)
        self.sizes, self.weights = np.zeros((2, len(episodes)), np.int64)
        for path, leaf in self._leaves.items():
            if path not in self._implied:
                nbytes = leaf.column.row_bytes * self._stored_rows(path, leaf)
                self.sizes += nbytes
                self.weights += nbytes * (1 if leaf.column.is_large else SMALL_LEAF_WEIGHT)

    def each(
        self, advance: Advance = lambda amount: None, numbers: range | None = None
    ) -> Iterator[EpisodeToWrite]:
        for number in numbers or range(len(self._meta)):
            meta = self._meta[number]
            yield EpisodeToWrite(
                meta["length"],
                {key: value for key, value in meta.items() if key not in _NOT_SAVED},
                {p: self._rows(p, leaf, number, advance) for p, leaf in self._leaves.items()},
                self._task_changes(number),
                {p: self._rows(p, x, number, lambda amount: None) for p, x in self._goals.items()},
                self._unknown_goals,
                valid=self._valid.read(number, 0, meta["length"] + 1) if self._valid else None,
            )

    def _rows(self, path: str, leaf: Leaf, number: int, advance: Advance) -> LeafRows:
        has_terminal = path in self._terminals
        count = int(self._episodes.lengths[number]) + has_terminal
        column, first = leaf.column, int(leaf.starts[number])
        repeats_last = has_terminal and not self._terminals[path][number]
        if repeats_last:
            column, first = IndexedArray(column, first + np.arange(count).clip(0, count - 2)), 0
        return LeafRows(
            column,
            first,
            count,
            has_terminal=has_terminal,
            is_constant=not leaf.stride,
            is_implied=path in self._implied,
            advance=advance,
            width=None if leaf.widths is None else int(leaf.widths[number]),
            repeats_last=repeats_last,
        )

    def _stored_rows(self, path: str, leaf: Leaf) -> np.ndarray:
        counts = self._episodes.lengths * leaf.stride + (path in self._terminals or not leaf.stride)
        return counts * (leaf.real_widths() > 0)

    def _task_changes(self, number: int) -> list[tuple[int, str | None]]:
        tasks = tasks_of(self._episodes)
        rows = self._rows("task_id", tasks.ids, number, lambda amount: None)
        texts: list[str | None] = [*tasks.texts, None]
        changes, start, last = [], 0, -2
        for ids in rows.blocks(1 if rows.is_constant else None):
            steps = np.flatnonzero(np.diff(ids, prepend=last)).tolist()
            changes += [(start + step, texts[ids[step]]) for step in steps]
            start, last = start + len(ids), ids[-1]
        return changes

    def _last_observation(self, path: str) -> Leaf:
        """What `load` would give as the goal, from the saved rows of an observation."""
        if reroot(path, "next_obs") in self._leaves and not self._is_view_of_obs("next_obs"):
            path = reroot(path, "next_obs")
        leaf = self._leaves[path]
        last = self._episodes.lengths - 1 + self._terminals.get(path, 0)
        return Leaf(leaf.column, leaf.starts + last * leaf.stride, stride=0, widths=leaf.widths)

    def _is_view_of_obs(self, top: str) -> bool:
        """Whether all of `next_obs`, or of `goal_obs`, is what `load` would make from `obs`."""

        def expected(path: str) -> Leaf | None:
            if top == "goal_obs":
                return self._natural.get(path)
            leaf = self._leaves.get(reroot(path, "obs"))
            return leaf and observation_view(top, leaf)

        return all(_is_same(x, expected(p)) for p, x in self._leaves.items() if root(p) == top)

    def _implied_paths(self) -> set[str]:
        views = [top for top in OBS_VIEWS if self._is_view_of_obs(top)]
        counters = {path for path, leaf in self._leaves.items() if path == leaf.role}
        counters &= set(COUNTERS)
        if any(meta["id"] != number for number, meta in enumerate(self._episodes.meta)):
            counters.discard("episode_id")  # `load` would count them anew.
        return counters | {path for path in self._leaves if root(path) in views}

    def _goals_apart(self) -> tuple[Mapping[str, Leaf], list[str]]:
        """The goals to store, as `load` would make others, and those that it must not make.

        `load` takes an episode's last observation for its goal. After `trim` or `subsample` the
        goal may be a row that is not saved, and a later load would give a wrong one without a word.
        So such goals are stored, whether or not they were chosen, or else recorded as unknown.
        """
        chosen = {path: leaf for path, leaf in self._leaves.items() if root(path) == "goal_obs"}
        if any(leaf.stride or path not in self._natural for path, leaf in chosen.items()):
            return {}, []  # The user's own.
        goals = {}
        for path in self._natural:
            for top in ("obs", "next_obs"):
                leaf = self._leaves.get(reroot(path, top))
                if leaf and (goal := observation_view("goal_obs", leaf)):
                    goals[path] = goal
        goals |= chosen
        if len(goals) < len(self._natural):  # As where a stored `next_obs` was not loaded.
            goals = chosen
        elif all(_is_same(goals[path], self._natural[path]) for path in goals):
            return {}, []
        self._implied -= set(chosen)
        return goals, [path for path in self._natural if path not in goals]


def _keeps_terminals(leaf: Leaf) -> bool:
    """Where only some parts have them, only the format of a padded mixture can say which."""
    is_padded = leaf.widths is not None
    return leaf.has_terminal or (is_padded and any(leaf.terminals()[leaf.real_widths() > 0]))


def _is_same(leaf: Leaf, other: Leaf | None) -> bool:
    return (
        other is not None
        and (leaf.column, leaf.stride) == (other.column, other.stride)
        and leaf.has_widths(other.real_widths())
        and leaf.lies_at(other.starts)
    )
