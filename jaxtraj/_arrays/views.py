"""The arrays that need no file of their own: in memory, joined, or made from another's rows.

A reader may give any of them, and so may an operation on `Episodes`.
"""

import abc
import copy
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.array import (
    OPAQUE,
    TEXT,
    Array,
    Chunk,
    Chunks,
    Decode,
    IndexedArray,
    Numbers,
    StoredForm,
    StoredRows,
    blank,
)
from jaxtraj._arrays.chunk_cache import NO_CACHE, ChunkCache
from jaxtraj._arrays.dtypes import convert
from jaxtraj._base.lazy import cached_property
from jaxtraj._base.memory import available_memory
from jaxtraj._base.segments import Ranges, Segments, adjacent_runs
from jaxtraj._base.storable import storable
from jaxtraj._io.files import File

_COPIED_ROWS = 1 << 14
# A mapped array holds this much of its input at a time, where one chunk has more.
MAX_INPUT_BYTES = 128 << 20


@storable("memory")
class MemoryArray(Array):
    """Values in RAM. One that has an `origin` pickles as that, so workers hold no copy."""

    is_in_memory = True

    values: np.ndarray
    files: tuple[File, ...] = ()
    origin: Array | None = None

    def __post_init__(self) -> None:
        self.values = values = self.values.view(np.ndarray)
        values.setflags(write=False)
        self.shape, self.dtype = values.shape, values.dtype

    def read(
        self,
        rows: np.ndarray,
        out: np.ndarray,
        targets: np.ndarray | None = None,
        cache: ChunkCache = NO_CACHE,
    ) -> None:
        flags = self.values.flags
        if targets is not None and self.is_large:
            begins, ends = adjacent_runs(1, rows, targets)
            runs = np.stack([rows[begins], targets[begins], ends - begins], axis=1)
            for row, target, count in runs.tolist():
                out[target : target + count] = self.values[row : row + count]
        elif targets is not None:
            out[targets] = self.take(rows)
        elif flags.c_contiguous and flags.aligned:
            # The default mode would gather into a temporary and copy that.
            self.values.take(rows, axis=0, out=out, mode="clip")
        else:
            out[...] = self.values[rows]  # `take` would first copy the whole array.

    def view(self, start: int, stop: int) -> np.ndarray:
        return self.values[start:stop]

    def narrowed(self, needed: Ranges) -> tuple[Array, Ranges]:
        if self.origin is not None:
            return self.origin.narrowed(needed)
        if needed.rows == self.rows:
            return self, needed
        return copied(self, needed), needed

    def __reduce__(self) -> tuple[Any, ...]:
        if self.origin is not None:
            return _same, (self.origin,)
        return MemoryArray, (self.values, self.files)


def is_worth_copying(array: Array, rows: int) -> bool:
    """Whether that many rows are better worked out once and kept, than for every batch."""
    is_cheap = array.is_low_dim and array.is_in_memory
    return is_cheap and rows * array.row_bytes <= available_memory() // 8


def copied(array: Array, needed: Ranges) -> MemoryArray:
    """These rows in RAM, read a piece at a time."""
    values = np.empty((needed.rows, *array.row_shape), array.dtype)
    for start in range(0, needed.rows, _COPIED_ROWS):
        piece = values[start : start + _COPIED_ROWS]
        array.read(needed.original(np.arange(start, start + len(piece))), piece)
    return MemoryArray(values)


def _same(array: Array) -> Array:
    return array


class ZeroArray(Array):
    """What a dataset gives for a leaf that it lacks: zeros, or empty text."""

    is_in_memory = True

    def read(
        self,
        rows: np.ndarray,
        out: np.ndarray,
        targets: np.ndarray | None = None,
        cache: ChunkCache = NO_CACHE,
    ) -> None:
        out[... if targets is None else targets] = blank(self.dtype)

    def view(self, start: int, stop: int) -> np.ndarray:
        return self._zeros[start:stop]

    @cached_property
    def _zeros(self) -> np.ndarray:
        """Small rows are real ones, which a join gathers together with its other parts'."""
        real = np.full(() if self.is_large else self.shape, blank(self.dtype), self.dtype)
        return np.broadcast_to(real, self.shape)

    def stored_rows(self, rows: np.ndarray, tags: np.ndarray) -> Iterator[StoredRows]:
        return iter(())

    def __reduce__(self) -> tuple[Any, ...]:
        return ZeroArray, (self.shape, self.dtype)


@storable("repeated")
class RepeatedRow(IndexedArray):
    """The one row of another array, for every step. `load` keeps it once for each episode."""

    index: Numbers = dataclasses.field(init=False)
    count: int

    def __post_init__(self) -> None:
        self.index = np.ndarray((self.count,), np.int64, bytes(8), strides=(0,))
        IndexedArray.__post_init__(self)


