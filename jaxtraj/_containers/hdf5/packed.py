"""What HDF5 has no quick type for, kept in datasets of plain numbers."""

import math

import numpy as np

from jaxtraj._arrays.array import OPAQUE, Array, Chunk, ChunkKind, Chunks, Numbers, listed
from jaxtraj._arrays.chunk_cache import ChunkCache
from jaxtraj._arrays.chunked import ChunkedArray, PlainArray
from jaxtraj._arrays.images import BUFFERS, ByteStrings, put_strings
from jaxtraj._arrays.views import MappedArray
from jaxtraj._base.errors import FormatError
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
        return self._is_plain and len(self.shape) == 1

    @property
    def _is_plain(self) -> bool:
        """Not if the file was repacked."""
        return isinstance(self.data, PlainArray) and isinstance(self.offsets, PlainArray)

    def chunks(self, rows: Numbers, cache: ChunkCache | None = None) -> Chunks:
        data, offsets = self.data, self.offsets
        if cache is None or not (isinstance(data, PlainArray) and isinstance(offsets, PlainArray)):
            return OPAQUE
        first_rows, per_row = listed(rows), math.prod(self.shape[1:])
        first, stop = first_rows[0] * per_row, (first_rows[-1] + 1) * per_row
        size = offsets.dtype.itemsize
        stored = offsets.files[0].read(offsets.offset + first * size, (stop + 1 - first) * size)
        edges = np.frombuffer(stored, offsets.dtype)
        starts, sizes = [], []
        for row in first_rows:
            for at in range(row * per_row - first, (row + 1) * per_row - first):
                start, end = self._checked(edges.item(at), edges.item(at + 1))
                starts.append(data.offset + start)
                sizes.append(end - start)
        kind: ChunkKind = "rowwise" if len(self.shape) == 1 else "encoded"
        return Chunks(kind, first_rows, data.files[:1] * len(starts), starts, sizes, _decode)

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
