"""HDF5 datasets as stored arrays: by file offset where the layout is understood, else by h5py.

h5py reads and inflates under one process-wide lock. Reading by offset needs no lock.
"""

import contextlib
import functools
import importlib
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import deflate
import h5py
import numpy as np

from jaxtraj._base.errors import FormatError
from jaxtraj._base.segments import equal_runs
from jaxtraj._columns.column import TEXT
from jaxtraj._columns.dtypes import as_text
from jaxtraj._columns.encoded import ByteStrings
from jaxtraj._columns.stored import Extents, StoredArray
from jaxtraj._containers.hdf5.chunk_layout import slab_layout
from jaxtraj._containers.hdf5.file import SIGNATURE, damage_as_format_error, open_briefly
from jaxtraj._containers.hdf5.heaps import open_with_checked_heaps
from jaxtraj._io.files import File, Handle, bytes_of

# Chunks this close together are fetched by one read, along with what lies between them.
_MAX_GAP_BYTES = 1 << 16


class ContiguousArray(StoredArray):
    """Plain bytes at one offset of the last of `files`."""

    __slots__ = ("_offset",)

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype, files: tuple[File, ...], offset: int
    ) -> None:
        self.shape, self.dtype, self.files, self._offset = shape, dtype, files, offset

    def extents(self) -> Extents:
        return Extents(self.files[-1], (0,), (self._offset,))

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        row_bytes = out.nbytes // len(out)
        with self.files[-1].open() as handle:
            for shift, begin, end in equal_runs(rows - np.arange(len(rows))):
                offset = self._offset + (begin + shift) * row_bytes
                handle.read_into(bytes_of(out[begin:end]), offset)


