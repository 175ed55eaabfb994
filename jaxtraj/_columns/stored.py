"""Arrays as a format stores them: what a format hands over for each episode and key."""

import abc
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxtraj._columns.files import File


class Extents(NamedTuple):
    """Where rows lie in a file as plain bytes: runs that begin at `rows`, at `offsets`."""

    file: File
    rows: Sequence[int]
    offsets: Sequence[int]


class StoredArray(abc.ABC):
    """One episode's rows of one key. It pickles as a reference and is read from many threads.

    Attributes:
        shape: With the rows first.
        dtype: As stored, in either byte order. Text is `TEXT`, an object dtype of `str`.
        files: Every file that the values depend on. The disk cache is keyed by them.
    """

    __slots__ = ("dtype", "files", "shape")

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, files: tuple[File, ...]) -> None:
        self.shape = shape
        self.dtype = dtype
        self.files = files

    @abc.abstractmethod
    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        """Fills the C-contiguous `out` with `rows`, which rise strictly and are never empty.

        Bad data raises `FormatError` with the cause and remedy; the column adds the file,
        episode and key.
        """

    def extents(self) -> Extents | None:
        """Set where the rows need no decoding, so that batches are read straight from the file."""
        return None

    def prepare(self) -> None:  # noqa: B027
        """Does now, rather than in the first batches, any indexing that `read` would need."""

    def cuts(self, rows: int) -> Sequence[int]:
        """Rows, about `rows` apart and from 0, at which reading can begin at no extra cost."""
        return range(0, self.shape[0], rows)

    def load(self) -> np.ndarray:
        out = np.empty(self.shape, self.dtype)
        if len(out):
            self.read(np.arange(len(out)), out)
        return out


class LoadedArray(StoredArray):
    """Values that the format had to decode anyway, such as a small column of a table."""

    __slots__ = ("_values",)

    def __init__(self, values: np.ndarray, files: tuple[File, ...]) -> None:
        super().__init__(values.shape, values.dtype, files)
        self._values = values

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        out[...] = self._values[rows]


class SlicedArray(StoredArray):
    """Rows `start` to `stop` of another array."""

    __slots__ = ("_array", "_start")

    def __init__(self, array: StoredArray, start: int, stop: int) -> None:
        super().__init__((stop - start, *array.shape[1:]), array.dtype, array.files)
        self._array = array
        self._start = start

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        self._array.read(rows + self._start, out)

    def prepare(self) -> None:
        self._array.prepare()

    def cuts(self, rows: int) -> Sequence[int]:
        shifted = (cut - self._start for cut in self._array.cuts(rows))
        return [0, *(cut for cut in shifted if 0 < cut < self.shape[0])]
