"""Shifting and scaling arrays, on NumPy or under `jit`, by numbers that may differ by row."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtraj._arrays.dtypes import is_numeric, rounded
from jaxtraj._base.errors import SelectionError
from jaxtraj._stats.masks import Shape, beside

Operation = tuple[np.ufunc, np.ndarray]

# So many values go through all steps at a time, while they are in the CPU's cache.
_CHUNK_VALUES = 1 << 15
_MOST_PROGRAMS = 4
# A shift is far from zero if float32 misses whole numbers there, and it dwarfs the scale.
_FAR_SHIFT, _FAR_SCALES = 2**24, 16


class ScaleTable:
    """`(x - shift) / scale`, kept within `limit`, for one or several sets of those numbers.

    Args:
        numbers: Of shape `(3, sets, *shape)`: shift, scale and limit. An infinite scale marks a
            value that is absent, and gives zero in both directions.
        clips: Whether any limit binds.
    """

    def __init__(self, numbers: np.ndarray, clips: bool) -> None:
        self.shape: Shape = numbers.shape[2:]
        self._numbers, self._clips = numbers, clips
        shift, scale, limit = np.abs(numbers)
        self._skips = bool((np.isinf(limit) & (scale == 1)).any())
        # As for Unix times, which float32 holds once they are normalised, but not before.
        self._is_far = bool(((shift >= _FAR_SHIFT) & (shift / _FAR_SCALES > scale)).any())
        self._programs: dict[tuple[Shape, bool, bool], tuple[list[Operation], list[Operation]]] = {}

    @classmethod
    def of_sets(
        cls, tables: Sequence["ScaleTable | None"], known: np.ndarray, shape: Shape
    ) -> "ScaleTable":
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
        return ScaleTable, (self._numbers, self._clips)

    def apply(
        self, path: str, values: Any, sets: Any, present: Any, invert: bool, overwrite: bool
    ) -> Any:
        """The values as float32; or inverted as float64, if they lie too far from zero for that.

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
        dtype = np.float64 if invert and self._is_far else np.float32
        if any(isinstance(array, jax.Array) for array in (values, sets, present)):
            if jax.dtypes.canonicalize_dtype(dtype) != dtype:
                raise ValueError(
                    f"Cannot invert {path!r} on a device: float32 would round its values, which "
                    "are as large as Unix times. Leave it out of the tree, or invert NumPy arrays "
                    "(`jax.device_get`), which gives float64."
                )
            return self._on_device(jnp.asarray(values), sets, present, invert).astype(dtype)
        is_reused = overwrite and values.dtype == np.float32 and values.flags.c_contiguous
        result = values if is_reused else np.empty(values.shape, dtype)
        if values.size:
            is_zeroed = present is None or self._is_zeroed(path, sets, present)
            self._on_host(values, sets, invert, result)
            if self._skips and values.dtype.itemsize >= 4 and values.dtype != dtype:
                _require_unrounded(path, values, result)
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
        differs = present != expected
        if not differs.any():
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
        """In float64, which is rounded once, so the result does not depend on how it is cut up.

        Whole batches in float64 would be bound by memory traffic. So a chunk of rows goes through
        all operations in one small buffer, which stays in the CPU's cache.
        """
        row = values.shape[values.ndim - len(self.shape) if sets is None else sets.ndim :]
        width = math.prod(row)
        wide_steps, narrow_steps = self._program(row, invert, sets is None)
        rows, results = values.reshape(-1, width), result.reshape(-1, width)
        size = min(_chunk_rows(width), len(rows))
        room = np.empty((2, size, width))
        sets = None if sets is None else sets.reshape(-1).astype(np.intp)

        def run(steps: list[Operation], chunk: np.ndarray, start: int) -> None:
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

    def _program(
        self, row: Shape, invert: bool, is_single: bool
    ) -> tuple[list[Operation], list[Operation]]:
        """The steps in float64 and then in float32, with a whole row of numbers for each set.

        NumPy is twice as quick on arrays of one shape as when it broadcasts, so a single set is
        repeated for all the rows of a chunk.
        """
        program = self._programs.get((row, invert, is_single))
        if program is not None:
            return program
        count = _chunk_rows(math.prod(row)) if is_single else self._numbers.shape[1]
        aligned = self._aligned(len(row), invert)
        shift, scale, limit = np.broadcast_to(aligned, (3, count, *row)).reshape(3, count, -1)
        wide: list[Operation] = [(np.subtract, shift.copy()), (np.divide, scale.copy())]
        narrow: list[Operation] = []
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
        """Devices seldom have float64, so this keeps close to the host's result in float32.

        Traced values cannot raise. So what the host refuses, such as an unknown set, gives NaN.
        """
        is_wide = values.dtype.itemsize == 8 or (invert and self._is_far)
        dtype = np.float64 if is_wide else np.float32
        exact = self._aligned(values.ndim - (0 if sets is None else sets.ndim), invert)
        nearest = exact.astype(dtype)
        # What rounding the shift lost matters where the spread is tiny beside the mean.
        lost = np.zeros_like(exact[0]) if invert else (exact[0] - nearest[0]) / exact[1]
        shift, scale, limit, lost = (
            numbers[0] if sets is None else _picked(numbers, sets)
            for numbers in (*nearest, lost.astype(dtype))
        )
        if invert:
            result = values.astype(dtype) * scale + shift
        else:
            result = self._shifted(values, shift) / scale - lost
            result = jnp.clip(result, -limit, limit) if self._clips else result
        if present is not None:
            result = jnp.where(present, result, 0)
        if present is not None and sets is not None:
            # Another mixture's records, which `_is_zeroed` refuses on NumPy.
            expected = _picked(self._real(values.ndim - sets.ndim).astype(dtype), sets)
            result = jnp.where(jnp.isnan(expected) | (present & (expected == 0)), np.nan, result)
        return result

    def _shifted(self, values: jax.Array, shift: Any) -> jax.Array:
        if not (self._is_far and values.dtype in (np.int32, np.uint32)):
            return values.astype(shift.dtype) - shift
        # As a whole, a Unix time in seconds would be rounded. float32 holds each of its two parts.
        low = values % 4096
        return ((values - low).astype(shift.dtype) - shift) + low.astype(shift.dtype)

    def _aligned(self, rank: int, invert: bool) -> np.ndarray:
        """With each set at this rank, for programs that forbid implicit broadcasting."""
        numbers = self._numbers.copy()
        if invert:
            numbers[1, np.isinf(numbers[1])] = 0
        return numbers.reshape(3, numbers.shape[1], *[1] * (rank - len(self.shape)), *self.shape)


def _require_unrounded(path: str, values: np.ndarray, result: np.ndarray) -> None:
    """A skipped dimension is to stay as it is, but shares a float32 array with the others."""
    with np.errstate(over="ignore"):
        narrowed = values.astype(result.dtype)
    if rounded(values, narrowed) is None:
        return
    is_skipped = narrowed == result
    value = rounded(values[is_skipped], result[is_skipped])
    if value is not None:
        raise ValueError(
            f"`skip` leaves the value {value} of {path!r} in place, but the result's "
            f"{result.dtype} would change it. Take that dimension out of `skip`, or give it a leaf "
            "of its own with `derive`."
        )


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
