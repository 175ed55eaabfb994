"""The HDF5 datasets that only h5py can read.

The first of an array's `files` holds the dataset. The others are those whose links lead to it,
and the sources of a virtual dataset.
"""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import h5py
import numpy as np

from jaxtraj._arrays.array import OPAQUE, TEXT, Array, Chunks, Numbers
from jaxtraj._arrays.chunk_cache import ChunkCache
from jaxtraj._arrays.chunked import ChunkedArray, chunks_holding
from jaxtraj._arrays.dtypes import as_text
from jaxtraj._arrays.images import BUFFERS, ByteStrings, put_strings
from jaxtraj._base.segments import equal_runs
from jaxtraj._base.storable import storable
from jaxtraj._containers.hdf5.library import with_dataset
from jaxtraj._io.files import File

_Result = TypeVar("_Result")


@storable("hdf5_library")
class LibraryArray(ChunkedArray):
    """Any dataset, read by h5py, which holds one process-wide lock while it reads and inflates."""

    shape: tuple[int, ...]
    dtype: np.dtype
    files: tuple[File, ...]
    name: bytes
    chunk_rows: int = 1
    needs_plugin: bool = False

    def chunks(self, rows: Numbers, cache: ChunkCache | None = None) -> Chunks:
        side = self.chunk_rows
        if side == 1:
            return OPAQUE
        return Chunks("opaque", [number * side for number in chunks_holding(rows, side)])

    def read_rising(self, rows: np.ndarray, out: np.ndarray, cache: ChunkCache) -> None:
        def fill(dataset: h5py.Dataset) -> None:
            for begin, end in self._runs(rows):
                first, last = int(rows[begin]), int(rows[end - 1])
                values = self._slice(dataset, first, last + 1)
                if len(values) > end - begin:
                    values = values[rows[begin:end] - first]
                out[begin:end] = as_text(values) if self.dtype == TEXT else values

        self.with_dataset(fill)

    def with_dataset(self, work: Callable[[h5py.Dataset], _Result]) -> _Result:
        if self.needs_plugin:
            register_plugins()  # A fresh worker has not.
        try:
            return with_dataset(self.files[0], self.name, work)
        finally:
            for file in self.files[1:]:
                file.check()

    def _slice(self, dataset: h5py.Dataset, start: int, stop: int) -> np.ndarray:
        return dataset[start:stop]

    def _runs(self, rows: np.ndarray) -> Iterator[tuple[int, int]]:
        """Splits the rows where a whole chunk lies unneeded between them."""
        edges = (np.flatnonzero(np.diff(rows // self.chunk_rows) > 1) + 1).tolist()
        return zip([0, *edges], [*edges, len(rows)])


@storable("hdf5_virtual")
class VirtualArray(LibraryArray):
    """A dataset that HDF5 puts together from other files.

    Where it fails to open one, it gives the fill value and no error. So values that may be that
    are read again, once every source has answered. HDF5 then tries those that it lacks.
    """

    def _slice(self, dataset: h5py.Dataset, start: int, stop: int) -> np.ndarray:
        values = dataset[start:stop]
        if self.dtype == TEXT or np.any((values == dataset.fillvalue) | (values != values)):
            for file in self.files[1:]:
                file.head(1)
            values = dataset[start:stop]
        return values


@storable("hdf5_strings")
class ByteRows(ChunkedArray, ByteStrings):
    """A dataset with a run of bytes for each row: ragged uint8, or strings of one length."""

    dataset: LibraryArray

    def __post_init__(self) -> None:
        Array.__init__(self, self.dataset.shape, BUFFERS, self.dataset.files)

    def read_rising(self, rows: np.ndarray, out: np.ndarray, cache: ChunkCache) -> None:
        def fill(dataset: h5py.Dataset) -> None:
            for shift, begin, end in equal_runs(rows - np.arange(len(rows))):
                put_strings(list(dataset[begin + shift : end + shift]), out[begin:end])

        self.dataset.with_dataset(fill)


def register_plugins() -> None:
    """Gives HDF5 the common third-party filters, if they are installed."""
    with contextlib.suppress(ImportError):
        importlib.import_module("hdf5plugin")
