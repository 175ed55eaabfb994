"""Chunked HDF5 datasets, read by offset and inflated without h5py and its lock.

A slab is the HDF5 chunks that cover the same rows: h5py's automatic chunks spread one frame over
dozens of them. It is the least that a read can decode, and so is one chunk to `gather`.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import deflate
import h5py
import numpy as np

from jaxtraj._arrays.array import Array, Chunk, Chunks, Numbers, StoredForm, as_array
from jaxtraj._arrays.chunk_cache import ChunkCache
from jaxtraj._arrays.chunked import ChunkedArray, chunks_holding
from jaxtraj._base.errors import FormatError
from jaxtraj._base.storable import storable
from jaxtraj._containers.hdf5.arrays import LibraryArray
from jaxtraj._containers.hdf5.headers import SIGNATURE, UNUSUAL, Headers, StoredChunk
from jaxtraj._io.files import File
from jaxtraj._io.zip import MAX_DEFLATE_RATIO

# An index of up to this many chunks is made while listing, and is stored with the array.
FEW_CHUNKS = 32
_MAX_CHANNELS = 4
_WORD_BYTES = (1, 2, 4, 8)
_SHORT_CHUNK = (
    "a chunk is shorter than its declared shape. The file is damaged; record or download it again."
)


@storable("hdf5_chunks")
class SlabArray(ChunkedArray):
    """Chunks that are plain, deflated, or shuffled and deflated.

    Its index is `[offsets, sizes]`, each by slab and chunk. It is found on first use, in the B-tree
    at the address `tree` if that is known, else by h5py. An empty index leaves the reading to
    h5py, as when a chunk was never written.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    files: tuple[File, ...]
    name: bytes
    chunk: tuple[int, ...]
    is_deflated: bool
    is_shuffled: bool
    tree: int | None = None
    small_index: np.ndarray | None = None
    _index: np.ndarray | None = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self._index = self.small_index

    @property
    def has_few_chunks(self) -> bool:
        return math.prod(self.shape) <= FEW_CHUNKS * math.prod(self.chunk)

    def prepare(self) -> None:
        self._indexed()

    def _indexed(self) -> np.ndarray:
        if self._index is None and self.tree is not None:
            with contextlib.suppress(*UNUSUAL):
                self.index_from(Headers(self.files[0]).chunks(self.tree, len(self.shape)))
        if self._index is None:
            return self._with_h5py().with_dataset(lambda dataset: self.index_with_h5py(dataset.id))
        return self._index

    def index_with_h5py(self, dataset: h5py.h5d.DatasetID) -> np.ndarray:
        chunks: list[StoredChunk] = []
        dataset.chunk_iter(chunks.append)
        # Some HDF5 builds count a chunk's offset from the end of the user block.
        if chunks and self.files[0].head(len(SIGNATURE)) != SIGNATURE:
            corner, _, offset, size = chunks[0]
            if self.files[0].read(offset, size) != dataset.read_direct_chunk(corner)[1]:
                chunks = []
        return self.index_from(chunks)

    def index_from(self, chunks: list[StoredChunk]) -> np.ndarray:
        if self.files[0].growing:
            chunks = [chunk for chunk in chunks if chunk[0][0] < self.shape[0]]
        chunk_bytes = math.prod(self.chunk) * self.dtype.itemsize
        if not self.is_deflated and any(chunk[3] < chunk_bytes for chunk in chunks):
            raise FormatError(_SHORT_CHUNK)  # HDF5 would fill it up with whatever is in memory.
        grid = [range(0, size, side) for size, side in zip(self.shape, self.chunk)]
        index = np.empty((2, 0, 0), np.int64)
        if len(chunks) == math.prod(map(len, grid)):
            corners, skipped_filters, offsets, sizes = zip(*sorted(chunks))
            if (
                chunk_bytes <= MAX_DEFLATE_RATIO * min(sizes)
                and (self.is_deflated or max(sizes) == chunk_bytes)
                and corners == tuple(itertools.product(*grid))
                and not any(skipped_filters)
                and max(map(operator.add, offsets, sizes)) <= self.files[0].size
            ):
                index = np.array([offsets, sizes], np.int64).reshape(2, len(grid[0]), -1)
        self._index = index
        self.small_index = index if self.has_few_chunks else None
        return index

    @property
    def knows_chunks(self) -> bool:
        return self._holds_plain_rows and self._indexed().size > 0

    @property
    def _holds_plain_rows(self) -> bool:
        return not self.is_deflated and self.chunk[1:] == self.shape[1:]

    def stored_form(self, rows: range) -> StoredForm:
        if not self._indexed().size:
            return Array.stored_form(self, rows)
        slabs = chunks_holding(rows, self.chunk[0])
        offsets, sizes = self._indexed()[:, slabs].reshape(2, -1).tolist()
        layout = self.row_shape, self.dtype, self.chunk, self.is_deflated, self.is_shuffled
        spans = [(self.files[0], at, at + size) for at, size in zip(offsets, sizes)]
        return StoredForm((layout, rows), spans)

    def chunks(self, rows: Numbers, cache: ChunkCache | None = None) -> Chunks:
        if cache is None or not self._indexed().size:
            return self._with_h5py().chunks(rows)
        side, slabs = self.chunk[0], chunks_holding(rows, self.chunk[0])
        own: Any = slice(slabs.start, slabs.stop) if isinstance(slabs, range) else slabs
        ranges = self._indexed()[:, own].reshape(2, -1)
        if self._holds_plain_rows:
            return self._plain_chunks(as_array(slabs) * side, ranges[0])
        offsets, sizes = ranges.tolist()
        layout = _slab_layout(self.shape[1:], self.chunk, self.dtype.itemsize)
        first_rows, files = [slab * side for slab in slabs], self.files[:1] * len(offsets)
        if layout.is_one_row:
            decode_rows = functools.partial(self.decode_rows, layout)
            return Chunks("rowwise", first_rows, files, offsets, sizes, decode_rows)
        decode = functools.partial(self.decode, layout)
        return Chunks("encoded", first_rows, files, offsets, sizes, decode)

    def decode_rows(self, layout: "_SlabLayout", chunk: Chunk, out: Any) -> None:
        """Where each chunk is one whole row, as is usual for frames."""
        for row, data, place in zip(chunk.rows, chunk.data, out):
            try:
                values = self._unfiltered([data], layout.chunk_bytes)
                place[...] = np.ndarray(place.shape, self.dtype, values)
            except deflate.DeflateError:
                self._with_h5py().read(np.array([row]), place[None])

    def decode(self, layout: "_SlabLayout", chunk: Chunk, out: np.ndarray) -> None:
        """Inflates a slab, and copies it into its rows.

        A window of small frames is dozens of chunks, which inflate in microseconds each. After
        each one the thread needs the GIL again, and sleeps if another is running Python. So the
        Python here costs several times its own time, and is kept to the least.
        """
        rows = chunk.rows
        try:
            slab = self._unfiltered(chunk.data, layout.chunk_bytes)
        except deflate.DeflateError:  # h5py knows every legal variation, and names real damage.
            self._with_h5py().read(as_array(rows), out)
            return
        chunk.count_decoded(self.chunk[0], self)
        first, count = rows[0] - chunk.first_row, rows[-1] + 1 - rows[0]
        if count == len(rows):
            layout.copy(slab, first, count, out)
        else:
            span = np.empty((count, *self.shape[1:]), self.dtype)
            layout.copy(slab, first, count, span)
            span.take(as_array(rows) - rows[0], 0, out, "clip")

    def read_rising(self, rows: np.ndarray, out: np.ndarray, cache: ChunkCache) -> None:
        if self._indexed().size:
            ChunkedArray.read_rising(self, rows, out, cache)
        else:
            self._with_h5py().read(rows, out)

    def _with_h5py(self) -> LibraryArray:
        return LibraryArray(self.shape, self.dtype, self.files, self.name, self.chunk[0])

    def _plain_chunks(self, first_rows: np.ndarray, offsets: np.ndarray) -> Chunks:
        """Chunks that follow one another in the file count as one, and so take one read."""
        if len(offsets) > 1:
            is_first = np.append(True, np.diff(offsets - first_rows * self.row_bytes) != 0)
            first_rows, offsets = first_rows[is_first], offsets[is_first]
        return Chunks("plain", first_rows.tolist(), self.files[:1] * len(offsets), offsets.tolist())

    def _unfiltered(self, chunks: Sequence[Any], chunk_bytes: int) -> Any:
        """A buffer with the values of the chunks, one after the other."""
        if self.is_deflated:
            chunks = list(map(deflate.zlib_decompress, chunks, itertools.repeat(chunk_bytes)))
        slab = chunks[0] if len(chunks) == 1 else b"".join(chunks)
        if len(slab) != len(chunks) * chunk_bytes:
            raise FormatError(_SHORT_CHUNK)
        if not self.is_shuffled or self.dtype.itemsize == 1:
            return slab
        planes = np.frombuffer(slab, np.uint8).reshape(len(chunks), self.dtype.itemsize, -1)
        return np.ascontiguousarray(np.stack(list(planes.swapaxes(0, 1)), axis=-1))


