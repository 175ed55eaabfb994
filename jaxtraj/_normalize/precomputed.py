"""A normaliser in `batches`: each step of a state source once, instead of in every batch.

Normalising a value costs several times as much as gathering it, and a step is gathered for every
window that holds it, in every epoch. Both ways give the same bits.
"""

import contextlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from jaxtraj._arrays.views import MemoryArray
from jaxtraj._base.errors import JaxtrajError
from jaxtraj._base.lazy import cached_property
from jaxtraj._base.memory import available_memory
from jaxtraj._base.paths import Tree, flatten_tree, nest
from jaxtraj._base.segments import Segments, starts_of
from jaxtraj._episodes.leaf import Leaf
from jaxtraj._sampling.plan import SourcePlan
from jaxtraj._sampling.windows import AT_T
from jaxtraj._stats.masks import Shape

# Normalises a tree in place, but for the leaves at these paths.
InPlace = Callable[[Tree, Collection[str]], Tree]

_MOST_BYTES = 1 << 30
_PIECE_BYTES = 1 << 20


class NormalisedBlocks:
    """A normaliser that takes many batches at once. The copies are made for the first batch.

    Args:
        raw: In the data's own units.
        normalise: The normaliser.
        shapes: Of the statistics, for each path that it changes.
    """

    def __init__(self, raw: SourcePlan, normalise: InPlace, shapes: Mapping[str, Shape]) -> None:
        self._raw, self._normalise, self._shapes = raw, normalise, shapes

    def __reduce__(self) -> tuple[Any, ...]:
        return NormalisedBlocks, (self._raw, self._normalise, self._shapes)

    @cached_property
    def plan(self) -> SourcePlan:
        """What to gather the batches from, which has part of the work done."""
        return self._raw.with_leaves(self._copies) if self._copies else self._raw

    def __call__(self, stack: Tree) -> Tree:
        return self._normalise(stack, self._copies)

    @cached_property
    def _copies(self) -> dict[str, Leaf]:
        copies = {}
        # Beside frames there is nothing to gain, and a damaged record must be zeros beforehand.
        if not all(column.is_low_dim and column.is_in_memory for column in self._raw.columns):
            return {}
        room = min(_MOST_BYTES, available_memory() // 8)
        for path in filter(self._goes_by_step, self._raw.leaves):
            counts, column = self._rows_in_reach(path), self._raw.leaves[path].column
            nbytes = int(counts.sum()) * column.row_bytes // column.dtype.itemsize * 4
            if 0 < nbytes <= room:
                # The batch that has the fault raises it, if one is ever drawn.
                with contextlib.suppress(JaxtrajError, TypeError, ValueError):
                    copies[path] = self._copy(path, counts)
                    room -= nbytes
        return copies

    def _goes_by_step(self, path: str) -> bool:
        """Whether a step's result is the same in every record that has it."""
        leaf, windows = self._raw.leaves[path], self._raw.windows
        if path not in self._shapes or leaf.column.dtype == bool:
            return False
        return (
            len(self._shapes[path]) <= len(leaf.column.row_shape)
            and windows.get(path, AT_T).pad != "zero"
            and all(
                not guide.stride and windows.get(name, AT_T).offsets == 0
                for name, guide in self._guides(path).items()
            )
        )

    def _guides(self, path: str) -> dict[str, Leaf]:
        """The leaves that say how this one is normalised."""
        leaves = self._raw.leaves
        return {name: leaves[name] for name in ("dataset_id", f"present/{path}") if name in leaves}

    def _rows_in_reach(self, path: str) -> np.ndarray:
        """For each episode. A goal may be the terminal observation."""
        goals, lengths = self._raw.goals.values(), self._raw.episodes.lengths
        if not self._raw.leaves[path].stride:
            return np.ones_like(lengths)
        return next((goal.last_steps + 1 for goal in goals if path in goal.leaves), lengths)

    def _copy(self, path: str, counts: np.ndarray) -> Leaf:
        """Episode by episode, since parts with other statistics may share the rows of a column."""
        leaf = self._raw.leaves[path]
        needed = self._guides(path) | {path: leaf}
        episodes, starts = Segments(counts), starts_of(counts)
        array = np.empty((episodes.total, *leaf.column.row_shape), np.float32)
        size = max(1, _PIECE_BYTES // leaf.column.row_bytes)
        for first in range(0, len(array), size):
            rows = np.arange(first, min(first + size, len(array)))
            episode = episodes.find(rows)
            t = rows - starts[episode]
            steps = {p: x.column.take(x.starts[episode] + t * x.stride) for p, x in needed.items()}
            array[first : first + size] = flatten_tree(self._normalise(nest(steps), ()))[path]
        return Leaf(MemoryArray(array), starts, leaf.stride)
