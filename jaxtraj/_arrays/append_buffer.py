"""Laying arrays end to end as they are read, so that joining them afterwards copies nothing."""

import math
from collections.abc import Sequence

import numpy as np

# Pages cost nothing until they are written, but the system refuses to promise any amount.
_MAX_BLOCK_BYTES = 1 << 30


class AppendBuffer:
    """Room for about `rows` rows. It also spares the allocator thousands of freed megabytes."""

    def __init__(self, rows: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._rows_left = rows
        self._free = np.empty((0, *shape), dtype)

    def append(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """The parts joined, directly after the last ones if there is room."""
        count, shape, dtype = sum(map(len, parts)), self._free.shape[1:], self._free.dtype
        if dtype.hasobject:  # NumPy would fill the whole block at once.
            return np.concatenate(parts)
        if count > len(self._free):
            most = _MAX_BLOCK_BYTES // max(1, math.prod(shape) * dtype.itemsize)
            self._free = np.empty((max(count, min(self._rows_left, most)), *shape), dtype)
        out, self._free = self._free[:count], self._free[count:]
        self._rows_left -= count
        return np.concatenate(parts, out=out)


def rejoined(parts: Sequence[np.ndarray]) -> np.ndarray | None:
    """`np.concatenate(parts)` without a copy, if they are all of one array, in order."""
    first, whole = parts[0], parts[0].base
    if not (isinstance(whole, np.ndarray) and whole.flags.c_contiguous and whole.size):
        return None
    address = whole.ctypes.data
    for part in parts:
        is_alike = part.dtype == whole.dtype and part.shape[1:] == first.shape[1:]
        if not (is_alike and part.flags.c_contiguous and part.ctypes.data == address):
            return None
        address += part.nbytes
    is_all = address == whole.ctypes.data + whole.nbytes
    return whole.reshape(-1, *first.shape[1:]) if is_all else None
