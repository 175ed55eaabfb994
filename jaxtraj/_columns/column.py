"""The column interface, and the columns that need no file."""

import abc
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtraj._base.segments import starts_of

LARGE_ROW_BYTES = 4096
TEXT = np.dtype(object)


class Column(abc.ABC):
    """Rows of one shape and dtype. Immutable and safe to read from several threads."""

    def __init__(self, rows: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.rows = rows
        self.shape = shape
        self.dtype = dtype
        self.row_bytes = math.prod(shape) * dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    @property
    def is_large(self) -> bool:
        return self.row_bytes >= LARGE_ROW_BYTES and self.dtype != TEXT

    @property
    def is_streamed(self) -> bool:
        """Whether a read goes to the dataset's files."""
        return False

    @abc.abstractmethod
    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        """Fills the C-contiguous `out` with valid `rows`, given in any order, with repeats."""

    def view(self, start: int, stop: int) -> np.ndarray | None:
        """A read-only view of consecutive rows, where there is one to be had."""
        return None

    def take(self, rows: np.ndarray) -> np.ndarray:
        out = np.empty((len(rows), *self.shape), self.dtype)
        self.read(rows, out)
        return out

    def __deepcopy__(self, memo: Any) -> "Column":
        return self


class MemoryColumn(Column):
    """An array in RAM. One that has an `origin` pickles as that, so workers hold no copy."""

    def __init__(self, array: np.ndarray, origin: Column | None = None) -> None:
        super().__init__(len(array), array.shape[1:], array.dtype)
        self._array = array.view(np.ndarray)
        self._array.flags.writeable = False
        self._origin = origin

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        flags = self._array.flags
        if flags.c_contiguous and flags.aligned:
            # The default mode would gather into a temporary and copy that.
            self._array.take(rows, axis=0, out=out, mode="clip")
        else:
            out[...] = self._array[rows]  # `take` would first copy the whole array.

    def view(self, start: int, stop: int) -> np.ndarray:
        return self._array[start:stop]

    def __reduce__(self) -> tuple[Any, ...]:
        if self._origin is not None:
            return _same, (self._origin,)
        return MemoryColumn, (self._array,)


def _same(column: Column) -> Column:
    return column


class JoinedColumn(Column):
    """Several columns end to end, without a copy."""

    def __init__(self, parts: Sequence[Column]) -> None:
        super().__init__(sum(part.rows for part in parts), parts[0].shape, parts[0].dtype)
        self._parts = list(parts)
        self.starts = starts_of([part.rows for part in parts])

    @property
    def is_streamed(self) -> bool:
        return any(part.is_streamed for part in self._parts)

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        owners = np.searchsorted(self.starts, rows, side="right") - 1
        for owner in np.flatnonzero(np.bincount(owners)).tolist():
            places = np.flatnonzero(owners == owner)
            part, local = self._parts[owner], rows[places] - self.starts[owner]
            if places[-1] - places[0] + 1 == len(places):
                part.read(local, out[places[0] : places[-1] + 1])
            else:
                out[places] = part.take(local)

    def view(self, start: int, stop: int) -> np.ndarray | None:
        owner = int(np.searchsorted(self.starts, start, side="right")) - 1
        part, first = self._parts[owner], int(self.starts[owner])
        return part.view(start - first, stop - first) if stop - first <= part.rows else None


class IndexedColumn(Column):
    """Chosen rows of another column, without a copy."""

    def __init__(self, column: Column, rows: np.ndarray) -> None:
        super().__init__(len(rows), column.shape, column.dtype)
        self._column = column
        self._index = rows

    @property
    def is_streamed(self) -> bool:
        return self._column.is_streamed

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        self._column.read(self._index[rows], out)
