"""Vectors with their dimensions in another order, as a stored array and as a column."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.column import Column
from jaxtraj._arrays.computed import ConvertedColumn
from jaxtraj._arrays.stored import StoredArray, WrappedArray


class ReorderedArray(WrappedArray):
    """Dimension n is the other array's `order[n]`. Any further ones are padding, and stay."""

    __slots__ = ("_order",)

    def __init__(self, inner: StoredArray, order: Sequence[int]) -> None:
        super().__init__(inner, inner.shape, inner.dtype)
        self._order = [*order, *range(len(order), inner.shape[1])]

    def arguments(self) -> tuple[Any, ...]:
        return self.inner, self._order

    def part(self, start: int, stop: int) -> StoredArray:
        return ReorderedArray(self.inner.part(start, stop), self._order)

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        out[...] = self.inner.take(rows)[:, self._order]


class ReorderedColumn(ConvertedColumn):
    """The same for a column."""

    def __init__(self, column: Column, order: Sequence[int]) -> None:
        super().__init__(column, column.row_shape, column.dtype)
        self._order = [*order, *range(len(order), column.row_shape[0])]

    def _convert(self, values: np.ndarray) -> np.ndarray:
        return values[:, self._order]
