"""Chunked HDF5 datasets, read by offset and inflated without h5py and its lock.

A slab is the chunks that cover the same rows. It is the least that a read can decode: h5py's
automatic chunks spread one frame over dozens of them.
"""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import deflate
import h5py
import numpy as np

from jaxtraj._arrays.stored import Extents
from jaxtraj._base.errors import FormatError
from jaxtraj._base.segments import equal_runs
from jaxtraj._containers.hdf5.arrays import LibraryArray, read_rows
from jaxtraj._containers.hdf5.headers import SIGNATURE, UNUSUAL, Chunk, Headers
from jaxtraj._io.files import File, Handle

# An index of up to this many chunks is made while listing, and is among the arguments.
FEW_CHUNKS = 32
# Chunks this close together are fetched by one read, along with what lies between them.
_MAX_GAP_BYTES = 1 << 16
# Deflate shrinks data by this factor at most.
_MAX_DEFLATION = 1032
# Slabs that decode to about this much are fetched together.
_FETCH_BYTES = 1 << 20
_MAX_CHANNELS = 4
_WORD_BYTES = (1, 2, 4, 8)
_SHORT_CHUNK = (
    "a chunk is shorter than its declared shape. The file is damaged; record or download it again."
)


class ChunkedArray(LibraryArray):
    """Chunks that are plain, deflated, or shuffled and deflated.

    Its index is `[offsets, sizes]`, each by slab and chunk. It is found on first use, in the B-tree
    at the address `tree` if that is known, else by h5py. An empty index leaves the reading to
    h5py, as when a chunk was never written.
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
        chunk_bytes = math.prod(self._chunk) * self.dtype.itemsize
        if not self._deflated and any(chunk[3] < chunk_bytes for chunk in chunks):
            raise FormatError(_SHORT_CHUNK)  # HDF5 would fill it up with whatever is in memory.
        grid = [range(0, size, side) for size, side in zip(self.shape, self._chunk)]
        index = np.empty((2, 0, 0), np.int64)
        if len(chunks) == math.prod(map(len, grid)):
            corners, skipped_filters, offsets, sizes = zip(*sorted(chunks))
            if (
                chunk_bytes <= _MAX_DEFLATION * min(sizes)
                and (self._deflated or max(sizes) == chunk_bytes)
                and corners == tuple(itertools.product(*grid))
                and not any(skipped_filters)
                and max(map(operator.add, offsets, sizes)) <= self.files[0].size
            ):
                index = np.array([offsets, sizes], np.int64).reshape(2, len(grid[0]), -1)
        self._index = index
        return index

    def extents(self) -> Extents | None:
        if not self._holds_plain_rows or not self._indexed().size:
            return None
        rows = range(0, self.shape[0], self._chunk[0])
        return Extents(self.files[0], rows, self._indexed()[0, :, 0].tolist())

    @property
    def _holds_plain_rows(self) -> bool:
        return not self._deflated and self._chunk[1:] == self.shape[1:]

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        index = self._indexed()
        if not index.size:
            super().read(rows, out)
        elif self._holds_plain_rows:
            slabs, within = np.divmod(rows, self._chunk_rows)
            read_rows(self.files[0], index[0, slabs, 0] + within * (out.nbytes // len(out)), out)
        else:
            try:
                self._decode(index, rows, out)
            except deflate.DeflateError:
                super().read(rows, out)  # h5py knows every legal variation, and names real damage.

    def _decode(self, index: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
        """Fetches several slabs with one read, then inflates each and copies it into its rows.

        A window of small frames is dozens of chunks, which inflate in microseconds each. After
        each one the thread needs the GIL again, and sleeps if another is running Python. So the
        Python here costs several times its own time, and is kept to the least.
        """
        layout = _slab_layout(self.shape[1:], self._chunk, self.dtype.itemsize)
        runs, per_slab = _split_by_slab(rows, self._chunk_rows), index.shape[2]
        at_once = max(1, _FETCH_BYTES // (per_slab * layout.chunk_bytes))
        with self.files[0].open() as handle:
            for start in range(0, len(runs), at_once):
                group = runs[start : start + at_once]
                ranges = index.take([run[0] for run in group], axis=1).reshape(2, -1)
                stored = _fetch(handle, *ranges.tolist())
                for number, (_, begin, end, first, count) in enumerate(group):
                    chunks = stored[number * per_slab : (number + 1) * per_slab]
                    slab = self._unfiltered(chunks, layout.chunk_bytes)
                    if count == end - begin:
                        layout.copy(slab, first, count, out, begin)
                    else:
                        span = np.empty((count, *self.shape[1:]), self.dtype)
                        layout.copy(slab, first, count, span, 0)
                        span.take(rows[begin:end] - rows[begin], 0, out[begin:end], "clip")

    def _unfiltered(self, chunks: list[Any], chunk_bytes: int) -> Any:
        """A buffer with the values of the chunks, one after the other."""
        if self._deflated:
            chunks = list(map(deflate.zlib_decompress, chunks, itertools.repeat(chunk_bytes)))
        slab = chunks[0] if len(chunks) == 1 else b"".join(chunks)
        if len(slab) != len(chunks) * chunk_bytes:
            raise FormatError(_SHORT_CHUNK)
        if not self._shuffled or self.dtype.itemsize == 1:
            return slab
        planes = np.frombuffer(slab, np.uint8).reshape(len(chunks), self.dtype.itemsize, -1)
        return np.ascontiguousarray(np.stack(list(planes.swapaxes(0, 1)), axis=-1))


def _split_by_slab(rows: np.ndarray, slab_rows: int) -> list[tuple[int, int, int, int, int]]:
    """`(slab, begin, end, first, count)`: `rows[begin:end]` lie in `count` rows of a slab."""
    low, high = int(rows[0]), int(rows[-1]) + 1
    runs = []
    if high - low == len(rows):  # A window, for which NumPy's calls cost more than this loop.
        for start in range(low - low % slab_rows, high, slab_rows):
            begin, end = max(low, start), min(high, start + slab_rows)
            runs.append((start // slab_rows, begin - low, end - low, begin - start, end - begin))
        return runs
    for slab, begin, end in equal_runs(rows // slab_rows):
        first, last = int(rows[begin]), int(rows[end - 1])
        runs.append((slab, begin, end, first % slab_rows, last - first + 1))
    return runs


def _fetch(handle: Handle, offsets: list[int], sizes: list[int]) -> list[memoryview]:
    """The bytes of each range, from one read if they lie close together."""
    first = min(offsets)
    span = max(map(operator.add, offsets, sizes)) - first
    if span > 2 * sum(sizes) + _MAX_GAP_BYTES:
        half = len(offsets) // 2
        earlier = _fetch(handle, offsets[:half], sizes[:half])
        return earlier + _fetch(handle, offsets[half:], sizes[half:])
    buffer = np.empty(span, np.uint8).data
    handle.read_into(buffer, first)
    return [buffer[at - first : at - first + size] for at, size in zip(offsets, sizes)]


class _Part(NamedTuple):
    """Along one axis: `chunks` from `first` on, and `width` entries of each from `inner` on."""

    first: int
    chunks: int
    inner: int
    width: int


class _Copy(NamedTuple):
    """One strided copy of words. Offsets and strides are in bytes; the first stride is a row."""

    word: np.dtype
    shape: tuple[int, ...]
    target: int
    target_strides: tuple[int, ...]
    source: int
    source_strides: tuple[int, ...]


class _SlabLayout:
    """How the chunks of a slab tile its rows, as a few strided copies.

    Each axis is split in two, chunks and entries in a chunk, so one copy moves all whole chunks.
    A chunk that overhangs the end of an axis needs another.

    NumPy is slow when its innermost loop is short, as over the channels of a pixel. Where chunks
    cut through pixels, each chunk's channels move as one word if they fill one, and else singly.
    """

    def __init__(self, row_shape: tuple[int, ...], chunk: tuple[int, ...], item_bytes: int) -> None:
        self.chunk_bytes = math.prod(chunk) * item_bytes
        sides = chunk[1:]
        grid = [-(-size // side) for size, side in zip(row_shape, sides)]
        row_step, *in_row = _strides((1, *row_shape), item_bytes)
        chunk_row_step, *in_chunk = _strides(chunk, item_bytes)
        axes = list(zip(sides, in_row, _strides(grid, self.chunk_bytes), in_chunk))
        parts = [_parts(size, side) for size, side in zip(row_shape, sides)]
        cuts_pixels = len(sides) > 1 and sides[-1] < row_shape[-1] <= _MAX_CHANNELS
        if cuts_pixels:
            parts[-1] = list(_channel_parts(row_shape[-1], sides[-1], item_bytes))

        self._copies = []
        for choice in itertools.product(*parts):
            shape, target, source = [], 0, 0
            target_strides, source_strides = [row_step], [chunk_row_step]
            for part, (side, step, next_chunk, chunk_step) in zip(choice, axes):
                shape += [part.chunks, part.width]
                target += (part.first * side + part.inner) * step
                target_strides += [side * step, step]
                source += part.first * next_chunk + part.inner * chunk_step
                source_strides += [next_chunk, chunk_step]
            word_bytes = item_bytes
            if cuts_pixels:
                word_bytes, shape[-1] = item_bytes * shape[-1], 1
            word = np.dtype(f"{'u' if word_bytes in _WORD_BYTES else 'V'}{word_bytes}")
            self._copies.append(
                _Copy(word, (*shape,), target, (*target_strides,), source, (*source_strides,))
            )

    def copy(self, slab: Any, first: int, count: int, out: np.ndarray, at: int) -> None:
        """Copies `count` rows of a slab, from its row `first`, to `out` from row `at`."""
        for word, shape, target, to_strides, source, from_strides in self._copies:
            # This constructor refuses strides that reach outside the buffer.
            into = np.ndarray((count, *shape), word, out, target + at * to_strides[0], to_strides)
            source += first * from_strides[0]
            into[...] = np.ndarray(into.shape, word, slab, source, from_strides)


_slab_layout = functools.lru_cache(maxsize=256)(_SlabLayout)


def _parts(size: int, side: int) -> list[_Part]:
    whole, rest = divmod(size, side)
    parts = _Part(0, whole, 0, side), _Part(whole, 1, 0, rest)
    return [part for part in parts if part.chunks and part.width]


def _channel_parts(channels: int, side: int, item_bytes: int) -> Iterator[_Part]:
    for chunk, start in enumerate(range(0, channels, side)):
        width = min(side, channels - start)
        if width * item_bytes in _WORD_BYTES:
            yield _Part(chunk, 1, 0, width)
        else:
            yield from (_Part(chunk, 1, inner, 1) for inner in range(width))


def _strides(shape: Sequence[int], item_bytes: int) -> list[int]:
    return [math.prod(shape[axis + 1 :]) * item_bytes for axis in range(len(shape))]