class LibraryArray(StoredArray):
    """Any dataset, read by h5py under its name in the first of `files`."""

    __slots__ = ("_name", "_needs_plugin", "_slab_rows")

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype,
        files: tuple[File, ...],
        name: bytes,
        slab_rows: int = 1,
        needs_plugin: bool = False,
    ) -> None:
        super().__init__(shape, dtype, files)
        self._name = name
        self._slab_rows = slab_rows
        self._needs_plugin = needs_plugin

    def cuts(self, rows: int) -> Sequence[int]:
        return range(0, self.shape[0], max(1, rows // self._slab_rows) * self._slab_rows)

    @contextlib.contextmanager
    def dataset(self) -> Iterator[h5py.Dataset]:
        """Opens the file anew: a handle that stayed open would lock its owner out of it."""
        if self._needs_plugin:
            with contextlib.suppress(ImportError):
                importlib.import_module("hdf5plugin")  # A fresh worker has not registered it.
        try:
            with damage_as_format_error(), contextlib.ExitStack() as opened:
                file = opened.enter_context(open_briefly(self.files[0].path))
                dataset = h5py.h5d.open(file, self._name)
                opened.callback(dataset.close)
                is_settled = len(self.files) == 1 and file.get_intent() == h5py.h5f.ACC_RDONLY
                if is_settled and dataset.dtype.hasobject:
                    checked = opened.enter_context(open_with_checked_heaps(self.files[0].path))
                    dataset = h5py.h5d.open(checked.id, self._name)
                yield h5py.Dataset(dataset, readonly=True)
        finally:
            # HDF5 gives zeros for what a truncated file or a missing virtual source lacks.
            for source in self.files:
                source.check()

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        with self.dataset() as dataset:
            for begin, end in self._spans(rows):
                first, last = int(rows[begin]), int(rows[end - 1])
                values = dataset[first : last + 1]
                if len(values) > end - begin:
                    values = values[rows[begin:end] - first]
                out[begin:end] = as_text(values) if self.dtype == TEXT else values

    def _spans(self, rows: np.ndarray) -> Iterator[tuple[int, int]]:
        """Splits the rows where a whole chunk lies unneeded between them."""
        edges = (np.flatnonzero(np.diff(rows // self._slab_rows) > 1) + 1).tolist()
        return zip([0, *edges], [*edges, len(rows)])


class ByteRows(ByteStrings):
    """A dataset with a run of bytes for each row."""

    __slots__ = ("_rows",)

    def __init__(self, rows: LibraryArray) -> None:
        super().__init__(rows.shape, rows.files)
        self._rows = rows

    def fetch(self, rows: np.ndarray) -> list[bytes]:
        with self._rows.dataset() as dataset:
            return [bytes(dataset[row]) for row in rows.tolist()]


class ChunkedArray(LibraryArray):
    """Chunks in the last of `files` that are plain, deflated, or shuffled and deflated."""

    __slots__ = ("_chunk", "_deflated", "_index", "_shuffled")

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype,
        files: tuple[File, ...],
        name: bytes,
        chunk: tuple[int, ...],
        deflated: bool,
        shuffled: bool,
    ) -> None:
        super().__init__(shape, dtype, files, name, chunk[0])
        self._chunk, self._deflated, self._shuffled = chunk, deflated, shuffled
        # (slab, chunk, [offset, size]) once indexed; empty if h5py has to do the reading.
        self._index: np.ndarray | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        layout = self._chunk, self._deflated, self._shuffled
        return ChunkedArray, (self.shape, self.dtype, self.files, self._name, *layout)

    def prepare(self) -> None:
        self._indexed()

    def _indexed(self) -> np.ndarray:
        if self._index is None:
            with self.dataset() as dataset:
                return self.index(dataset.id)
        return self._index

    def index(self, dataset: h5py.h5d.DatasetID) -> np.ndarray:
        found: list[Any] = []
        dataset.chunk_iter(found.append)
        return self.index_from(found, dataset)

    def index_from(self, found: list[Any], dataset: h5py.h5d.DatasetID | None = None) -> np.ndarray:
        """Records where each chunk lies, unless one is unwritten or skipped a filter."""
        if self.files[-1].growing:
            found = [chunk for chunk in found if chunk[0][0] < self.shape[0]]
        found.sort()
        grid = [range(0, size, side) for size, side in zip(self.shape, self._chunk)]
        index = np.empty((0, 0, 2), np.int64)
        if len(found) == math.prod(map(len, grid)):
            corners, skipped_filters, offsets, sizes = zip(*found)
            chunk_bytes = math.prod(self._chunk) * self.dtype.itemsize
            if (
                corners == tuple(itertools.product(*grid))
                and not any(skipped_filters)
                and max(map(operator.add, offsets, sizes)) <= self.files[-1].size
                # Deflate shrinks data by a factor of 1,032 at most.
                and (
                    chunk_bytes <= 1032 * min(sizes)
                    if self._deflated
                    else {*sizes} == {chunk_bytes}
                )
                and (dataset is None or self._offsets_are_absolute(dataset, found[0]))
            ):
                index = np.array([offsets, sizes], np.int64).T.reshape(len(grid[0]), -1, 2)
        self._index = index
        return index

    def _offsets_are_absolute(self, dataset: h5py.h5d.DatasetID, chunk: Any) -> bool:
        """Some HDF5 builds count a chunk's offset from the end of the user block."""
        file = self.files[-1]
        return _starts_with_signature(file) or (
            file.read(chunk.byte_offset, chunk.size)
            == dataset.read_direct_chunk(chunk.chunk_offset)[1]
        )

    def extents(self) -> Extents | None:
        if self._deflated or self._chunk[1:] != self.shape[1:] or not self._indexed().size:
            return None
        rows = range(0, self.shape[0], self._chunk[0])
        return Extents(self.files[-1], rows, self._indexed()[:, 0, 0].tolist())

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        index = self._indexed()
        if not index.size:
            return super().read(rows, out)
        layout = slab_layout(self.shape[1:], self._chunk)
        try:
            with self.files[-1].open() as handle:
                for slab, begin, end in equal_runs(rows // self._slab_rows):
                    wanted: Any = rows[begin:end] - slab * self._slab_rows
                    if wanted[-1] - wanted[0] + 1 == len(wanted):
                        wanted = slice(wanted[0], wanted[-1] + 1)
                    layout.place(self._decode(handle, index[slab]), wanted, out[begin:end])
        except deflate.DeflateError:
            super().read(rows, out)  # h5py knows every legal variation, and names real damage.

    def _decode(self, handle: Handle, places: np.ndarray) -> np.ndarray:
        chunks = _fetch(handle, places.tolist())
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


@functools.lru_cache(maxsize=16)
def _starts_with_signature(file: File) -> bool:
    return file.read(0, len(SIGNATURE)) == SIGNATURE


def _fetch(handle: Handle, places: list[list[int]]) -> list[Any]:
    """The bytes at each `[offset, size]`."""
    first = min(places)[0]
    span = sum(max(places)) - first
    if span > 2 * sum(size for _, size in places) + _MAX_GAP_BYTES:
        return [_fetch(handle, [place])[0] for place in places]
    buffer = bytes_of(np.empty(span, np.uint8))
    handle.read_into(buffer, first)
    return [buffer[offset - first : offset - first + size] for offset, size in places]
