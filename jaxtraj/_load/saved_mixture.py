"""Giving the leaves of a saved mixture back what they knew of its parts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.streamed import StreamedColumn
from jaxtraj._base.paths import root
from jaxtraj._episodes.implied import dataset_id_leaf, present_leaf, with_present
from jaxtraj._episodes.leaf import Leaf
from jaxtraj._episodes.meta import Meta
from jaxtraj._episodes.parts import part_names
from jaxtraj._load.catalog import Described
from jaxtraj._load.request import Request

# An episode that lacks a leaf keeps this many rows in its column, so that the column's episodes
# stay those of the load. `with_absent_zeroed` moves it off them when the load is finished.
ROWS_OF_ABSENT = 2


class Padding:
    """What the chosen episodes say of their padding. It is false for an ordinary dataset."""

    def __init__(self, described: Sequence[Described]) -> None:
        self._described = described
        self._is_padded = any(episode.contents.padding is not None for episode in described)

    def __bool__(self) -> bool:
        return self._is_padded

    def lacks(self, source: str) -> np.ndarray:
        return self._table(source, 1)[0] == 0

    def applied_to(self, leaf: Leaf) -> Leaf:
        """A leaf of a stored column, with its widths and the terminal rows that are real."""
        column = leaf.column
        if not (self and isinstance(column, StreamedColumn)):
            return leaf
        widths, is_real = self._table(column.key, leaf.full_width)
        if root(column.key) != "obs":
            return leaf.replace(widths=widths)
        lengths = [episode.meta["length"] for episode in self._described]
        terminals = (column.counts > lengths) & (is_real > 0)
        has_terminal = bool((terminals | (widths == 0)).all())
        some = terminals if terminals.any() and not has_terminal else None
        return leaf.replace(widths=widths, has_terminal=has_terminal, some_terminals=some)

    def _table(self, source: str, width: int) -> np.ndarray:
        entries = ((e.contents.padding or {}).get(source, (width, True)) for e in self._described)
        return np.array(list(entries), np.int64).T


def with_mixture_keys(
    leaves: Mapping[str, Leaf], meta: Sequence[Meta], info: Mapping[str, Any], request: Request
) -> dict[str, Leaf]:
    """With `present` and `dataset_id` made as `concat` makes them, where they were loaded."""
    made = dict(leaves)
    if "dataset_id" in made and not made["dataset_id"].stride and part_names(info):
        made["dataset_id"] = dataset_id_leaf(info, meta)
    mirrors = [
        path
        for path, leaf in leaves.items()
        if root(path) == "present" and not leaf.stride and leaf.widths is not None
    ]
    selection = request.selection
    is_as_saved = selection.keys == ("*",) and not selection.exclude and not request.rename
    is_whole = {"*", "present"} & {*selection.keys} and "present" not in map(
        root, selection.exclude
    )
    data = {path: leaf for path, leaf in made.items() if path not in mirrors}
    if mirrors and data and is_whole and not is_as_saved:
        return with_present(data)
    mirrored = {path: data.get(path.removeprefix("present/")) for path in mirrors}
    return made | {path: present_leaf(leaf) for path, leaf in mirrored.items() if leaf}
