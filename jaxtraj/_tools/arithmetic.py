"""Shifting and scaling arrays, on NumPy or under `jit`, by numbers that may differ by row."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtraj._arrays.dtypes import is_numeric
from jaxtraj._base.errors import SelectionError
from jaxtraj._tools.presence import Shape, beside

Step = tuple[np.ufunc, np.ndarray]

# So many values go through all steps at a time, while they are in the CPU's cache.
_CHUNK_VALUES = 1 << 15
_MOST_PROGRAMS = 4


class Table:
    """`(x - shift) / scale`, kept within `limit`, for one or several sets of those numbers.

    Args:
        numbers: Of shape `(3, sets, *shape)`: shift, scale and limit. An infinite scale marks a
            value that is absent, and gives zero in both directions.
        clips: Whether any limit binds.
    """

    def __init__(self, numbers: np.ndarray, clips: bool) -> None:
        self.shape: Shape = numbers.shape[2:]
        self._numbers, self._clips = numbers, clips
        self._programs: dict[tuple[Shape, bool, bool], tuple[list[Step], list[Step]]] = {}

    @classmethod
    def of_sets(cls, tables: Sequence["Table | None"], known: np.ndarray, shape: Shape) -> "Table":
        """Tables of one set each, widened to `shape` with absent values; `None` is all absent.

        A set that is not `known` gives NaN.
        """
        numbers = np.zeros((3, len(tables), *shape))
        numbers[1:] = np.inf
        numbers[:, ~known] = np.nan
        for n, table in enumerate(tables):
            if table is not None:
                own = table._numbers[:, 0]
                numbers[:, n][tuple(map(slice, own.shape))] = own
        return cls(numbers, any(table._clips for table in tables if table is not None))

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self._numbers, self._clips)

    def apply(
        self, path: str, values: Any, sets: Any, present: Any, invert: bool, overwrite: bool
    ) -> Any:
        """The values as float32.

        Args:
            path: For errors.
            values: An array of NumPy or JAX.
            sets: The batch's `dataset_id`, or `None` if there is only one set. Under `jit`, a set
                that does not exist gives NaN.
            present: The leaf's entry in the batch's `present`, or `None`.
            invert: Whether to go back to the data's own units.
            overwrite: Whether the result may take the memory of the values.
        """
        self._require_fit(path, values, sets)
        present = beside(present, values.shape, self.shape)
        if any(isinstance(array, jax.Array) for array in (values, sets, present)):
            return self._on_device(jnp.asarray(values), sets, present, invert)
        is_reused = overwrite and values.dtype == np.float32 and values.flags.c_contiguous
        result = values if is_reused else np.empty(values.shape, np.float32)
        if values.size:
            is_zeroed = present is None or self._is_zeroed(path, sets, present)
            self._on_host(values, sets, invert, result)
            if not is_zeroed:
                np.copyto(result, 0, where=~present)
        return result

    def _require_fit(self, path: str, values: Any, sets: Any) -> None:
        if not is_numeric(values.dtype) or values.dtype.kind == "c":
            raise TypeError(f"Cannot normalise {path!r}: it holds {values.dtype}, not numbers.")
        split = max(values.ndim - len(self.shape), 0)
        last = values.shape[split:]
        if last != self.shape and not (len(last) == 3 and self.shape == (last[0], 1, 1)):
            raise ValueError(
                f"{path!r} has shape {values.shape}, but its statistics have shape {self.shape}, "
                "which its last axes must match."
            )
        if sets is not None and values.shape[:split][: sets.ndim] != sets.shape:
            raise ValueError(
                f"{path!r} has the leading axes {values.shape[:split]}, which must begin with "
                f"those of 'dataset_id', {sets.shape}."
            )

    def _is_zeroed(self, path: str, sets: Any, present: np.ndarray) -> bool:
        """Whether the numbers alone give zero for all that is absent."""
        if sets is None:
            return bool(present.all())
        expected = self._real(present.ndim - sets.ndim).take(sets, axis=0)
        if not (differs := present != expected).any():
            return True
        if (differs & present).any():
            number = int(sets[tuple(np.argwhere(differs & present)[0][: sets.ndim])])
            raise SelectionError(
                f"By `present`, the records with the dataset_id {number} have more of {path!r} "
                "than that dataset had when the normaliser was fitted. The mixture's parts must "
                "be the same, and in the same order."
            )
        return False

    def _real(self, rank: int) -> np.ndarray:
        """What each set has: by dimension for a vector, and otherwise as a whole."""
        real = ~np.isinf(self._numbers[1].reshape(self._numbers.shape[1], -1))
        real = real if len(self.shape) == 1 else real.any(axis=1, keepdims=True)
        return real.reshape(len(real), *[1] * (rank - 1), *real.shape[1:][:rank])

    def _on_host(self, values: np.ndarray, sets: Any, invert: bool, result: np.ndarray) -> None:
        """In float64, which is rounded once, so the result does not depend on how it is cut up."""
        row = values.shape[values.ndim - len(self.shape) if sets is None else sets.ndim :]
        width = math.prod(row)
        wide_steps, narrow_steps = self._program(row, invert, sets is None)
        rows, results = values.reshape(-1, width), result.reshape(-1, width)
        size = min(_chunk_rows(width), len(rows))
        room = np.empty((2, size, width))
        sets = None if sets is None else sets.reshape(-1).astype(np.intp)

        def run(steps: list[Step], chunk: np.ndarray, start: int) -> None:
            count = len(chunk)
            for operation, numbers in steps:
                if sets is not None:
                    spare = np.ndarray(chunk.shape, chunk.dtype, room[1])
                    numbers = numbers.take(sets[start : start + count], 0, spare, "clip")
                operation(chunk, numbers[:count], out=chunk)

        for start in range(0, len(rows), size):
            narrow = results[start : start + size]
            wide = room[0, : len(narrow)]
            wide[...] = rows[start : start + size]
            run(wide_steps, wide, start)
            narrow[...] = wide
            run(narrow_steps, narrow, start)

    def _program(self, row: Shape, invert: bool, is_single: bool) -> tuple[list[Step], list[Step]]:
        """The steps in float64 and then in float32, with a whole row of numbers for each set.

        NumPy is twice as quick on arrays of one shape as when it broadcasts, so a single set is
        repeated for all the rows of a chunk.
        """
        if (program := self._programs.get((row, invert, is_single))) is not None:
            return program
        count = _chunk_rows(math.prod(row)) if is_single else self._numbers.shape[1]
        aligned = self._aligned(len(row), invert)
        shift, scale, limit = np.broadcast_to(aligned, (3, count, *row)).reshape(3, count, -1)
        wide: list[Step] = [(np.subtract, shift.copy()), (np.divide, scale.copy())]
        narrow: list[Step] = []
        if invert:
            wide = [(np.multiply, wide[1][1]), (np.add, wide[0][1])]
        elif self._clips:
            highest = np.ascontiguousarray(limit, np.float32)
            narrow = [(np.minimum, highest), (np.maximum, -highest)]
        if len(self._programs) >= _MOST_PROGRAMS:
            self._programs.clear()
        self._programs[row, invert, is_single] = wide, narrow
        return wide, narrow

    def _on_device(self, values: jax.Array, sets: Any, present: Any, invert: bool) -> jax.Array:
        dtype = np.float64 if values.dtype.itemsize == 8 else np.float32
        exact = self._aligned(values.ndim - (0 if sets is None else sets.ndim), invert)
        rounded = exact.astype(dtype)
        # What rounding the shift lost matters where the spread is tiny beside the mean.
        lost = np.zeros_like(exact[0]) if invert else (exact[0] - rounded[0]) / exact[1]
        shift, scale, limit, lost = (
            numbers[0] if sets is None else _picked(numbers, sets)
            for numbers in (*rounded, lost.astype(dtype))
        )
        if invert:
            result = values.astype(dtype) * scale + shift
        else:
            result = (values.astype(dtype) - shift) / scale - lost
            result = jnp.clip(result, -limit, limit) if self._clips else result
        if present is not None:
            result = jnp.where(present, result, 0)
        if present is not None and sets is not None:
            # Another mixture's records, which `_is_zeroed` refuses on NumPy.
            expected = _picked(self._real(values.ndim - sets.ndim).astype(dtype), sets)
            result = jnp.where(jnp.isnan(expected) | (present & (expected == 0)), np.nan, result)
        return result.astype(np.float32)

    def _aligned(self, rank: int, invert: bool) -> np.ndarray:
        """With each set at this rank, for programs that forbid implicit broadcasting."""
        numbers = self._numbers.copy()
        if invert:
            numbers[1, np.isinf(numbers[1])] = 0
        return numbers.reshape(3, numbers.shape[1], *[1] * (rank - len(self.shape)), *self.shape)


def _picked(table: np.ndarray, rows: Any) -> jax.Array:
    """`table[rows]` on a device, with NaN for a row that does not exist.

    It compares and sums, since a gather would need to be told its sharding on an explicit mesh.
    """
    lead, rest = np.ndim(rows), table.ndim - 1
    numbers = np.arange(len(table), dtype=np.int32).reshape(*[1] * lead, -1, *[1] * rest)
    is_chosen = jnp.expand_dims(rows, range(lead, lead + rest + 1)).astype(np.int32) == numbers
    found = jnp.where(is_chosen, table[(None,) * lead], 0).sum(axis=lead)
    return jnp.where(is_chosen.any(axis=lead), found, np.nan)


def _chunk_rows(width: int) -> int:
    return max(_CHUNK_VALUES // width, 1)
