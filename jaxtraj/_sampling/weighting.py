"""Drawing in proportion to `step_weights`. A seed keeps its order, so none of this changes."""

import numpy as np

from jaxtraj._base.lazy import cached_property
from jaxtraj._base.permutation import mix
from jaxtraj._base.segments import starts_of

# A cell is this many bits wide, which leaves 33 bits of an int64 for its number.
CELL_BITS = 30


class Weighting:
    """Stratified sampling: items lie along a line, each as long as its weight.

    A group of n items is scaled to n cells. An order shuffles cells as it would shuffle items, and
    in each epoch a cell stands for the item under one random point in it. So an item comes within
    two of its due number of times in every epoch, and neighbouring cells give neighbouring items,
    as a pool needs.

    Args:
        weights: Positive, and sorted by group.
        sizes: How many of them each group has.

    Attributes:
        edges: Where each item begins, and the last one ends.
    """

    def __init__(self, weights: np.ndarray, sizes: np.ndarray) -> None:
        firsts = starts_of(sizes)
        # Scaled first, so that no sum overflows, and no group is lost in the rounding of another.
        # A running sum is the same on every machine, which a pairwise one need not be.
        largest = np.maximum.reduceat(weights, firsts)
        sums = np.append(0, np.cumsum(weights / np.repeat(largest, sizes)))
        within = sums[:-1] - np.repeat(sums[firsts], sizes)
        within *= np.repeat(sizes / (sums[firsts + sizes] - sums[firsts]), sizes)
        within = np.minimum(within, np.repeat(sizes, sizes)) * 2**CELL_BITS
        begins = np.rint(within).astype(np.int64) + np.repeat(firsts << CELL_BITS, sizes)
        self.edges = np.append(begins, len(weights) << CELL_BITS)

    @cached_property
    def first_items(self) -> np.ndarray:
        """The item at the beginning of each cell, and at the end of the line."""
        cells = np.arange(len(self.edges), dtype=np.int64)
        return self.edges[1:].searchsorted(cells << CELL_BITS, side="right")

    def items(self, cells: np.ndarray, key: np.ndarray, epochs: np.ndarray) -> np.ndarray:
        """What each cell stands for in its epoch."""
        points, ends = _points(cells, key, epochs), self.edges[1:]
        items = self.first_items.take(cells)
        # Few cells hold more than three items, and a search costs many times these steps.
        for _ in range(2):
            items += ends.take(items) <= points
        further = np.flatnonzero(ends.take(items) <= points)
        items[further] = ends.searchsorted(points[further], side="right")
        return items

    def cells_before(self, items: np.ndarray, key: np.ndarray, epochs: np.ndarray) -> np.ndarray:
        """How many cells stand for earlier items than each of these, in its epoch."""
        edges = self.edges[items]
        cells = edges >> CELL_BITS
        return cells + (_points(cells, key, epochs) < edges)


def _points(cells: np.ndarray, key: np.ndarray, epochs: np.ndarray) -> np.ndarray:
    bits = mix(key, epochs << (63 - CELL_BITS) | cells) >> np.uint64(64 - CELL_BITS)
    return cells << CELL_BITS | bits.view(np.int64)
