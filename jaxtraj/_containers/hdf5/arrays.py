"""HDF5 datasets as stored arrays: plain bytes at an offset, or whatever h5py can read.

The first of an array's `files` holds the dataset. The others are those whose links lead to it,
and the sources of a virtual dataset.
"""

import contextlib
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import h5py
import numpy as np

from jaxtraj._arrays.column import TEXT
from jaxtraj._arrays.dtypes import as_text
from jaxtraj._arrays.encoded import ByteStrings
from jaxtraj._arrays.stored import Extents, StoredArray
from jaxtraj._base.segments import equal_runs
from jaxtraj._containers.hdf5.library import with_dataset
from jaxtraj._io.files import File, bytes_of

_Result = TypeVar("_Result")


class ContiguousArray(StoredArray):
    """Plain bytes at one offset."""

    __slots__ = ("_offset",)

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype, files: tuple[File, ...], offset: int
    ) -> None:
        self.shape, self.dtype, self.files, self._offset = shape, dtype, files, offset

    def arguments(self) -> tuple[Any, ...]:
        return self.shape, self.dtype, self.files, self._offset

    def extents(self) -> Extents:
        return Extents(self.files[0], (0,), (self._offset,))

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        read_rows(self.files[0], self._offset + rows * (out.nbytes // len(out)), out)


class LibraryArray(StoredArray):
    """Any dataset, read by h5py, which holds one process-wide lock while it reads and inflates."""

    __slots__ = ("_chunk_rows", "_name", "_needs_plugin")

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype,
        files: tuple[File, ...],
        name: bytes,
        chunk_rows: int = 1,
        needs_plugin: bool = False,
    ) -> None:
        self.shape, self.dtype, self.files = shape, dtype, files
        self._name, self._chunk_rows, self._needs_plugin = name, chunk_rows, needs_plugin

    def arguments(self) -> tuple[Any, ...]:
        return self.shape, self.dtype, self.files, self._name, self._chunk_rows, self._needs_plugin

    def cuts(self, rows: int) -> Sequence[int]:
        return range(0, self.shape[0], max(1, rows // self._chunk_rows) * self._chunk_rows)

    def with_dataset(self, work: Callable[[h5py.Dataset], _Result]) -> _Result:
        if self._needs_plugin:
            register_plugins()  # A fresh worker has not.
        try:
            return with_dataset(self.files[0], self._name, work)
        finally:
            for file in self.files[1:]:
                file.check()

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        def fill(dataset: h5py.Dataset) -> None:
            for begin, end in self._spans(rows):
                first, last = int(rows[begin]), int(rows[end - 1])
                values = self._slice(dataset, first, last + 1)
                if len(values) > end - begin:
                    values = values[rows[begin:end] - first]
                out[begin:end] = as_text(values) if self.dtype == TEXT else values

        self.with_dataset(fill)

    def _slice(self, dataset: h5py.Dataset, start: int, stop: int) -> np.ndarray:
        return dataset[start:stop]

    def _spans(self, rows: np.ndarray) -> Iterator[tuple[int, int]]:
        """Splits the rows where a whole chunk lies unneeded between them."""
        edges = (np.flatnonzero(np.diff(rows // self._chunk_rows) > 1) + 1).tolist()
        return zip([0, *edges], [*edges, len(rows)])


class VirtualArray(LibraryArray):
    """A dataset that HDF5 puts together from other files.

    Where it fails to open one, it gives the fill value and no error. So values that may be that
    are read again, once every source has answered. HDF5 then tries those that it lacks.
    """

    __slots__ = ()

    def _slice(self, dataset: h5py.Dataset, start: int, stop: int) -> np.ndarray:
        values = dataset[start:stop]
        if self.dtype == TEXT or np.any((values == dataset.fillvalue) | (values != values)):
            for file in self.files[1:]:
                file.head(1)
            values = dataset[start:stop]
        return values


class ByteRows(ByteStrings):
    """A dataset with a run of bytes for each row: ragged uint8, or strings of one length."""

    __slots__ = ("_rows",)

    def __init__(self, rows: LibraryArray) -> None:
        super().__init__(rows.shape, rows.files)
        self._rows = rows

    def arguments(self) -> tuple[Any, ...]:
        return (self._rows,)

    def fetch(self, rows: np.ndarray) -> list[Any]:
        runs = list(equal_runs(rows - np.arange(len(rows))))
        return self._rows.with_dataset(
            lambda dataset: [
                row for shift, begin, end in runs for row in dataset[begin + shift : end + shift]
            ]
        )


def read_rows(file: File, offsets: np.ndarray, out: np.ndarray) -> None:
    """Fills each row of `out` from its offset, with one read for neighbours in the file."""
    buffer, row_bytes = bytes_of(out), out.nbytes // len(out)
    runs = list(equal_runs(offsets - np.arange(len(out)) * row_bytes))
    file.read_ranges(
        [buffer[begin * row_bytes : end * row_bytes] for _, begin, end in runs],
        [shift + begin * row_bytes for shift, begin, _ in runs],
    )


def register_plugins() -> None:
    """Gives HDF5 the common third-party filters, if they are installed."""
    with contextlib.suppress(ImportError):
        importlib.import_module("hdf5plugin")
