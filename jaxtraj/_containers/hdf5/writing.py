"""Writing an HDF5 file a block at a time. Datasets are contiguous, which is quickest to read."""

import contextlib
import io
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import h5py
import numpy as np

from jaxtraj._arrays.array import TEXT
from jaxtraj._base.errors import FormatError
from jaxtraj._io.atomic import AtomicFile


class _PatientStream(io.RawIOBase):
    """What HDF5 writes to. It cannot close a file after a failed write.

    So a failure is kept from it, later writes are dropped, and `check` raises the failure.
    """

    def __init__(self, file: AtomicFile) -> None:
        self._folder, self._file = file.folder, file.stream.raw
        self._fault: BaseException | None = None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(buffer) or 0

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while rest and self._fault is None:
                rest = rest[self._file.write(rest) :]
        except (OSError, KeyboardInterrupt) as error:
            self._fault = error.with_traceback(None)
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            self._file.truncate(size)
        except OSError as error:
            self._fault = self._fault or error.with_traceback(None)
        return size or 0

    def check(self) -> None:
        if isinstance(self._fault, OSError):
            raise OSError(self._fault.errno, self._fault.strerror, self._folder)
        if self._fault is not None:
            raise KeyboardInterrupt


class HDF5Writer:
    def __init__(self, handle: h5py.File, stream: _PatientStream) -> None:
        self._handle, self._stream = handle, stream

    def write(
        self, name: str, shape: tuple[int, ...], dtype: np.dtype, blocks: Iterable[np.ndarray]
    ) -> None:
        """A dataset, from blocks of rows that add up to `shape`."""
        stored = h5py.string_dtype() if dtype == TEXT else dtype
        dataset, start = self._handle.create_dataset(name, shape, stored), 0
        for block in blocks:
            if dtype == TEXT:
                _require_storable(block)
            if block.size:
                dataset[start : start + len(block)] = block
            self._stream.check()
            start += len(block)


@contextlib.contextmanager
def new_hdf5(file: AtomicFile, attributes: Mapping[str, int | str]) -> Iterator[HDF5Writer]:
    """The file is a whole HDF5 file if the block ends well."""
    stream = _PatientStream(file)
    try:
        with h5py.File(stream, "w") as handle:
            handle.attrs.update(attributes)
            yield HDF5Writer(handle, stream)
    finally:
        stream.check()  # After a failed write, that is the cause of whatever else went wrong.


def _require_storable(texts: np.ndarray) -> None:
    for text in set(texts.flat):
        if "\0" in text or text.encode(errors="replace").decode() != text:
            raise FormatError(
                f"HDF5 cannot hold the text {text!r:.80}, which has a NUL or is not Unicode. "
                "Clean it, or leave the key out with `select`."
            )