@storable("joined", slots=False)
class JoinedArray(Array):
    """Arrays of one row shape and dtype end to end, without a copy. A join of joins is flat."""

    parts: Sequence[Array]

    def __post_init__(self) -> None:
        self.parts = parts = [
            inner
            for part in self.parts
            for inner in (part.parts if type(part) is JoinedArray else [part])
        ]
        files = tuple({file: None for part in parts for file in part.files})
        self._lay_out([part.rows for part in parts], parts[0].row_shape, parts[0].dtype, files)

    def _lay_out(
        self, counts: Any, row_shape: tuple[int, ...], dtype: np.dtype, files: tuple[File, ...]
    ) -> None:
        self._owners = Segments(np.asarray(counts, np.int64))
        self._starts = self._owners.starts
        Array.__init__(self, (self._owners.total, *row_shape), dtype, files)

    @cached_property
    def is_streamed(self) -> bool:  # type: ignore[override]
        return any(part.is_streamed for part in self.parts)

    @property
    def inputs(self) -> Sequence[Array]:
        return self.parts

    def stored_rows(self, rows: np.ndarray, tags: np.ndarray) -> Iterator[StoredRows]:
        for part, local, places in self._by_part(rows):
            yield from part.stored_rows(local, tags[places])

    def read(
        self,
        rows: np.ndarray,
        out: np.ndarray,
        targets: np.ndarray | None = None,
        cache: ChunkCache = NO_CACHE,
    ) -> None:
        if self._as_copy is not None:
            self._as_copy.read(rows, out, targets)
            return
        if self._as_one_array is not None and targets is None:
            memory, origins = self._as_one_array
            addresses = origins.take(self._owners.find(rows)) + rows * memory.itemsize
            out.reshape(-1).view(memory.dtype)[:] = memory[addresses]
            return
        for part, local, own in self._by_part(rows):
            own = own if targets is None else targets[own]
            if own[-1] - own[0] + 1 == len(own):
                part.read(local, out[own[0] : own[-1] + 1], None, cache)
            else:
                part.read(local, out, own, cache)

    def _by_part(self, rows: np.ndarray) -> Iterator[tuple[Array, np.ndarray, np.ndarray]]:
        """Each part that has some of `rows`, its own numbers for them, and their places."""
        order = np.argsort(self._owners.find(rows), kind="stable")
        rows = rows[order]
        for owner, begin, end in self._owners.split(rows):
            yield self.parts[owner], rows[begin:end] - self._starts[owner], order[begin:end]

    @cached_property
    def _as_copy(self) -> MemoryArray | None:
        """For small rows in RAM that `_as_one_array` cannot take, as widened ones: a copy."""
        if self._as_one_array or self.runs_user_code or not is_worth_copying(self, self.rows):
            return None
        values = np.empty(self.shape, self.dtype)
        for part, first in zip(self.parts, self._starts.tolist()):
            part.read(np.arange(part.rows), values[first : first + part.rows])
        return MemoryArray(values)

    @cached_property
    def _as_one_array(self) -> tuple[np.ndarray, np.ndarray] | None:
        """For small rows that are all in RAM: a way to gather them at once, however many parts.

        It is an array with a row at every byte from the lowest part's address to the highest's,
        and for each part, where in it row 0 of the whole would lie. Only the parts' own rows are
        ever touched.
        """
        if self.is_large or self.dtype == TEXT or not self.row_bytes:
            return None
        views = [part.view(0, part.rows) for part in self.parts]
        plain = [view for view in views if view is not None and view.flags.c_contiguous]
        if len(plain) < len(views) or not all(map(len, plain)):
            return None
        addresses = np.array([view.ctypes.data for view in plain], np.int64)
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

    def part(self, start: int, stop: int) -> Array:
        part, first = self._part_with(start, stop)
        return part.part(start - first, stop - first) if part else super().part(start, stop)

    def narrowed(self, needed: Ranges) -> tuple[Array, Ranges]:
        parts, starts, stops = [], [], []
        for part, first in zip(self.parts, self._starts.tolist()):
            own = needed.within(first, first + part.rows)
            if own.rows:
                narrow, kept = part.narrowed(own)
                parts.append(narrow)
                starts.append(kept.starts + first)
                stops.append(kept.stops + first)
        return JoinedArray(parts), Ranges.covering(np.concatenate(starts), np.concatenate(stops))

    def _part_with(self, start: int, stop: int) -> tuple[Any, int]:
        """The part that has all these rows, if one does, and its first row."""
        owner = int(self._owners.search(start))
        part, first = self.parts[owner], int(self._starts[owner])
        return part if stop - first <= part.rows else None, first


