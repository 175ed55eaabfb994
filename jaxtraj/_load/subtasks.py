"""One numbering of subtasks, for datasets that are loaded together."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.array import Array
from jaxtraj._arrays.views import MemoryArray
from jaxtraj._base.errors import FormatError
from jaxtraj._base.paths import moved
from jaxtraj._episodes.subtasks import (
    NO_SUBTASK,
    SUBTASK_ID,
    SUBTASKS,
    numbered,
    renumbered,
    subtasks_in,
)
from jaxtraj._load.catalog import Catalog, Described


def join_subtasks(
    catalog: Catalog, described: Sequence[Described], rename: Mapping[str, str]
) -> dict[str, Any]:
    """Renumbers the episodes' arrays in place, and returns what that changes in `info`."""
    texts = {dataset: subtasks_in(dataset.listing.info) for dataset in catalog.datasets}
    if len(set(map(tuple, texts.values()))) == 1:
        return {}
    numbers: dict[str, int] = {}
    numbered((text for own in texts.values() for text in own), numbers)
    path = moved(SUBTASK_ID, {old: new for new, old in rename.items()})
    sharing = collections.defaultdict(list)
    if any(path in episode.contents.arrays for episode in described):
        for episode in described:
            sharing[id(episode.contents.arrays)].append(episode)
    for group in sharing.values():
        arrays, own = group[0].contents.arrays, texts[group[0].dataset]
        if isinstance(array := arrays.get(path), Array):
            try:
                ids = renumbered(array.take(np.arange(array.rows)), own, numbers)
                arrays[path] = MemoryArray(ids, array.files)
            except FormatError as error:
                arrays[path] = error
        elif array is None and not own:
            rows = max((e.contents.start or 0) + e.contents.length for e in group)
            arrays[path] = MemoryArray(numbered([NO_SUBTASK], numbers).repeat(rows))
    return {SUBTASKS: list(numbers)}
