"""Cameras that are stored as one JPEG or PNG file in each row of another array."""

from collections.abc import Sequence

import h5py
import numpy as np
from h5py import h5d

from jaxtraj._base.errors import FormatError
from jaxtraj._columns.column import TEXT
from jaxtraj._columns.files import File
from jaxtraj._columns.hdf5_arrays import LibraryArray
from jaxtraj._columns.hdf5_describe import describe_dataset, require_backing
from jaxtraj._columns.image_codec import decode_image, image_layout
from jaxtraj._columns.stored import StoredArray

_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n")


class EncodedRows(StoredArray):
    """The frames in `source`, whose rows are padded uint8 or objects that hold bytes."""

    __slots__ = ("_source",)

    def __init__(self, source: StoredArray, frame: tuple[int, ...], dtype: np.dtype) -> None:
        super().__init__((source.shape[0], *frame), dtype, source.files)
        self._source = source

    @classmethod
    def like_first(cls, source: StoredArray) -> "EncodedRows":
        """With the shape and dtype that the first frame's header gives."""
        return cls(source, *image_layout(_take(source, np.arange(1))[0]))

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        for row, data, frame in zip(rows.tolist(), _take(self._source, rows), out):
            try:
                decode_image(data, frame)
            except FormatError as error:
                raise FormatError(f"at row {row}, {error}") from error

    def prepare(self) -> None:
        self._source.prepare()

    def cuts(self, rows: int) -> Sequence[int]:
        return self._source.cuts(rows)


class SwappedChannels(StoredArray):
    """Frames of three channels, with the first and the last exchanged."""

    __slots__ = ("_frames",)

    def __init__(self, frames: StoredArray) -> None:
        super().__init__(frames.shape, frames.dtype, frames.files)
        self._frames = frames

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        self._frames.read(rows, out)
        for frame in out:  # One at a time, so that it stays in the processor's cache.
            frame[..., 0], frame[..., 2] = frame[..., 2], frame[..., 0].copy()

    def prepare(self) -> None:
        self._frames.prepare()

    def cuts(self, rows: int) -> Sequence[int]:
        return self._frames.cuts(rows)


class ByteRows(LibraryArray):
    """An HDF5 dataset with a run of bytes for each row. It is only a source for `EncodedRows`."""

    __slots__ = ()

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        with self.dataset() as dataset:
            for place, row in enumerate(rows.tolist()):
                out[place] = bytes(dataset[row])


def describe_with_bytes(
    dataset: h5d.DatasetID, name: bytes, files: tuple[File, ...], by_offset: bool
) -> StoredArray | None:
    """`describe_dataset`, but ragged uint8 rows and strings that hold images are `ByteRows`."""
    array = describe_dataset(dataset, name, files, by_offset)
    if (array is not None and array.dtype != TEXT) or dataset.rank != 1:
        return array
    if array is not None:
        is_fixed = dataset.dtype.kind == "S" and array.shape[0]
        if not (is_fixed and h5py.Dataset(dataset)[0].startswith(_SIGNATURES)):
            return array
    elif not isinstance(item := h5py.check_vlen_dtype(dataset.dtype), np.dtype) or item != np.uint8:
        return None
    require_backing(dataset.shape[0], dataset.shape, dataset.get_storage_size())
    return ByteRows(dataset.shape, TEXT, files, name)


def may_be_encoded(array: object) -> bool:
    """Whether it has rows, and of a kind that could be image files."""
    if not isinstance(array, StoredArray) or not all(array.shape):
        return False
    return isinstance(array, ByteRows) or (array.dtype == np.uint8 and len(array.shape) == 2)


def begins_with_image(array: StoredArray) -> bool:
    return bytes(_take(array, np.arange(1))[0][:8]).startswith(_SIGNATURES)


def _take(array: StoredArray, rows: np.ndarray) -> np.ndarray:
    out = np.empty((len(rows), *array.shape[1:]), array.dtype)
    array.read(rows, out)
    return out