class MappedArray(Array):
    """Row n is made from row n of `inner`, by `convert`. It has the same chunks as `inner`."""

    __slots__ = ("inner",)

    def __init__(self, inner: Array, row_shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.inner = inner
        self.shape, self.dtype, self.files = (inner.shape[0], *row_shape), dtype, inner.files

    @abc.abstractmethod
    def convert(self, values: np.ndarray, out: np.ndarray) -> np.ndarray:
        """This array's rows for a fresh array of the other's. It may fill `out` and return that."""

    @property
    def inputs(self) -> Sequence[Array]:
        return [self.inner]

    def stored_rows(self, rows: np.ndarray, tags: np.ndarray) -> Iterator[StoredRows]:
        return self.inner.stored_rows(rows, tags)

    def read(
        self,
        rows: np.ndarray,
        out: np.ndarray,
        targets: np.ndarray | None = None,
        cache: ChunkCache = NO_CACHE,
    ) -> None:
        if not len(rows):
            return
        values = self.inner.take(rows, cache)
        if targets is None:
            self._convert_into(values, out)
        else:
            out[targets] = self.convert(values, np.empty((len(rows), *self.row_shape), self.dtype))

    def chunks(self, rows: Numbers, cache: ChunkCache | None = None) -> Chunks:
        return self.mapped(self.inner.chunks(rows, cache))

    def mapped(self, chunks: Chunks) -> Chunks:
        """This array's chunks for those of `inner`."""
        if chunks.decode is None:
            return OPAQUE if chunks.kind == "plain" else chunks
        return chunks._replace(
            kind="encoded", decode=functools.partial(self._decode, chunks.decode)
        )

    def stored_form(self, rows: range) -> StoredForm:
        return self.inner.stored_form(rows).through(self)

    def narrowed(self, needed: Ranges) -> tuple[Array, Ranges]:
        other = copy.copy(self)
        other.inner, kept = self.inner.narrowed(needed)
        other.shape = other.inner.rows, *self.row_shape
        return other, kept

    def _decode(self, decode: Decode, chunk: Chunk, out: np.ndarray) -> None:
        inner = self.inner
        most = max(1, MAX_INPUT_BYTES // max(1, inner.row_bytes))
        for start in range(0, len(out), most):
            rows = chunk.rows[start : start + most]
            values = np.empty((len(rows), *inner.row_shape), inner.dtype)
            decode(Chunk(chunk.first_row, rows, chunk.data, chunk.offsets, chunk.cache), values)
            self._convert_into(values, out[start : start + most])

    def _convert_into(self, values: np.ndarray, out: np.ndarray) -> None:
        converted = self.convert(values, out)
        if converted is not out:
            out[...] = converted


class CastArray(MappedArray):
    """In another dtype. A value that does not fit is an error."""

    __slots__ = ()

    def __init__(self, inner: Array, dtype: np.dtype) -> None:
        super().__init__(inner, inner.shape[1:], dtype)

    def convert(self, values: np.ndarray, out: np.ndarray) -> np.ndarray:
        convert(values, out)
        return out


class FittedArray(MappedArray):
    """With a dtype that holds more, or with each vector widened with zeros, or cut short."""

    def convert(self, values: np.ndarray, out: np.ndarray) -> np.ndarray:
        if values.shape[1:] >= self.row_shape:
            return values if values.ndim != 2 else values[:, : self.shape[1]]
        out[:, : values.shape[1]] = values
        out[:, values.shape[1] :] = blank(self.dtype)
        return out


def fitted(array: Array, row_shape: tuple[int, ...], dtype: np.dtype) -> Array:
    is_same = (array.row_shape, array.dtype) == (row_shape, dtype)
    return array if is_same else FittedArray(array, row_shape, dtype)


@storable("sliced")
class SlicedArray(MappedArray):
    """Dimensions `start` to `stop` of each vector. A scalar counts as a vector of one."""

    inner: Array
    start: int
    stop: int

    def __post_init__(self) -> None:
        MappedArray.__init__(self, self.inner, (self.stop - self.start,), self.inner.dtype)

    def convert(self, values: np.ndarray, out: np.ndarray) -> np.ndarray:
        return values.reshape(len(values), -1)[:, self.start : self.stop]

    def part(self, start: int, stop: int) -> Array:
        return SlicedArray(self.inner.part(start, stop), self.start, self.stop)


@storable("reordered")
class ReorderedArray(MappedArray):
    """Dimension n is the other array's `order[n]`. Any further ones are padding, and stay."""

    inner: Array
    order: Sequence[int]

    def __post_init__(self) -> None:
        MappedArray.__init__(self, self.inner, self.inner.row_shape, self.inner.dtype)
        self.order = [*self.order, *range(len(self.order), self.shape[1])]

    def convert(self, values: np.ndarray, out: np.ndarray) -> np.ndarray:
        return values[:, self.order]

    def part(self, start: int, stop: int) -> Array:
        return ReorderedArray(self.inner.part(start, stop), self.order)
