"""A leaf: a column, and where each episode's steps lie in it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from jaxtraj._arrays.array import Array, IndexedArray, full_width
from jaxtraj._arrays.views import JoinedArray, MemoryArray, copied, is_worth_copying
from jaxtraj._base.segments import Ranges, expand, starts_of

# "end" is set where an episode stops, and "start" where it begins. "success" also covers `fail`.
# "not_end" is 1 - "end". A "discount" multiplies what follows the step.
Outcome = Literal["reward", "end", "not_end", "start", "success", "discount"]
Kind = Literal["observation", "action", "subtask"] | Outcome
Role = Literal["episode_id", "step_id", "task_id", "step_valid", "dataset_id", "present"]


@dataclasses.dataclass(frozen=True, eq=False)
class Leaf:
    """Step t of episode e is row `starts[e] + t * stride` of the column.

    Subsets, trimming, alignment, `next_obs` and `goal_obs` all change these numbers only.

    Attributes:
        stride: 0 for a value that holds for the whole episode.
        final: For `obs` or a stored `next_obs`, the row of the last observation that the file
            holds, if it is in this column.
        has_terminal: Whether the row after each episode's last step is that episode's too.
        role: Marks a counter, which `concat` and `trim` renumber under whatever name it has, or
            a leaf of `present`, which mirrors the leaf whose path follows that word.
        widths: In a padded mixture, how much of it is real in each episode: that many leading
            dimensions of a vector, and 1 for any other leaf. 0 is absent.
        some_terminals: `has_terminal` for each episode, in a mixture whose parts differ in it.
        is_next: Marks `next_obs` under whatever name it has, for `subsample`.
        is_goal: Marks `goal_obs` likewise, for `cut`.
        has_goal_apart: Set in the place of `final` where the file stores the goal, as one that
            was saved after `trim` does.
        kind: What it was before it was renamed. `kind_of` also goes by its present path.
    """

    column: Array
    starts: np.ndarray
    stride: int = 1
    final: np.ndarray | None = None
    has_terminal: bool = False
    role: Role | None = None
    widths: np.ndarray | None = None
    some_terminals: np.ndarray | None = None
    is_next: bool = False
    is_goal: bool = False
    has_goal_apart: bool = False
    kind: Kind | None = None

    @classmethod
    def per_step(cls, values: np.ndarray, lengths: np.ndarray) -> "Leaf":
        return cls(MemoryArray(values), starts_of(lengths))

    @classmethod
    def per_episode(cls, values: np.ndarray) -> "Leaf":
        return cls(MemoryArray(values), np.arange(len(values)), stride=0)

    def replace(self, **changes: Any) -> "Leaf":
        return dataclasses.replace(self, **changes)

    def subset(self, episodes: np.ndarray) -> "Leaf":
        tables = {k: v[episodes] for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        return self.replace(**tables)

    def terminals(self) -> np.ndarray:
        """For each episode, whether the row after its last step is its terminal observation."""
        if self.some_terminals is None:
            return np.full(len(self.starts), self.has_terminal)
        return self.some_terminals

    def values(self, lengths: np.ndarray) -> np.ndarray:
        """Every step, episodes end to end, in a new array."""
        return self.column.take(self.rows(lengths))

    @property
    def full_width(self) -> int:
        return full_width(self.column.row_shape)

    def real_widths(self) -> np.ndarray:
        """`widths`, also where nothing is padded."""
        return np.full(len(self.starts), self.full_width) if self.widths is None else self.widths

    def has_widths(self, widths: np.ndarray) -> bool:
        return np.array_equal(self.real_widths(), widths)

    def lies_at(self, rows: np.ndarray) -> bool:
        """Whether it begins at these rows, in every episode that has it."""
        return bool(((self.starts == rows) | (self.real_widths() == 0)).all())

    def presence(self) -> np.ndarray:
        """For each episode, a bool for each dimension of a vector, or one for any other leaf."""
        if len(self.column.row_shape) == 1:
            return np.arange(self.full_width) < self.real_widths()[:, None]
        return self.real_widths() > 0

    def shifted(self, steps: int | np.ndarray) -> "Leaf":
        return self.replace(starts=self.starts + steps * self.stride)

    def rows(self, lengths: np.ndarray) -> np.ndarray:
        """The row of every step, episodes end to end."""
        return expand(self.starts, lengths, self.stride)

    def read(self, episode: int, start: int, stop: int, mapped: bool = False) -> np.ndarray:
        """Steps `start` to `stop` of one episode; a read-only view where there can be one."""
        first = int(self.starts[episode])
        if not self.stride:
            row = self.column.take(np.array([first]))
            return np.broadcast_to(row, (stop - start, *self.column.row_shape))
        make_view = self.column.mapped_view if mapped else self.column.view
        view = make_view(first + start, first + stop)
        return self.column.take(np.arange(first + start, first + stop)) if view is None else view

    def whole_view(self, lengths: np.ndarray, mapped: bool = False) -> np.ndarray | None:
        """All steps as a view, if they lie end to end in memory."""
        if not (self.stride and len(lengths)):
            return None
        first = int(self.starts[0])
        if not np.array_equal(self.starts, first + starts_of(lengths)):
            return None
        view = self.column.mapped_view if mapped else self.column.view
        return view(first, first + int(lengths.sum()))


def narrow_leaves(
    leaves: Sequence[Leaf],
    lengths: np.ndarray,
    narrow: Callable[[Array, Ranges], tuple[Array, Ranges] | None],
) -> list[Leaf]:
    """The same values, from columns that hold fewer rows.

    A subset still refers to its parent's whole columns, which a pickle or a cache should not have
    to carry. Leaves that share a column, as `obs` and `next_obs` do, must go on sharing it. So
    `narrow` is asked once for each column, with the rows that any leaf uses. It gives a smaller
    column and the rows that this has, or `None` to keep the column.
    """
    if not len(lengths):
        return list(leaves)
    result = {leaf: leaf for leaf in leaves}
    for column in dict.fromkeys(leaf.column for leaf in leaves):
        users = [leaf for leaf in leaves if leaf.column is column]
        finals = [leaf.final for leaf in users if leaf.final is not None]
        starts = [leaf.starts for leaf in users]
        stops = [x.starts + (lengths + x.terminals() if x.stride else 1) for x in users]
        stops += [final + 1 for final in finals]
        in_use = Ranges.covering(np.concatenate(starts + finals), np.concatenate(stops))
        narrowed = narrow(column, in_use)
        if narrowed is None:
            continue
        smaller, kept = narrowed
        for leaf in users:
            final = None if leaf.final is None else kept.packed(leaf.final)
            result[leaf] = leaf.replace(
                column=smaller, starts=kept.packed(leaf.starts), final=final
            )
    return [result[leaf] for leaf in leaves]


def computed_now(leaves: Mapping[str, Leaf], lengths: np.ndarray) -> dict[str, Leaf]:
    """With the small leaves that are worked out from RAM worked out once, and kept there."""

    def keep(column: Array, in_use: Ranges) -> tuple[Array, Ranges] | None:
        is_kept = column.inputs and is_worth_copying(column, in_use.rows)
        return (copied(column, in_use), in_use) if is_kept else None

    return dict(zip(leaves, narrow_leaves(list(leaves.values()), lengths, keep)))


def join_leaves(
    leaves: Sequence[Leaf],
    lengths: Sequence[np.ndarray],
    joined: dict[tuple[Array, ...], tuple[Array, list[int]]],
) -> Leaf:
    """One leaf for all the parts. `joined` lets leaves that shared a column go on sharing."""
    if len({leaf.stride for leaf in leaves}) > 1:
        leaves = [stepping(leaf, counts) for leaf, counts in zip(leaves, lengths)]
    columns = tuple(leaf.column for leaf in leaves)
    if columns not in joined:
        distinct = list(dict.fromkeys(columns))
        firsts = dict(zip(distinct, starts_of([column.rows for column in distinct]).tolist()))
        whole = JoinedArray(distinct) if len(distinct) > 1 else columns[0]
        joined[columns] = whole, [firsts[column] for column in columns]
    column, offsets = joined[columns]
    finals = [leaf.final + at for leaf, at in zip(leaves, offsets) if leaf.final is not None]
    terminals = np.concatenate([leaf.terminals() for leaf in leaves])
    has_terminal = all(leaf.has_terminal for leaf in leaves)
    is_padded = any(leaf.widths is not None for leaf in leaves)
    apart = [leaf.has_goal_apart for leaf in leaves if leaf.final is None]
    return Leaf(
        column,
        np.concatenate([leaf.starts + at for leaf, at in zip(leaves, offsets)]),
        stride=leaves[0].stride,
        final=np.concatenate(finals) if len(finals) == len(leaves) else None,
        has_terminal=has_terminal,
        role=leaves[0].role,
        widths=np.concatenate([leaf.real_widths() for leaf in leaves]) if is_padded else None,
        some_terminals=terminals if terminals.any() and not has_terminal else None,
        is_next=any(leaf.is_next for leaf in leaves),
        is_goal=any(leaf.is_goal for leaf in leaves),
        has_goal_apart=bool(apart) and all(apart),
        kind=next((leaf.kind for leaf in leaves if leaf.kind), None),
    )


def stepping(leaf: Leaf, lengths: np.ndarray) -> Leaf:
    """With a row for each step, so that it can be joined with a leaf that changes over time."""
    if leaf.stride:
        return leaf
    column = IndexedArray(leaf.column, leaf.rows(lengths))
    rows = {"final": None, "has_terminal": False, "some_terminals": None}
    return leaf.replace(column=column, starts=starts_of(lengths), stride=1, **rows)