class _AxisPart(NamedTuple):
    """Along one axis: `chunks` from `first` on, and `width` entries of each from `inner` on."""

    first: int
    chunks: int
    inner: int
    width: int


class _StridedCopy(NamedTuple):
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

        self._is_plain = sides == row_shape
        self.is_one_row = self._is_plain and chunk[0] == 1 and bool(row_shape)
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
                _StridedCopy(
                    word, (*shape,), target, (*target_strides,), source, (*source_strides,)
                )
            )

    def copy(self, slab: Any, first: int, count: int, out: np.ndarray) -> None:
        """Copies `count` rows of a slab, from its row `first`, to `out`."""
        if self._is_plain:
            out[...] = np.ndarray(out.shape, out.dtype, slab, first * out.nbytes // count)
            return
        for word, shape, target, to_strides, source, from_strides in self._copies:
            # This constructor refuses strides that reach outside the buffer.
            into = np.ndarray((count, *shape), word, out, target, to_strides)
            source += first * from_strides[0]
            into[...] = np.ndarray(into.shape, word, slab, source, from_strides)


_slab_layout = functools.lru_cache(maxsize=256)(_SlabLayout)


def _parts(size: int, side: int) -> list[_AxisPart]:
    whole, rest = divmod(size, side)
    parts = _AxisPart(0, whole, 0, side), _AxisPart(whole, 1, 0, rest)
    return [part for part in parts if part.chunks and part.width]


def _channel_parts(channels: int, side: int, item_bytes: int) -> Iterator[_AxisPart]:
    for chunk, start in enumerate(range(0, channels, side)):
        width = min(side, channels - start)
        if width * item_bytes in _WORD_BYTES:
            yield _AxisPart(chunk, 1, 0, width)
        else:
            yield from (_AxisPart(chunk, 1, inner, 1) for inner in range(width))


def _strides(shape: Sequence[int], item_bytes: int) -> list[int]:
    return [math.prod(shape[axis + 1 :]) * item_bytes for axis in range(len(shape))]
