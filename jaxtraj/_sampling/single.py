"""One record at a time, as stock Grain asks for them.

On one record, NumPy's cost for each call is all there is. So this follows a source's plan with
Python's integers and slices, and gives what `locate` and a gather would.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.array import Array, blank
from jaxtraj._base.paths import Tree
from jaxtraj._sampling.goals import host_key, one_distance
from jaxtraj._sampling.windows import Addressing, Tables

_REAL = np.ones((), bool)


class _Offsets:
    """The steps of one window, relative to t."""

    def __init__(self, offsets: Any) -> None:
        self._offsets = np.array(offsets)
        self._least, self._most = int(self._offsets.min()), int(self._offsets.max())
        self._all_real = np.ones(self._offsets.shape, bool)
        self._is_single = not isinstance(offsets, tuple)
        self._is_run = offsets == tuple(range(self._least, self._least + self._offsets.size))

    def locate(self, t: int, last: int) -> tuple[int | slice | np.ndarray, np.ndarray]:
        """The steps, as the index that NumPy takes quickest, and which are real."""
        first, final = t + self._least, t + self._most
        if first >= 0 and final <= last:
            if self._is_run:
                return slice(first, final + 1), self._all_real
            return first if self._is_single else self._offsets + t, self._all_real
        if self._is_single:
            return 0 if first < 0 else last, np.zeros((), bool)
        wanted = self._offsets + t
        steps = np.minimum(wanted, last) if final > last else wanted
        steps = np.maximum(steps, 0) if first < 0 else steps
        return steps, steps == wanted


class SingleReader:
    """Its goals are those of `take` with seed 0."""

    def __init__(self, addressing: Addressing, tables: Tables, columns: Sequence[Array]) -> None:
        self._offsets = [
            key if isinstance(key, str) else _Offsets(key) for key in addressing.offsets
        ]
        self._goals = [
            (name, host_key(name, 0).item(), max_steps, *own)
            for (name, max_steps), own in zip(addressing.goals, tables.goals)
        ]
        self._last_steps = tables.last_steps
        self._masks = addressing.masks
        # Plain tuples, which `read` unpacks quickest.
        self._reads = []
        for read in addressing.reads:
            table, stride, offsets = addressing.addresses[read.address]
            *branches, name = read.path.split("/")
            column = columns[read.column]
            whole = column.view(0, column.rows) if stride else None
            starts, has_zeros = tables.starts[table], read.zero_outside is not None
            self._reads.append((branches, name, column, whole, starts, stride, offsets, has_zeros))

    def read(self, number: int, episode: int, t: int) -> Tree:
        last = self._last_steps.item(episode)
        steps_to = {}
        for name, key, max_steps, last_steps, quantiles in self._goals:
            room = last_steps.item(episode) - t
            steps_to[name] = one_distance(key, number, room, max_steps, quantiles)
        located = [
            (t + steps_to[offsets], _REAL) if isinstance(offsets, str) else offsets.locate(t, last)
            for offsets in self._offsets
        ]
        record: Tree = {}
        for branches, name, column, whole, starts, stride, offsets, has_zeros in self._reads:
            first = starts.item(episode)
            steps, real = located[offsets]
            if whole is None:
                steps = np.arange(steps.start, steps.stop) if isinstance(steps, slice) else steps
                rows = np.array(first + steps * stride, ndmin=1)
                values = column.take(rows).reshape(real.shape + column.row_shape)
            elif isinstance(steps, int):
                values = whole[first + steps, ...].copy()
            elif isinstance(steps, slice):
                values = whole[first + steps.start : first + steps.stop].copy()
            else:
                values = np.ascontiguousarray(whole[steps + first])
            if has_zeros:
                values[~real] = blank(column.dtype)
            node = record
            for branch in branches:
                node = node.setdefault(branch, {})
            node[name] = values
        if steps_to:
            record["steps_to"] = {name: np.array(k, np.int32) for name, k in steps_to.items()}
        if self._masks:
            record["mask"] = {key: located[offsets][1].copy() for key, offsets in self._masks}
        return record
