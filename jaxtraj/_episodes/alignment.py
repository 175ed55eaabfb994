"""Keeping what the row that `align` drops says of its episode: its flags, and its only reward."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jaxtraj._arrays.array import Array, StoredRows
from jaxtraj._arrays.chunk_cache import NO_CACHE, ChunkCache
from jaxtraj._arrays.views import copied, is_worth_copying
from jaxtraj._base.segments import Ranges, expand, starts_of
from jaxtraj._episodes.corrections import correction, with_corrections
from jaxtraj._episodes.episodes import Episodes, leaves_of
from jaxtraj._episodes.kinds import kind_of
from jaxtraj._episodes.leaf import Leaf

# No discount: RLDS calls the last row's invalid, and it may be 0 where an episode was only cut off.
_MOVED = {
    "drop_last_action": ("end", "not_end", "success", "reward"),
    "drop_first_action": ("start",),
}
_CHANGE = "what was set only in the row that `align` drops was moved to the step beside it"
_EPISODES_AT_ONCE = 1024


class PatchedArray(Array):
    """Another column, with other values in a few `rows`, which rise."""

    def __init__(self, column: Array, rows: np.ndarray, values: np.ndarray) -> None:
        super().__init__(column.shape, column.dtype)
        self._column, self._patched, self._values = column, rows, values

    @property
    def inputs(self) -> Sequence[Array]:
        return [self._column]

    def stored_rows(self, rows: np.ndarray, tags: np.ndarray) -> Iterator[StoredRows]:
        return self._column.stored_rows(rows, tags)

    def read(
        self,
        rows: np.ndarray,
        out: np.ndarray,
        targets: np.ndarray | None = None,
        cache: ChunkCache = NO_CACHE,
    ) -> None:
        self._column.read(rows, out, targets, cache)
        nearest = np.searchsorted(self._patched, rows).clip(max=len(self._patched) - 1)
        hits = np.flatnonzero(self._patched[nearest] == rows)
        out[hits if targets is None else targets[hits]] = self._values[nearest[hits]]


def moving_outcomes(episodes: Episodes, align: str | None) -> dict[str, str]:
    """The kind of each leaf that may change."""
    kinds: dict[str, str] = {}
    for path, leaf in leaves_of(episodes).items() if align in _MOVED else ():
        kind = kind_of(path, leaf)
        if kind and leaf.stride and kind in _MOVED[align or ""] and leaf.column.dtype.kind != "c":
            kinds[path] = kind
    return kinds


def with_outcomes_kept(episodes: Episodes, kinds: Mapping[str, str]) -> Episodes:
    """For episodes that were just aligned, so that their columns still have the dropped rows."""
    leaves, corrections = dict(leaves_of(episodes)), []
    for path, kind in kinds.items():
        column = _patched(leaves[path], episodes.lengths, kind)
        if column is not None:
            if is_worth_copying(column, column.rows):
                column = copied(column, Ranges.whole(column.rows))
            leaves[path] = leaves[path].replace(column=column)
            corrections.append(correction(_CHANGE, None, path))
    if not corrections:
        return episodes
    return episodes._with(leaves=leaves, info=with_corrections(episodes.info, corrections))


def _patched(leaf: Leaf, lengths: np.ndarray, kind: str) -> Array | None:
    """`None` if no value changes. Each number of a row goes by itself, as for several agents."""
    is_real, column = leaf.real_widths() > 0, leaf.column
    starts, lengths = leaf.starts[is_real], lengths[is_real]
    rows = starts if kind == "start" else starts + lengths - 1
    kept, dropped = column.take(rows), column.take(rows - 1 if kind == "start" else rows + 1)
    if kind == "not_end":
        moves = (kept != 0) & (dropped == 0)
    else:  # NaN only fills a row that has no reward.
        moves = (kept == 0) & (dropped != 0) & (dropped == dropped)
    if kind == "reward":
        candidates = np.flatnonzero(_any_in_row(moves))
        for first in range(0, len(candidates), _EPISODES_AT_ONCE):
            some = candidates[first : first + _EPISODES_AT_ONCE]
            is_rewarded = column.take(expand(starts[some], lengths[some])) != 0
            moves[some] &= ~np.logical_or.reduceat(is_rewarded, starts_of(lengths[some]))
    changed = _any_in_row(moves)
    if not changed.any():
        return None
    kept[moves] = dropped[moves]
    return PatchedArray(column, rows[changed], kept[changed])


def _any_in_row(flags: np.ndarray) -> np.ndarray:
    return flags if flags.ndim == 1 else np.logical_or.reduce(flags, axis=1)
