"""The column interface, and the columns that need no file."""

import abc
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxtraj._base.lazy import cached_property
from jaxtraj._base.memory import available_memory
from jaxtraj._base.segments import Ranges, Segments, adjacent_runs, equal_runs, starts_of

LARGE_ROW_BYTES = 4096
TEXT = np.dtype(object)
_COPIED_ROWS = 1 << 14


def blank(dtype: np.dtype) -> str | int:
    """What stands where there is no data."""
    return "" if dtype == TEXT else 0


def full_width(shape: tuple[int, ...]) -> int:
    """How many things in a row can be padding: each dimension of a vector, or else the whole."""
    return shape[0] if len(shape) == 1 else 1


class Column(abc.ABC):
    """Rows of one shape and dtype. Immutable and safe to read from several threads."""

    def __init__(self, rows: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.rows = rows
        self.row_shape = shape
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
        return any(column.is_streamed for column in self.inputs)

    @property
    def is_in_memory(self) -> bool:
        """Whether a read needs nothing but RAM."""
        return bool(self.inputs) and all(column.is_in_memory for column in self.inputs)

    @property
    def runs_user_code(self) -> bool:
        """If so, it must be asked only for rows that an episode has."""
        return any(column.runs_user_code for column in self.inputs)

    @property
    def is_low_dim(self) -> bool:
        """Whether its rows are small, and neither frames nor made from any."""
        is_small = self.dtype == TEXT or (not self.is_large and len(self.row_shape) < 3)
        return is_small and all(column.is_low_dim for column in self.inputs)

    @property
    def inputs(self) -> Sequence["Column"]:
        """The columns that this one's rows are made from."""
        return ()

    def stored_rows(self, rows: np.ndarray) -> Iterator[tuple["Column", np.ndarray]]:
        """What reading `rows` reads: the columns that have no `inputs`, each with its own rows."""
        yield self, rows

    @abc.abstractmethod
    def read(self, rows: np.ndarray, out: np.ndarray, targets: np.ndarray | None = None) -> None:
        """Fills the C-contiguous `out` with valid `rows`, given in any order, with repeats.

        With `targets`, which rise, row `rows[i]` goes to `out[targets[i]]` and the rest of `out`
        is left alone. So several columns can fill one batch, each row written once.
        """

    def view(self, start: int, stop: int) -> np.ndarray | None:
        """A read-only view of consecutive rows, where there is one to be had."""
        return None

    def mapped_view(self, start: int, stop: int) -> np.ndarray | None:
        """`view`, or else one of a file, which is not guarded against a change to that file."""
        return self.view(start, stop)

    def narrowed(self, needed: Ranges) -> tuple["Column", Ranges]:
        """A column of these rows and as few others as is practical, and which rows it has."""
        return self, Ranges.whole(self.rows)

    def take(self, rows: np.ndarray) -> np.ndarray:
        out = np.empty((len(rows), *self.row_shape), self.dtype)
        self.read(rows, out)
        return out

    def __deepcopy__(self, memo: Any) -> "Column":
        return self


class MemoryColumn(Column):
    """An array in RAM. One that has an `origin` pickles as that, so workers hold no copy."""

    is_in_memory = True

    def __init__(self, array: np.ndarray, origin: Column | None = None) -> None:
        super().__init__(len(array), array.shape[1:], array.dtype)
        self._array = array.view(np.ndarray)
        self._array.flags.writeable = False
        self._origin = origin

    def read(self, rows: np.ndarray, out: np.ndarray, targets: np.ndarray | None = None) -> None:
        flags = self._array.flags
        if targets is not None and self.is_large:
            begins, ends = adjacent_runs(1, rows, targets)
            runs = np.stack([rows[begins], targets[begins], ends - begins], axis=1)
            for row, target, count in runs.tolist():
                out[target : target + count] = self._array[row : row + count]
        elif targets is not None:
            out[targets] = self.take(rows)
        elif flags.c_contiguous and flags.aligned:
            # The default mode would gather into a temporary and copy that.
            self._array.take(rows, axis=0, out=out, mode="clip")
        else:
            out[...] = self._array[rows]  # `take` would first copy the whole array.

    def view(self, start: int, stop: int) -> np.ndarray:
        return self._array[start:stop]

    def narrowed(self, needed: Ranges) -> tuple[Column, Ranges]:
        if self._origin is not None:
            return self._origin.narrowed(needed)
        if needed.rows == self.rows:
            return self, needed
        return copied(self, needed), needed

    def __reduce__(self) -> tuple[Any, ...]:
        if self._origin is not None:
            return _same, (self._origin,)
        return MemoryColumn, (self._array,)


def is_worth_copying(column: Column, rows: int) -> bool:
    """Whether that many rows are better worked out once and kept, than for every batch."""
    is_cheap = column.is_low_dim and column.is_in_memory
    return is_cheap and rows * column.row_bytes <= available_memory() // 8


def copied(column: Column, needed: Ranges) -> MemoryColumn:
    """These rows in RAM, read a piece at a time."""
    array = np.empty((needed.rows, *column.row_shape), column.dtype)
    for start in range(0, needed.rows, _COPIED_ROWS):
        piece = array[start : start + _COPIED_ROWS]
        column.read(needed.original(np.arange(start, start + len(piece))), piece)
    return MemoryColumn(array)


def _same(column: Column) -> Column:
    return column


class JoinedColumn(Column):
    """Several columns end to end, without a copy. A join of joins is as flat as any other."""

    def __init__(self, parts: Sequence[Column]) -> None:
        super().__init__(sum(part.rows for part in parts), parts[0].row_shape, parts[0].dtype)
        self.parts: list[Column] = [
            inner
            for part in parts
            for inner in (part.parts if isinstance(part, JoinedColumn) else [part])
        ]
        self._owners = Segments(np.array([part.rows for part in self.parts], np.int64))
        self._starts = starts_of(self._owners.counts)

    def __reduce__(self) -> tuple[Any, ...]:
        return JoinedColumn, (self.parts,)

    @cached_property
    def is_streamed(self) -> bool:  # type: ignore[override]
        return any(part.is_streamed for part in self.parts)

    @property
    def inputs(self) -> Sequence[Column]:
        return self.parts

    def stored_rows(self, rows: np.ndarray) -> Iterator[tuple[Column, np.ndarray]]:
        for part, local, _ in self._by_part(rows):
            yield from part.stored_rows(local)

    def read(self, rows: np.ndarray, out: np.ndarray, targets: np.ndarray | None = None) -> None:
        if self._as_copy is not None:
            self._as_copy.read(rows, out, targets)
            return
        if self._as_one_array is not None and targets is None:
            memory, origins = self._as_one_array
            addresses = origins.take(self._owners.find(rows)) + rows * self.row_bytes
            out.reshape(-1).view(memory.dtype)[:] = memory[addresses]
            return
        for part, local, own in self._by_part(rows):
            own = own if targets is None else targets[own]
            if own[-1] - own[0] + 1 == len(own):
                part.read(local, out[own[0] : own[-1] + 1])
            else:
                part.read(local, out, own)

    def _by_part(self, rows: np.ndarray) -> Iterator[tuple[Column, np.ndarray, np.ndarray]]:
        """Each part that has some of `rows`, its own numbers for them, and their places."""
        owners = self._owners.find(rows)
        order = np.argsort(owners, kind="stable")
        for owner, begin, end in equal_runs(owners[order]):
            own = order[begin:end]
            yield self.parts[owner], rows[own] - self._starts[owner], own

    @cached_property
    def _as_copy(self) -> MemoryColumn | None:
        """For small rows in RAM that `_as_one_array` cannot take, as widened ones: a copy."""
        if self._as_one_array or self.runs_user_code or not is_worth_copying(self, self.rows):
            return None
        array = np.empty((self.rows, *self.row_shape), self.dtype)
        for part, first in zip(self.parts, self._starts.tolist()):
            part.read(np.arange(part.rows), array[first : first + part.rows])
        return MemoryColumn(array)

    @cached_property
    def _as_one_array(self) -> tuple[np.ndarray, np.ndarray] | None:
        """For small rows that are all in RAM: a way to gather them at once, however many parts.

        It is an array with a row at every byte from the lowest part's address to the highest's,
        and for each part, where in it row 0 of the whole would lie. Only the parts' own rows are
        ever touched.
        """
        if self.is_large or self.dtype == TEXT or not self.row_bytes:
            return None
        arrays = [part.view(0, part.rows) for part in self.parts]
        plain = [array for array in arrays if array is not None and array.flags.c_contiguous]
        if len(plain) < len(arrays) or not all(map(len, plain)):
            return None
        addresses = np.array([array.ctypes.data for array in plain], np.int64)
        lowest = plain[int(addresses.argmin())].reshape(-1).view(f"V{self.row_bytes}")
        addresses -= addresses.min()
        span = int((addresses + (self._owners.counts - 1) * self.row_bytes).max()) + 1
        memory = np.lib.stride_tricks.as_strided(lowest, (span,), (1,), writeable=False)
        return memory, addresses - self._starts * self.row_bytes

    def view(self, start: int, stop: int) -> np.ndarray | None:
        part, first = self._part_with(start, stop)
        return part and part.view(start - first, stop - first)

    def mapped_view(self, start: int, stop: int) -> np.ndarray | None:
        part, first = self._part_with(start, stop)
        return part and part.mapped_view(start - first, stop - first)

    def narrowed(self, needed: Ranges) -> tuple[Column, Ranges]:
        parts, starts, stops = [], [], []
        for part, first in zip(self.parts, self._starts.tolist()):
            if (own := needed.within(first, first + part.rows)).rows:
                narrow, kept = part.narrowed(own)
                parts.append(narrow)
                starts.append(kept.starts + first)
                stops.append(kept.stops + first)
        return JoinedColumn(parts), Ranges.covering(np.concatenate(starts), np.concatenate(stops))

    def _part_with(self, start: int, stop: int) -> tuple[Any, int]:
        """The part that has all these rows, if one does, and its first row."""
        owner = int(np.searchsorted(self._starts, start, side="right")) - 1
        part, first = self.parts[owner], int(self._starts[owner])
        return part if stop - first <= part.rows else None, first


class IndexedColumn(Column):
    """Chosen rows of another column, without a copy."""

    def __init__(self, column: Column, rows: np.ndarray) -> None:
        super().__init__(len(rows), column.row_shape, column.dtype)
        self._column = column
        self._index = rows

    @property
    def inputs(self) -> Sequence[Column]:
        return [self._column]

    def stored_rows(self, rows: np.ndarray) -> Iterator[tuple[Column, np.ndarray]]:
        return self._column.stored_rows(self._index[rows])

    def read(self, rows: np.ndarray, out: np.ndarray, targets: np.ndarray | None = None) -> None:
        self._column.read(self._index[rows], out, targets)

    def narrowed(self, needed: Ranges) -> tuple[Column, Ranges]:
        index = self._index[needed.original(np.arange(needed.rows))]
        column, kept = self._column.narrowed(Ranges.covering(index, index + 1))
        return IndexedColumn(column, kept.packed(index)), needed
