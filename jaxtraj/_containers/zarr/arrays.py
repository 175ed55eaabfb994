"""One episode's rows of a zarr array whose chunks ignore episodes."""

import collections
import itertools
import math
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxtraj._base.errors import FormatError
from jaxtraj._base.segments import equal_runs
from jaxtraj._columns.stored import StoredArray
from jaxtraj._containers.zarr.codecs import ChunkCodec
from jaxtraj._containers.zarr.store import Piece
from jaxtraj._io.files import File

# Slabs that other episodes may still need. The latest is kept whatever its size.
_MAX_SHARED_BYTES = 128 << 20

# The chunks that cover the same rows, in C order; `None` stands for the fill value.
Slab = tuple[Piece | None, ...]


def chunk_corners(codec: ChunkCodec) -> Iterator[tuple[int, ...]]:
    """The place of each chunk within a slab, counted in chunks."""
    counts = (-(-size // side) for size, side in zip(codec.shape[1:], codec.chunk[1:]))
    return itertools.product(*map(range, counts))


class ZarrRows(StoredArray):
    """Rows `start` to `stop`, given the slabs that hold them and the files that describe them."""

    __slots__ = ("_codec", "_slabs", "_start")

    def __init__(
        self,
        codec: ChunkCodec,
        files: tuple[File, ...],
        slabs: Sequence[Slab],
        start: int,
        stop: int,
    ) -> None:
        pieces = filter(None, itertools.chain.from_iterable(slabs))
        files = tuple(dict.fromkeys([*files, *(piece.file for piece in pieces)]))
        super().__init__((stop - start, *codec.shape[1:]), codec.dtype, files)
        self._codec, self._slabs, self._start = codec, slabs, start

    def cuts(self, rows: int) -> Sequence[int]:
        side = self._codec.chunk[0]
        step = max(1, rows // side) * side
        return [0, *range(step - self._start % side, self.shape[0], step)]

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        side, rows = self._codec.chunk[0], rows + self._start
        for number, begin, end in equal_runs(rows // side):
            first, last = number * side, min((number + 1) * side, self._codec.shape[0])
            slab = self._slabs[number - self._start // side]
            if self._start <= first and last <= self._start + self.shape[0]:
                values = _decode(self._codec, number, slab)
            else:
                values = _shared.get(self._codec, number, slab, end - begin, last - first)
            wanted: Any = rows[begin:end] - first
            if wanted[-1] - wanted[0] + 1 == len(wanted):
                wanted = slice(wanted[0], wanted[-1] + 1)
            out[begin:end] = values[wanted]


def _decode(codec: ChunkCodec, number: int, slab: Slab) -> np.ndarray:
    def chunk(corner: tuple[int, ...], piece: Piece | None) -> np.ndarray:
        if piece is None:
            return np.broadcast_to(np.array(codec.fill_value or 0, codec.dtype), codec.chunk)
        try:
            return codec.decode(piece.read())
        except FormatError as error:
            raise FormatError(f"chunk {codec.name_of((number, *corner))!r}: {error}") from error

    if codec.chunk[1:] == codec.shape[1:]:
        return chunk((0,) * (len(codec.shape) - 1), slab[0])
    values = np.empty((codec.chunk[0], *codec.shape[1:]), codec.dtype)
    for corner, piece in zip(chunk_corners(codec), slab):
        spans = (slice(at * side, (at + 1) * side) for at, side in zip(corner, codec.chunk[1:]))
        target = values[(slice(None), *spans)]
        target[...] = chunk(corner, piece)[tuple(map(slice, target.shape))]
    return values


class _SharedSlab:
    def __init__(self, rows: int, nbytes: int) -> None:
        self.rows_left, self.nbytes = rows, nbytes
        self.lock = threading.Lock()
        self.values: np.ndarray | None = None


class _SharedSlabs:
    """Slabs that cross episodes, each kept until it has given as many rows as it has."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._kept: collections.OrderedDict[Any, _SharedSlab] = collections.OrderedDict()
        self._nbytes = 0

    def get(self, codec: ChunkCodec, number: int, slab: Slab, taken: int, rows: int) -> np.ndarray:
        key = codec, number
        with self._lock:
            if (shared := self._kept.pop(key, None)) is None:
                # Small slabs count as more than they are, which bounds their number.
                nbytes = codec.chunk[0] * math.prod(codec.shape[1:]) * codec.dtype.itemsize
                shared = _SharedSlab(rows, max(nbytes, 1 << 16))
            else:
                self._nbytes -= shared.nbytes
            shared.rows_left -= taken
            if shared.rows_left > 0:
                while self._kept and self._nbytes + shared.nbytes > _MAX_SHARED_BYTES:
                    self._nbytes -= self._kept.popitem(last=False)[1].nbytes
                self._kept[key] = shared
                self._nbytes += shared.nbytes
        with shared.lock:
            if shared.values is None:
                shared.values = _decode(codec, number, slab)
            else:
                for piece in filter(None, slab):
                    piece.file.check()
            return shared.values


_shared = _SharedSlabs()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shared.reset)  # Another thread may have held a lock.
