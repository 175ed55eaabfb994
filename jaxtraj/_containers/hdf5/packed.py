"""What HDF5 has no quick type for, kept in datasets of plain numbers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.encoded import ByteStrings
from jaxtraj._arrays.stored import Extents, StoredArray, WrappedArray
from jaxtraj._base.errors import FormatError


class PackedStrings(ByteStrings):
    """Element n is `data[offsets[n]:offsets[n + 1]]`.

    HDF5's own variable-length type is read only through the library, under one lock for the whole
    process. These are two byte ranges of the file, which any number of threads read at once.
    """

    __slots__ = ("_data", "_offsets")

    def __init__(self, shape: tuple[int, ...], data: StoredArray, offsets: StoredArray) -> None:
        super().__init__(shape, data.files)
        self._data, self._offsets = data, offsets

    def arguments(self) -> tuple[Any, ...]:
        return self.shape, self._data, self._offsets

    def fetch(self, rows: np.ndarray) -> Sequence[Any]:
        per_row = math.prod(self.shape[1:])
        elements = [row * per_row + n for row in rows.tolist() for n in range(per_row)]
        data, offsets = self._data.extents(), self._offsets.extents()
        if not (data and offsets and len(data.rows) == len(offsets.rows) == 1):  # It was repacked.
            pairs = (self._offsets.take(np.array([n, n + 1])) for n in elements)
            return [self._data.take(np.arange(*self._checked(pair))) for pair in pairs]
        strings, pair = [], np.empty(2, self._offsets.dtype)
        with data.file.open() as handle:
            for element in elements:
                handle.read_into(pair.view("u1").data, offsets.offsets[0] + element * pair.itemsize)
                start, stop = self._checked(pair)
                strings.append(memoryview(bytearray(stop - start)))
                handle.read_into(strings[-1], data.offsets[0] + start)
        return strings

    def _checked(self, pair: np.ndarray) -> tuple[int, int]:
        start, stop = pair.tolist()
        if not 0 <= start < stop <= self._data.shape[0]:
            raise FormatError(
                f"its offsets give bytes {start} to {stop} of {self._data.shape[0]}. The file is "
                "damaged; fetch it again, or leave the episode out."
            )
        return start, stop


class Reinterpreted(WrappedArray):
    """The bits of unsigned integers, as another dtype of their size."""

    __slots__ = ()

    def __init__(self, bits: StoredArray, dtype: np.dtype) -> None:
        super().__init__(bits, bits.shape, dtype)

    def arguments(self) -> tuple[Any, ...]:
        return self.inner, self.dtype

    def extents(self) -> Extents | None:
        return self.inner.extents()

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        self.inner.read(rows, out.view(self.inner.dtype))
