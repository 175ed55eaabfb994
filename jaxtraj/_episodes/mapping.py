"""`Episodes.map`: a user's function of each row, applied whenever the row is read."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxtraj._arrays.array import TEXT, Array
from jaxtraj._arrays.views import MappedArray
from jaxtraj._base.paths import root
from jaxtraj._episodes.absence import Repadded, changed_by_width
from jaxtraj._episodes.leaf import Leaf, computed_now
from jaxtraj._episodes.selection import deciding_keys
from jaxtraj._episodes.values import as_rows

RowFunction = Callable[[np.ndarray], Any]
_PROBED_ROWS = 8
# Arithmetic may round differently for another number of rows.
_TOLERANCE = 0.01


class CheckedFunction:
    """A user's function, held to the shape and dtype that it gave for a sample.

    Its faults are never a `FormatError`, which would pass for damage to the data.
    """

    def __init__(self, fn: RowFunction, name: str, contract: str, sample: np.ndarray) -> None:
        if not callable(fn):
            raise TypeError(f"{name} must be a function, not {fn!r}.")
        self._fn, self._name, self._contract = fn, name, contract
        together = self._rows(sample.copy()).copy()
        self.shape, self.dtype = together.shape[1:], together.dtype
        apart = [self(sample[n : n + 1].copy()).copy() for n in range(len(sample))]
        if not _is_close(np.concatenate(apart), together):
            raise ValueError(
                f"{name} gives a row other values alone than among others, so a batch would depend "
                f"on what is drawn with it. {contract} For a function of a whole episode use "
                "`derive`, and for a random one the `transform` of `batches`."
            )

    def __call__(self, values: np.ndarray) -> np.ndarray:
        rows = self._rows(values)
        if (rows.shape[1:], rows.dtype) != (self.shape, self.dtype):
            raise ValueError(
                f"{self._name} returned rows of {rows.dtype}{list(rows.shape[1:])}, and earlier of "
                f"{self.dtype}{list(self.shape)}. {self._contract}"
            )
        return rows

    def _rows(self, values: np.ndarray) -> np.ndarray:
        try:
            result = self._fn(values)
        except Exception as error:
            error.add_note(f"{self._name} was given {values.dtype} of shape {values.shape}.")
            raise
        if (shape := np.shape(result))[:1] != values.shape[:1]:
            raise ValueError(
                f"{self._name} returned shape {shape} for shape {values.shape}. {self._contract}"
            )
        return as_rows(result, self._name)


class UserMappedArray(MappedArray):
    runs_user_code = True

    def __init__(self, column: Array, fn: CheckedFunction) -> None:
        super().__init__(column, fn.shape, fn.dtype)
        self._fn = fn

    def convert(self, values: np.ndarray, out: np.ndarray) -> np.ndarray:
        return self._fn(values)


def mapped_leaves(
    leaves: Mapping[str, Leaf], lengths: np.ndarray, functions: Mapping[str, RowFunction]
) -> dict[str, Leaf]:
    """The leaves that `functions` reach, with their new values."""
    wholes: dict[tuple[Array, str], Repadded] = {}
    mapped = {}
    for path, key in keys_for("map", functions, leaves).items():
        leaf, name = leaves[path], f"`map`'s function for {path!r}"
        if (leaf.column, key) not in wholes:  # `obs` and its views go on sharing a column.
            change = functools.partial(_mapped_column, functions[key], name)
            wholes[leaf.column, key] = changed_by_width(name, leaf, lengths, change)
        mapped[path] = wholes[leaf.column, key].moved(leaf).replace(role=None)
    return computed_now(mapped, lengths)


def _mapped_column(fn: RowFunction, name: str, leaf: Leaf, lengths: np.ndarray) -> Array:
    contract = "It must take N rows and return N, each made from its own row alone."
    return UserMappedArray(
        leaf.column, CheckedFunction(fn, name, contract, sample_of(leaf, lengths))
    )


def keys_for(argument: str, table: Mapping[str, Any], leaves: Mapping[str, Leaf]) -> dict[str, str]:
    """The key that holds for each leaf. A leading `*` passes over counters and `present`."""
    keys = deciding_keys(argument, table, leaves)
    paths = (path for path in leaves if path in keys)
    return {p: keys[p] for p in paths if not (leaves[p].role and root(keys[p]) == "*")}


def sample_of(leaf: Leaf, lengths: np.ndarray) -> np.ndarray:
    """A few rows, spread over the episodes. Of frames, only two of one episode are read."""
    column = leaf.column
    if not len(lengths):
        return np.full((1, *column.row_shape), "" if column.dtype == TEXT else 1, column.dtype)
    places = np.linspace(0, 1, _PROBED_ROWS if column.is_low_dim else 2)
    chosen = (places * (len(lengths) - 1) * column.is_low_dim).astype(int)
    steps = (places * (lengths[chosen] - 1)).astype(int)
    return column.take(leaf.starts[chosen] + steps * leaf.stride)


def _is_close(first: np.ndarray, second: np.ndarray) -> bool:
    if first.dtype == TEXT or first.dtype.kind == "b":
        return np.array_equal(first, second)
    first, second = first.astype(complex), second.astype(complex)
    scale = np.abs(second[np.isfinite(second)]).max(initial=0)
    return np.allclose(first, second, rtol=0, atol=_TOLERANCE * scale, equal_nan=True)
