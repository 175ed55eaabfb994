"""A padded mixture taken apart again, since its zeros would pass for dead sensors and cameras."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxtraj._arrays.column import Column
from jaxtraj._arrays.computed import ConvertedColumn
from jaxtraj._episodes.episodes import Episodes, leaves_of
from jaxtraj._episodes.leaf import Leaf
from jaxtraj._episodes.meta import comparable


class Robot(NamedTuple):
    """Episodes whose values can be compared with each other.

    Attributes:
        numbers: Their places in the whole.
        leaves: Those that they have, at their own widths.
        label: What a message about them all begins with.
    """

    numbers: np.ndarray
    leaves: dict[str, Leaf]
    label: str


def robots_of(episodes: Episodes) -> Iterator[Robot]:
    """By dataset and by what is present. Anything but a padded mixture is one robot."""
    leaves = {path: leaf for path, leaf in leaves_of(episodes).items() if not leaf.role}
    if all(leaf.widths is None for leaf in leaves.values()):
        yield Robot(np.arange(len(episodes)), leaves, "")
        return
    widths = np.stack([leaf.real_widths() for leaf in leaves.values()], axis=1)
    groups: dict[object, list[int]] = {}
    for number, entry in enumerate(episodes.meta):
        key = comparable(entry.get("dataset")), widths[number].tobytes()
        groups.setdefault(key, []).append(number)
    cut = functools.cache(_CutColumn)  # `Roles` knows `next_obs` by its sharing a column.
    for numbers in map(np.array, groups.values()):
        own = {}
        for (path, leaf), width in zip(leaves.items(), widths[numbers[0]].tolist()):
            if width:
                column = cut(leaf.column, width) if width < leaf.full_width else leaf.column
                own[path] = leaf.subset(numbers).replace(column=column, widths=None)
        first = episodes.meta[numbers[0]]
        name = first.get("dataset")
        part = f"the part with {first['name']!r}" if name is None else repr(name)
        yield Robot(numbers, own, f"In {part}: ")


class _CutColumn(ConvertedColumn):
    """The first dimensions of each vector."""

    def __init__(self, column: Column, width: int) -> None:
        super().__init__(column, (width,), column.dtype)

    def _convert(self, values: np.ndarray) -> np.ndarray:
        return values[:, : self.row_shape[0]]
