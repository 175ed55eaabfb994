"""Columns whose rows are worked out when they are read, so that they need no storage."""

import abc
import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxtraj._arrays.column import Column, blank
from jaxtraj._base.lazy import cached_property
from jaxtraj._base.segments import Ranges


class ZeroColumn(Column):
    """What a dataset gives for a leaf that it lacks: zeros, or empty text."""

    is_in_memory = True

    def read(self, rows: np.ndarray, out: np.ndarray, targets: np.ndarray | None = None) -> None:
        out[... if targets is None else targets] = blank(self.dtype)

    def view(self, start: int, stop: int) -> np.ndarray:
        return self._zeros[start:stop]

    @cached_property
    def _zeros(self) -> np.ndarray:
        """Small rows are real ones, which a join gathers together with its other parts'."""
        shape = (self.rows, *self.row_shape)
        return np.broadcast_to(
            np.full(() if self.is_large else shape, blank(self.dtype), self.dtype), shape
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return ZeroColumn, (self.rows, self.row_shape, self.dtype)

    def stored_rows(self, rows: np.ndarray) -> Iterator[tuple[Column, np.ndarray]]:
        return iter(())


class ConvertedColumn(Column):
    """Row n is made from row n of another column."""

    def __init__(self, column: Column, shape: tuple[int, ...], dtype: np.dtype) -> None:
        super().__init__(column.rows, shape, dtype)
        self._column = column

    @abc.abstractmethod
    def _convert(self, values: np.ndarray) -> np.ndarray:
        """This column's rows for a fresh array of the other's."""

    @property
    def inputs(self) -> list[Column]:
        return [self._column]

    def read(self, rows: np.ndarray, out: np.ndarray, targets: np.ndarray | None = None) -> None:
        if len(rows):
            out[... if targets is None else targets] = self._convert(self._column.take(rows))

    def stored_rows(self, rows: np.ndarray) -> Iterator[tuple[Column, np.ndarray]]:
        return self._column.stored_rows(rows)

    def narrowed(self, needed: Ranges) -> tuple[Column, Ranges]:
        other: Any = copy.copy(self)
        other._column, kept = self._column.narrowed(needed)
        other.rows = other._column.rows
        return other, kept


class FittedColumn(ConvertedColumn):
    """With a dtype that holds more, or with each vector widened with zeros, or cut short."""

    def _convert(self, values: np.ndarray) -> np.ndarray:
        if values.shape[1:] >= self.row_shape:
            return values if values.ndim != 2 else values[:, : self.row_shape[0]]
        wide = np.full((len(values), *self.row_shape), blank(self.dtype), self.dtype)
        wide[:, : values.shape[1]] = values
        return wide


def fitted(column: Column, shape: tuple[int, ...], dtype: np.dtype) -> Column:
    is_same = (column.row_shape, column.dtype) == (shape, dtype)
    return column if is_same else FittedColumn(column, shape, dtype)
