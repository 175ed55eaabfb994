"""Stored arrays that any container may give: plain bytes, and another array's rows seen anew."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.stored import Covered, Extents, StoredArray
from jaxtraj._base.segments import equal_runs
from jaxtraj._io.files import File, bytes_of

_BLOCK_BYTES = 8 << 20


class PlainArray(StoredArray):
    """Plain bytes at one offset. Its parts are plain too, so they are read with no decoding."""

    __slots__ = ("_offset",)

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype, files: tuple[File, ...], offset: int
    ) -> None:
        self.shape, self.dtype, self.files, self._offset = shape, dtype, files, offset

    def arguments(self) -> tuple[Any, ...]:
        return self.shape, self.dtype, self.files, self._offset

    def extents(self) -> Extents:
        return Extents(self.files[0], (0,), (self._offset,))

    def part(self, start: int, stop: int) -> StoredArray:
        if stop - start == self.shape[0]:
            return self
        offset = self._offset + start * row_bytes(self)
        return self.at(offset, (stop - start, *self.shape[1:]))

    def at(self, offset: int, shape: tuple[int, ...]) -> "PlainArray":
        """Some of the same bytes."""
        return type(self)(shape, self.dtype, self.files, offset, *self.arguments()[4:])

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        buffer, size, runs = bytes_of(out), row_bytes(self), runs_of(rows)
        self.files[0].read_ranges(
            [buffer[begin * size : end * size] for _, begin, end in runs],
            [self._offset + (shift + begin) * size for shift, begin, _ in runs],
        )


class UnstackedArray(StoredArray):
    """An array of shape `(A, B, ...)` as `A * B` rows. Each read takes whole rows of it."""

    __slots__ = ("_stack",)

    def __init__(self, stack: StoredArray) -> None:
        super().__init__(_unstacked_shape(stack), stack.dtype, stack.files)
        self._stack = stack

    def arguments(self) -> tuple[Any, ...]:
        return (self._stack,)

    def checksum(self) -> Covered | None:
        return self._stack.checksum()

    def prepare(self) -> None:
        self._stack.prepare()

    def cuts(self, rows: int) -> Sequence[int]:
        height = max(1, self._stack.shape[1])
        return [cut * height for cut in self._stack.cuts(max(1, rows // height))]

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        outer, inner = np.divmod(rows, self._stack.shape[1])
        at_once = max(1, _BLOCK_BYTES // max(1, row_bytes(self._stack)))
        for _, begin, end in equal_runs(outer // at_once):
            needed, which = np.unique(outer[begin:end], return_inverse=True)
            out[begin:end] = self._stack.take(needed)[which, inner[begin:end]]


def unstacked(stack: StoredArray) -> StoredArray:
    """The first two axes as one. Plain bytes stay plain."""
    if isinstance(stack, PlainArray):
        return stack.at(stack.extents().offsets[0], _unstacked_shape(stack))
    return UnstackedArray(stack)


def row_bytes(array: StoredArray) -> int:
    return math.prod(array.shape[1:]) * array.dtype.itemsize


def runs_of(rows: np.ndarray) -> list[tuple[int, int, int]]:
    """`(shift, begin, end)`, where `rows[begin:end]` are consecutive from `shift + begin`."""
    if rows[-1] - rows[0] + 1 == len(rows):
        return [(int(rows[0]), 0, len(rows))]
    return list(equal_runs(rows - np.arange(len(rows))))


def _unstacked_shape(stack: StoredArray) -> tuple[int, ...]:
    return stack.shape[0] * stack.shape[1], *stack.shape[2:]
