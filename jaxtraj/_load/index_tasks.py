"""The reading that an index takes, on an executor: tasks of some episodes of one column."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxtraj._arrays.fill import Damage, UnreadableEpisodes
from jaxtraj._arrays.streamed import StreamedArray
from jaxtraj._arrays.views import MemoryArray
from jaxtraj._base.executors import SMALL_LEAF_WEIGHT, Executor, run_on, task_edges
from jaxtraj._base.progress import Advance
from jaxtraj._base.segments import Ranges

# Each result waits in memory for its turn.
_TASKS_AHEAD = 256

# As `into_memory` and `prepare_streaming`.
Work = Callable[[StreamedArray, Advance, bool], Any]


def is_worth_sending(column: StreamedArray) -> bool:
    """Not if its reader has the values, or if only a pass over all can compare a checksum."""
    is_shared = len(column.arrays) < len(column.counts)
    return not all(isinstance(array, MemoryArray) for array in column.arrays) and not (
        is_shared and any(array.checksum() for array in column.arrays)
    )


def by_tasks(
    executor: Executor, work: Work, column: StreamedArray, advance: Advance, find_all: bool
) -> Iterator[np.ndarray]:
    """Yields the values that `work` reads, in order. Raises as it would for the whole column."""
    # Of a large column, only the headers are read.
    edges = task_edges(column.counts * (not column.is_large) * column.row_bytes * SMALL_LEAF_WEIGHT)
    rows = np.append(column.starts, column.rows)[edges]
    tasks = (
        functools.partial(_run, work, column.narrowed(Ranges(*np.array([own]).T))[0], find_all)
        for own in itertools.pairwise(rows)
    )
    for file in column.used_files():
        if file.log:
            file.log.note_elsewhere(file)
    damage = Damage(find_all)
    results = run_on(executor, tasks, _TASKS_AHEAD)
    for (values, errors), first, count in zip(results, edges, np.diff(rows).tolist()):
        for number, error in errors.items():
            damage.add(first + number, error)
        advance(count * column.row_bytes)
        if values is not None:
            yield values
    damage.raise_any()


def _run(work: Work, column: Any, find_all: bool) -> tuple[np.ndarray | None, dict[int, Any]]:
    try:
        return work(column, lambda amount: None, find_all).view(0, column.rows), {}
    except UnreadableEpisodes as damage:
        return None, damage.errors
