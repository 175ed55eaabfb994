"""Placing a slab of decoded chunks into rows, with a few strided copies."""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

# Up to this many channels are copied one by one: NumPy is slow when its innermost loop is short.
_MAX_CHANNELS = 4


class _Part(NamedTuple):
    """Along one axis: `chunks` from `first` on, and `width` entries of each from `inner` on."""

    first: int
    chunks: int
    inner: int
    width: int


class _Copy(NamedTuple):
    target: tuple[slice, ...]
    split_shape: tuple[int, ...]
    source: tuple[slice, ...]


class SlabLayout:
    """How the chunks that cover the same rows tile one row."""

    def __init__(self, row_shape: tuple[int, ...], chunk: tuple[int, ...]) -> None:
        self.chunk = chunk
        self.grid = tuple(-(-size // side) for size, side in zip(row_shape, chunk[1:]))
        rank = len(row_shape)
        # From (grid..., rows, chunk...) to (rows, grid, chunk, grid, chunk, ...).
        self._axes = (rank, *(axis for i in range(rank) for axis in (i, rank + 1 + i)))
        parts = [_parts(size, side) for size, side in zip(row_shape, chunk[1:])]
        if rank > 1 and chunk[-1] < row_shape[-1] <= _MAX_CHANNELS:
            parts[-1] = [_Part(c // chunk[-1], 1, c % chunk[-1], 1) for c in range(row_shape[-1])]
        self._copies = [_copy(choice, chunk[1:]) for choice in itertools.product(*parts)]

    def place(self, slab: np.ndarray, rows: Any, out: np.ndarray) -> None:
        """Copies `rows` of a flat slab, its chunks in C order, into `out`."""
        tiles = slab.reshape(*self.grid, *self.chunk).transpose(self._axes)[rows]
        for target, split_shape, source in self._copies:
            # Splitting an axis in two always gives a view.
            out[target].reshape(len(out), *split_shape)[...] = tiles[source]


@functools.lru_cache(maxsize=256)
def slab_layout(row_shape: tuple[int, ...], chunk: tuple[int, ...]) -> SlabLayout:
    return SlabLayout(row_shape, chunk)


def _parts(size: int, side: int) -> list[_Part]:
    whole, rest = divmod(size, side)
    return [
        part for part in (_Part(0, whole, 0, side), _Part(whole, 1, 0, rest)) if all(part[1::2])
    ]


def _copy(parts: tuple[_Part, ...], sides: tuple[int, ...]) -> _Copy:
    target, source = [slice(None)], [slice(None)]
    split_shape: list[int] = []
    for (first, count, inner, width), side in zip(parts, sides):
        start = first * side + inner
        target.append(slice(start, start + count * width))
        split_shape += [count, width]
        source += [slice(first, first + count), slice(inner, inner + width)]
    return _Copy(tuple(target), tuple(split_shape), tuple(source))
