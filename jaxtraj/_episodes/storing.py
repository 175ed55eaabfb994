"""What loading and saving do with the inside of `Episodes`, which is closed to other packages."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.array import Array
from jaxtraj._episodes.cutting import Cuts
from jaxtraj._episodes.episodes import Episodes
from jaxtraj._episodes.leaf import narrow_leaves
from jaxtraj._episodes.meta import Meta
from jaxtraj._episodes.mixture import absent_zeroed
from jaxtraj._episodes.split import REPEAT, repeat_marks

# During a load, the key of meta for the start, stop and own meta of each segment that is to be cut.
SEGMENTS = "jaxtraj_segments"


def with_storage(episodes: Episodes, columns: Mapping[Array, Array], cache: str) -> Episodes:
    """The same episodes, with these columns exchanged for others that give the same rows."""
    leaves = [x.replace(column=columns.get(x.column, x.column)) for x in episodes._all_leaves()]
    return episodes._with_all_leaves(leaves)._with(cache=cache)


def with_absent_zeroed(episodes: Episodes) -> Episodes:
    """Finishes a loaded mixture, whose columns are short of rows where an episode lacks a leaf."""
    return episodes._with(leaves=absent_zeroed(episodes._leaves, episodes.lengths))


def meta_to_save(episodes: Episodes) -> Sequence[Meta]:
    """With a mark on repeats, which would otherwise pass for strangers in their new files."""
    marks = repeat_marks(episodes._meta, episodes._origins)
    return [
        Meta(entry | {REPEAT: marks[number]}) if number in marks else entry
        for number, entry in enumerate(episodes._meta)
    ]


def with_repeats_known(episodes: Episodes) -> Episodes:
    """Finishes a loaded dataset: the marks of `meta_to_save` stay in the origins alone."""
    if not any(REPEAT in entry for entry in episodes._meta):
        return episodes
    meta = [Meta({k: v for k, v in entry.items() if k != REPEAT}) for entry in episodes._meta]
    return episodes._with(meta=meta, origins=episodes._meta)


def with_segments_cut(episodes: Episodes) -> Episodes:
    """Finishes a load with `edits`: cuts the episodes whose meta lists segments."""
    if not any(SEGMENTS in entry for entry in episodes._meta):
        return episodes
    stored = [Meta({k: v for k, v in entry.items() if k != SEGMENTS}) for entry in episodes._meta]
    places: list[tuple[int, int, int]] = []
    given = {}
    for number, entry in enumerate(episodes._meta):
        for start, stop, own in entry.get(SEGMENTS, [(0, entry["length"], None)]):
            if own:
                given[len(places)] = own
            places.append((number, start, stop))
    numbers, starts, stops = np.array(places, np.int64).T
    cut = episodes._with(meta=stored)._cut(Cuts(numbers, starts, stops, given))
    meta = [
        own if SEGMENTS in episodes._meta[number] else Meta(stored[number], id=own["id"])
        for own, (number, _, _) in zip(cut._meta, places)
    ]
    return cut._with(meta=meta)


def with_info(episodes: Episodes, **changes: Any) -> Episodes:
    return episodes._with(info=episodes._info | changes)


def with_own_streams(episodes: Episodes) -> Episodes:
    """For `load`: each streamed column without the episodes that these do not have."""
    # Such a column keeps episodes whole, so the first step of each tells it enough.
    leaves = narrow_leaves(
        episodes._all_leaves(),
        np.ones_like(episodes.lengths),
        lambda column, in_use: column.narrowed(in_use) if column.is_streamed else None,
    )
    return episodes._with_all_leaves(leaves)
