"""What episodes know of each step beside their leaves: its task, and whether it is valid."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.array import Array
from jaxtraj._arrays.views import MemoryArray
from jaxtraj._base.errors import SelectionError
from jaxtraj._base.segments import expand, starts_of
from jaxtraj._episodes.leaf import Leaf, join_leaves

UNKNOWN_TASK = -1
_UNCHANGED = -2


@dataclasses.dataclass(frozen=True, eq=False)
class Tasks:
    """Subsets keep all of `texts`, so that a `task_id` means the same on both sides of a split.

    Attributes:
        texts: The distinct tasks.
        ids: An int32 leaf of places in `texts`, or `UNKNOWN_TASK`.
        valid: A bool leaf in RAM, or `None` if every step is valid. The row after an episode's
            steps is about its terminal observation, which in a segment is another step's.
    """

    texts: tuple[str, ...]
    ids: Leaf
    valid: Leaf | None = None

    @classmethod
    def of(cls, tasks: Sequence[str | None], texts: Iterable[str] = ()) -> "Tasks":
        """One task for each episode. `texts` come first in the numbering."""
        for task in tasks:
            if not (task is None or isinstance(task, str)):
                raise TypeError(f"A `task` must be text or None, not {task!r}.")
        numbers = numbering([*texts, *tasks])
        ids = np.array([numbers.get(task, UNKNOWN_TASK) for task in tasks], np.int32)
        return cls(tuple(numbers), Leaf.per_episode(ids))

    def with_ids(self, ids: Leaf) -> "Tasks":
        return Tasks(self.texts, ids, self.valid)

    def with_valid(self, valid: Leaf | None) -> "Tasks":
        return Tasks(self.texts, self.ids, valid)

    @property
    def leaves(self) -> list[Leaf]:
        """The fields after `texts`, which have columns as the episodes' own leaves do."""
        return [self.ids, self.valid] if self.valid else [self.ids]

    def changed(self, change: Callable[[Leaf], Leaf]) -> "Tasks":
        return Tasks(self.texts, *map(change, self.leaves))

    def validity(self) -> Leaf:
        """`valid`, also where every step is."""
        return self.valid or Leaf.per_episode(np.ones(len(self.ids.starts), bool))

    def with_flags(self, leaf: Leaf, lengths: np.ndarray) -> "Tasks":
        """With the values of a bool leaf as the validity, in each episode that has that leaf."""
        is_given = np.repeat(leaf.real_widths() > 0, lengths)
        flags = np.where(is_given, leaf.values(lengths).ravel(), self.validity().values(lengths))
        flags, ends = with_terminals(flags, lengths), np.cumsum(lengths + 1) - 1
        old = self.validity().values(lengths + 1)
        flags[ends] &= old[ends] | ~old[ends - 1]  # The leaf says nothing of a step beyond it.
        return self.with_valid(valid_leaf(flags, lengths))

    def relabelled(self, tasks: Mapping[int, str | None], lengths: np.ndarray) -> "Tasks":
        """With these tasks for all steps of these episodes. The old texts keep their numbers."""
        if not tasks:
            return self
        given = Tasks.of(list(tasks.values()), self.texts)
        new = np.full(len(lengths), _UNCHANGED, np.int32)
        new[list(tasks)] = given.ids.column.load()
        if self.ids.stride and len(tasks) < len(lengths):
            new = np.repeat(new, lengths)
            ids = Leaf.per_step(np.where(new == _UNCHANGED, self.ids.values(lengths), new), lengths)
        else:
            old = self.ids.column.take(self.ids.starts)
            ids = Leaf.per_episode(np.where(new == _UNCHANGED, old, new))
        return Tasks(given.texts, ids, self.valid)

    def following(self, leaf: Leaf, lengths: np.ndarray) -> "Tasks":
        """With the values of a new `task_id` as the ids, in each episode that has that leaf."""
        ids = self.ids.column.take(self.ids.rows(lengths))
        is_given = np.repeat(leaf.real_widths() > 0, lengths)
        given = leaf.column.take(leaf.rows(lengths)[is_given])
        if given.dtype.kind not in "iu" or ((given < 0) | (given >= len(self.texts))).any():
            raise SelectionError(
                f"`task_id` is a place in `episodes.tasks`, so it must be an integer from 0 to "
                f"{len(self.texts) - 1}. Give other numbers another path, or give the episodes "
                "other texts: with_meta(task=[...])."
            )
        ids[is_given] = given
        return self.with_ids(Leaf.per_step(ids, lengths))

    def first(self) -> list[str | None]:
        """Each episode's task at its first step."""
        texts = [*self.texts, None]
        return [texts[number] for number in self.ids.column.take(self.ids.starts).tolist()]


def are_flags(array: Array) -> bool:
    """Whether it has one bool a step."""
    return array.dtype == bool and array.row_bytes == 1


def with_terminals(flags: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """A bool for each step, and after each episode its last once more."""
    stops = np.cumsum(lengths)
    return np.insert(flags, stops, flags[stops - 1])


def valid_leaf(flags: np.ndarray, lengths: np.ndarray) -> Leaf:
    """For `Tasks.valid`, from T + 1 bools for each episode."""
    return Leaf.per_step(flags, lengths + 1).replace(has_terminal=True)


def valid_in_groups(
    valid: Leaf | None, lengths: np.ndarray, counts: np.ndarray, k: int
) -> Leaf | None:
    """For `subsample`. All k steps must be valid, since any may be folded into the new one."""
    if valid is None or not len(lengths):
        return None
    starts = starts_of(lengths + 1)
    firsts = np.minimum(expand(starts, counts + 1, k), np.repeat(starts + lengths, counts + 1))
    return valid_leaf(np.logical_and.reduceat(valid.values(lengths + 1), firsts), counts)


def numbering(texts: Iterable[str | None]) -> dict[Any, int]:
    distinct = dict.fromkeys(text for text in texts if text is not None)
    return {text: number for number, text in enumerate(distinct)}


def join_tasks(parts: Sequence[Tasks], lengths: Sequence[np.ndarray]) -> Tasks:
    # Subsets of one dataset share its texts and its column, which are renumbered only once.
    distinct = {(id(part.texts), part.ids.column): part for part in parts}
    numbers = numbering(text for part in distinct.values() for text in part.texts)
    columns = {}
    for key, part in distinct.items():
        new_ids = np.array([*(numbers[text] for text in part.texts), UNKNOWN_TASK], np.int32)
        old_ids = part.ids.column.take(np.arange(part.ids.column.rows))
        columns[key] = MemoryArray(new_ids[old_ids])
    leaves = [part.ids.replace(column=columns[id(part.texts), part.ids.column]) for part in parts]
    ids = join_leaves(leaves, lengths, {})
    column = MemoryArray(ids.column.take(np.arange(ids.column.rows)))
    tasks = Tasks(tuple(numbers), ids.replace(column=column))
    if not any(part.valid for part in parts):
        return tasks
    flags = [part.validity().values(own + 1) for part, own in zip(parts, lengths)]
    return tasks.with_valid(valid_leaf(np.concatenate(flags), np.concatenate(lengths)))
