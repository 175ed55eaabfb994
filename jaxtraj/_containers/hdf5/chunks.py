"""Chunked HDF5 datasets, read by offset and inflated without h5py and its lock.

A slab is the chunks that cover the same rows. It is the least that a read can decode: h5py's
automatic chunks spread one frame over dozens of them.
"""

import contextlib
import functools
import itertools
import math
import operator
from typing import Any, NamedTuple

import deflate
import h5py
import numpy as np

from jaxtraj._base.errors import FormatError
from jaxtraj._base.segments import equal_runs
from jaxtraj._columns.stored import Extents
from jaxtraj._containers.hdf5.arrays import LibraryArray
from jaxtraj._containers.hdf5.headers import SIGNATURE, UNUSUAL, Chunk, Headers
from jaxtraj._io.files import File, Handle, bytes_of

# An index of up to this many chunks is made while listing, and is among the arguments.
FEW_CHUNKS = 32
# Chunks this close together are fetched by one read, along with what lies between them.
_MAX_GAP_BYTES = 1 << 16
# Deflate shrinks data by this factor at most.
_MAX_DEFLATION = 1032
# Up to this many channels are copied one by one: NumPy is slow when its innermost loop is short.
_MAX_CHANNELS = 4


class ChunkedArray(LibraryArray):
    """Chunks that are plain, deflated, or shuffled and deflated.

    Its index has the offset and size of each chunk of each slab. It is found on first use, in the
    B-tree at the address `tree` if that is known, else by h5py. An empty index leaves the reading
    to h5py, as when a chunk was never written.
    """

    __slots__ = ("_chunk", "_deflated", "_index", "_shuffled", "_tree")

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype,
        files: tuple[File, ...],
        name: bytes,
        chunk: tuple[int, ...],
        deflated: bool,
        shuffled: bool,
        tree: int | None = None,
        index: np.ndarray | None = None,
    ) -> None:
        super().__init__(shape, dtype, files, name, chunk[0])
        self._chunk, self._deflated, self._shuffled = chunk, deflated, shuffled
        self._tree, self._index = tree, index

    def arguments(self) -> tuple[Any, ...]:
        index = self._index if self._index is not None and self.has_few_chunks else None
        layout = self._chunk, self._deflated, self._shuffled, self._tree, index
        return self.shape, self.dtype, self.files, self._name, *layout

    @property
    def has_few_chunks(self) -> bool:
        return math.prod(self.shape) <= FEW_CHUNKS * math.prod(self._chunk)

    def prepare(self) -> None:
        self._indexed()

    def _indexed(self) -> np.ndarray:
        if self._index is None and self._tree is not None:
            with contextlib.suppress(*UNUSUAL):
                self.index_from(Headers(self.files[0]).chunks(self._tree, len(self.shape)))
        if self._index is None:
            return self.with_dataset(lambda dataset: self.index_with_h5py(dataset.id))
        return self._index

    def index_with_h5py(self, dataset: h5py.h5d.DatasetID) -> np.ndarray:
        chunks: list[Chunk] = []
        dataset.chunk_iter(chunks.append)
        # Some HDF5 builds count a chunk's offset from the end of the user block.
        if chunks and self.files[0].head(len(SIGNATURE)) != SIGNATURE:
            corner, _, offset, size = chunks[0]
            if self.files[0].read(offset, size) != dataset.read_direct_chunk(corner)[1]:
                chunks = []
        return self.index_from(chunks)

    def index_from(self, chunks: list[Chunk]) -> np.ndarray:
        if self.files[0].growing:
            chunks = [chunk for chunk in chunks if chunk[0][0] < self.shape[0]]
        grid = [range(0, size, side) for size, side in zip(self.shape, self._chunk)]
        index = np.empty((0, 0, 2), np.int64)
        if len(chunks) == math.prod(map(len, grid)):
            corners, skipped_filters, offsets, sizes = zip(*sorted(chunks))
            chunk_bytes = math.prod(self._chunk) * self.dtype.itemsize
            if self._deflated:
                sizes_fit = chunk_bytes <= _MAX_DEFLATION * min(sizes)
            else:
                sizes_fit = {*sizes} == {chunk_bytes}
            if (
                sizes_fit
                and corners == tuple(itertools.product(*grid))
                and not any(skipped_filters)
                and max(map(operator.add, offsets, sizes)) <= self.files[0].size
            ):
                index = np.array([offsets, sizes], np.int64).T.reshape(len(grid[0]), -1, 2)
        self._index = index
        return index

    def extents(self) -> Extents | None:
        if self._deflated or self._chunk[1:] != self.shape[1:] or not self._indexed().size:
            return None
        rows = range(0, self.shape[0], self._chunk[0])
        return Extents(self.files[0], rows, self._indexed()[:, 0, 0].tolist())

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        index = self._indexed()
        if not index.size:
            return super().read(rows, out)
        layout = slab_layout(self.shape[1:], self._chunk)
        try:
            with self.files[0].open() as handle:
                for slab, begin, end in equal_runs(rows // self._chunk_rows):
                    wanted: Any = rows[begin:end] - slab * self._chunk_rows
                    if wanted[-1] - wanted[0] + 1 == len(wanted):
                        wanted = slice(wanted[0], wanted[-1] + 1)
                    layout.place(self._decode(handle, index[slab]), wanted, out[begin:end])
        except deflate.DeflateError:
            super().read(rows, out)  # h5py knows every legal variation, and names real damage.

    def _decode(self, handle: Handle, ranges: np.ndarray) -> np.ndarray:
        chunks = _fetch(handle, ranges.tolist())
        chunk_bytes = math.prod(self._chunk) * self.dtype.itemsize
        if self._deflated:
            chunks = [deflate.zlib_decompress(chunk, chunk_bytes) for chunk in chunks]
        slab = np.frombuffer(chunks[0] if len(chunks) == 1 else b"".join(chunks), np.uint8)
        if len(slab) != len(chunks) * chunk_bytes:
            raise FormatError(
                "a compressed chunk is shorter than its declared shape. The file is damaged; "
                "record or download it again."
            )
        if self._shuffled and self.dtype.itemsize > 1:
            planes = slab.reshape(len(chunks), self.dtype.itemsize, -1)
            slab = np.stack(list(planes.swapaxes(0, 1)), axis=-1).reshape(-1)
        return slab.view(self.dtype)


def _fetch(handle: Handle, ranges: list[list[int]]) -> list[Any]:
    """The bytes at each `[offset, size]`."""
    first = min(ranges)[0]
    span = sum(max(ranges)) - first
    if span > 2 * sum(size for _, size in ranges) + _MAX_GAP_BYTES:
        return [_fetch(handle, [one])[0] for one in ranges]
    buffer = bytes_of(np.empty(span, np.uint8))
    handle.read_into(buffer, first)
    return [buffer[offset - first : offset - first + size] for offset, size in ranges]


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
