"""The task texts of a dataset, and which of them holds at each step."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.views import MemoryArray
from jaxtraj._base.errors import SelectionError
from jaxtraj._episodes.leaf import Leaf, join_leaves

UNKNOWN_TASK = -1


@dataclasses.dataclass(frozen=True, eq=False)
class Tasks:
    """Subsets keep all of `texts`, so that a `task_id` means the same on both sides of a split.

    Attributes:
        texts: The distinct tasks.
        ids: An int32 leaf of places in `texts`, or `UNKNOWN_TASK`.
    """

    texts: tuple[str, ...]
    ids: Leaf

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
        return Tasks(self.texts, ids)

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
    return Tasks(tuple(numbers), ids.replace(column=column))
