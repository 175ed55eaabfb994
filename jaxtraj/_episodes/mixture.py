"""The parts of a mixture, and new values for a leaf that is padded across them.

`info["datasets"]` lists the named parts, and `meta["dataset"]` picks one. After `concat(pad=...)`
a leaf may be narrower in some parts, or absent. A function that changes it sees each part at its
own width and nothing absent, and its results are padded again.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.array import Array, full_width
from jaxtraj._arrays.dtypes import common_dtype
from jaxtraj._arrays.views import JoinedArray, ZeroArray, fitted
from jaxtraj._base.errors import SelectionError, listing, place
from jaxtraj._base.segments import starts_of
from jaxtraj._episodes.leaf import Leaf
from jaxtraj._episodes.meta import FrozenDict

DATASETS = "datasets"


def part_names(info: Mapping[str, Any]) -> list[Hashable]:
    """In the order of `dataset_id`; none without a `concat` of a mapping. Subsets keep them all."""
    parts = info.get(DATASETS)
    return list(parts) if isinstance(parts, Mapping) else []


def part_ids(info: Mapping[str, Any], meta: Sequence[Mapping[str, Any]]) -> np.ndarray:
    """Each episode's `dataset_id`, as int32."""
    places = {name: number for number, name in enumerate(part_names(info))}
    for entry in meta:
        if entry.get("dataset") not in places:
            raise SelectionError(
                f"{place(entry['file'], entry['name'], 'dataset_id')}: its meta['dataset'] is "
                f"{entry.get('dataset')!r}, but the parts are {listing(places)}. Give each "
                "episode its part: episodes.with_meta(dataset=[...])"
            )
    return np.array([places[entry.get("dataset")] for entry in meta], np.int32)


def regrouped(info: Mapping[str, Any], meta: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    """The `info` after `meta["dataset"]` was set. New names make the parts be numbered anew."""
    known, names = part_names(info), dict.fromkeys(entry["dataset"] for entry in meta)
    if not known or names.keys() <= set(known):
        return info
    shared = FrozenDict({key: value for key, value in info.items() if key != DATASETS})
    return {**info, DATASETS: FrozenDict({n: info[DATASETS].get(n, shared) for n in names})}


class Repadded:
    """Columns for groups of episodes, padded and joined again as `concat` would.

    Attributes:
        column: The whole, with zeros for the episodes that are in no group.
    """

    def __init__(
        self,
        name: str,
        groups: Sequence[tuple[np.ndarray, Array]],
        lengths: np.ndarray,
        like: Sequence[Leaf],
    ) -> None:
        """`groups` has episode numbers and their column. A vector that is as wide as one of
        `like` in every episode is padded as far as that one.
        """
        columns = [column for _, column in groups]
        self._widths = np.zeros(len(lengths), np.int64)
        self._is_real = np.zeros(len(lengths), bool)
        for episodes, column in groups:
            self._widths[episodes], self._is_real[episodes] = full_width(column.row_shape), True
        self._is_padded = any(leaf.widths is not None for leaf in like)
        shape, dtype = _common_spec(name, columns)
        for leaf in reversed(like) if self._is_real.any() else ():
            if len(shape) == len(leaf.column.row_shape) == 1 and leaf.has_widths(self._widths):
                shape = leaf.column.row_shape
        parts = [fitted(column, shape, dtype) for column in columns]
        if not self._is_real.all():
            parts.append(ZeroArray((int(lengths.max()) + 1, *shape), dtype))
        firsts = starts_of([part.rows for part in parts])
        self._firsts = np.full(len(lengths), firsts[-1])
        for (episodes, _), first in zip(groups, firsts):
            self._firsts[episodes] = first
        self.column = JoinedArray(parts) if len(parts) > 1 else parts[0]

    def moved(self, leaf: Leaf) -> Leaf:
        """A leaf whose rows are those of each episode's own column, on the whole instead."""
        return leaf.replace(
            column=self.column,
            starts=self._firsts + leaf.starts * self._is_real,
            final=None if leaf.final is None else self._firsts + leaf.final * self._is_real,
            widths=self._widths if self._is_padded else None,
        )


def changed_by_width(
    name: str, leaf: Leaf, lengths: np.ndarray, change: Callable[[Leaf, np.ndarray], Array]
) -> Repadded:
    """Calls `change` with the episodes of each real width, unpadded, and with their lengths."""
    widths, groups = leaf.real_widths(), []
    # A leaf that no episode has still needs its new shape and dtype.
    for width in np.unique(widths[widths > 0]).tolist() or [leaf.full_width]:
        episodes = np.flatnonzero(widths == width)
        shape = (width,) if len(leaf.column.row_shape) == 1 else leaf.column.row_shape
        own = leaf.subset(episodes).replace(column=fitted(leaf.column, shape, leaf.column.dtype))
        groups.append((episodes, change(own, lengths[episodes])))
    return Repadded(name, groups, lengths, [leaf])


def absent_zeroed(leaves: Mapping[str, Leaf], lengths: np.ndarray) -> dict[str, Leaf]:
    """The leaves with zeros for the episodes that lack them, whatever their columns hold there."""
    wholes: dict[Array, Repadded] = {}
    zeroed = dict(leaves)
    for path, leaf in leaves.items():
        if leaf.widths is not None and not leaf.widths.all() and not leaf.role:
            if leaf.column not in wholes:
                group = np.flatnonzero(leaf.widths), leaf.column
                wholes[leaf.column] = Repadded(path, [group], lengths, [])
            zeroed[path] = wholes[leaf.column].moved(leaf).replace(widths=leaf.widths)
    return zeroed


def _common_spec(name: str, columns: Sequence[Array]) -> tuple[tuple[int, ...], np.dtype]:
    shapes, dtype = {c.row_shape for c in columns}, common_dtype(c.dtype for c in columns)
    if dtype is None or (len(shapes) > 1 and any(len(shape) != 1 for shape in shapes)):
        found = listing(f"{column.dtype}{list(column.row_shape)}" for column in columns)
        raise ValueError(
            f"{name} gives rows of {found} for the parts of the mixture, which cannot be padded to "
            "one. Return vectors of one dtype, or rows of one shape."
        )
    return max(shapes), dtype
