"""What HDF5 has no quick type for, kept in datasets of plain numbers."""

import math

import numpy as np

from jaxtraj._arrays.array import OPAQUE, Array, Chunk, ChunkKind, Chunks, Numbers, as_array, listed
from jaxtraj._arrays.chunk_cache import ChunkCache
from jaxtraj._arrays.chunked import ChunkedArray, PlainArray
from jaxtraj._arrays.images import BUFFERS, ByteStrings, put_strings
from jaxtraj._arrays.views import MappedArray, MemoryArray
from jaxtraj._base.errors import FormatError
from jaxtraj._base.lru import LRU_CACHE
from jaxtraj._base.storable import storable


@storable("packed_strings")
class PackedStrings(ChunkedArray, ByteStrings):
    """Element n is `data[offsets[n]:offsets[n + 1]]`.

    HDF5's own variable-length type is read only through the library, under one lock for the whole
    process. These are two byte ranges of the file, which any number of threads read at once.
    """

    shape: tuple[int, ...]
    data: Array
    offsets: Array

    def __post_init__(self) -> None:
        self.dtype, self.files = BUFFERS, self.data.files

    @property
    def knows_chunks(self) -> bool:
        is_near = isinstance(self.offsets, MemoryArray) or not self.files[0].is_remote
        return self._is_plain and len(self.shape) == 1 and is_near

    @property
    def _is_plain(self) -> bool:
        """Not if the file was repacked."""
        has_offsets = isinstance(self.offsets, PlainArray | MemoryArray)
        return isinstance(self.data, PlainArray) and has_offsets

    def chunks(self, rows: Numbers, cache: ChunkCache | None = None) -> Chunks:
        data, file = self.data, self.files[0]
        if not (isinstance(data, PlainArray) and self._is_plain):
            return OPAQUE
        if cache is None and not file.is_remote:  # From a disk, nothing is worth fetching ahead.
            return OPAQUE
        per_row = math.prod(self.shape[1:])
        elements = (as_array(rows)[:, None] * per_row + np.arange(per_row)).ravel()
        edges = self._edges(elements.item(0), elements.item(-1) + 2)
        elements -= elements.item(0)
        starts, stops = edges[elements], edges[elements + 1]
        for wrong in np.flatnonzero((starts < 0) | (starts >= stops) | (stops > data.rows))[:1]:
            self._checked(starts[wrong], stops[wrong])
        kind: ChunkKind = "rowwise" if len(self.shape) == 1 else "encoded"
        ranges = [file] * len(starts), (starts + data.offset).tolist(), (stops - starts).tolist()
        return Chunks(kind, listed(rows), *ranges, _decode)

    def _edges(self, start: int, stop: int) -> np.ndarray:
        offsets = self.offsets
        if isinstance(offsets, MemoryArray):
            return offsets.values[start:stop]
        if self.files[0].is_remote:  # One request serves all later reads.
            return LRU_CACHE.get(offsets, lambda: (offsets.load(), offsets.nbytes))[start:stop]
        return offsets.part(start, stop).load()

    def read_rising(self, rows: np.ndarray, out: np.ndarray, cache: ChunkCache) -> None:
        if self._is_plain:
            ChunkedArray.read_rising(self, rows, out, cache)
            return
        per_row = math.prod(self.shape[1:])
        elements = [row * per_row + n for row in rows.tolist() for n in range(per_row)]
        pairs = (self.offsets.take(np.array([n, n + 1])).tolist() for n in elements)
        put_strings([self.data.take(np.arange(*self._checked(*pair))) for pair in pairs], out)

    def _checked(self, start: int, stop: int) -> tuple[int, int]:
        if not 0 <= start < stop <= self.data.shape[0]:
            raise FormatError(
                f"its offsets give bytes {start} to {stop} of {self.data.shape[0]}. The file is "
                "damaged; fetch it again, or leave the episode out."
            )
        return start, stop


def _decode(chunk: Chunk, out: np.ndarray) -> None:
    put_strings(chunk.data, out)


@storable("reinterpreted")
class Reinterpreted(MappedArray):
    """The bits of unsigned integers, as another dtype of their size."""

    inner: Array
    dtype: np.dtype

    def __post_init__(self) -> None:
        MappedArray.__init__(self, self.inner, self.inner.row_shape, self.dtype)

    @property
    def knows_chunks(self) -> bool:
        return isinstance(self.inner, PlainArray)

    def chunks(self, rows: Numbers, cache: ChunkCache | None = None) -> Chunks:
        if isinstance(self.inner, PlainArray):  # The same bytes, so they stay plain.
            return self.inner.chunks(rows, cache)
        return MappedArray.chunks(self, rows, cache)

    def convert(self, values: np.ndarray, out: np.ndarray) -> np.ndarray:
        return values.view(self.dtype)
