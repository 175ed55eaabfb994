"""Rows of one column as stored arrays: numbers, text, or byte strings.

Arrow cannot give one row without unpacking those before it in its row group. So rows are read in
blocks, and the recent ones are kept. Byte strings in Parquet take a shorter way where they can.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtraj._arrays.encoded import ByteStrings
from jaxtraj._arrays.stored import MAX_UNBACKED_BYTES, StoredArray, require_backing
from jaxtraj._base.errors import FormatError
from jaxtraj._base.lru import LRU_CACHE
from jaxtraj._base.segments import equal_runs
from jaxtraj._containers.arrow.chunks import chunk_spans
from jaxtraj._containers.arrow.string_index import StringIndex
from jaxtraj._containers.arrow.table import ColumnName, ParquetTable, Schema, open_table, too_short
from jaxtraj._containers.arrow.values import LEAVE_OUT, Names, arrow, to_numpy
from jaxtraj._io.files import File
from jaxtraj._io.held import Span

BLOCK_BYTES = 64 << 20
# A footer cannot tell the size of byte strings, since a dictionary may repeat a large one.
BLOCK_STRINGS = 256
_RELEASE_BYTES = 8 << 20


class _Layout(NamedTuple):
    """What reading needs of a file. `edges` are the first row of each group, and then the end."""

    schema: Schema
    footer: Any
    edges: np.ndarray


class ArrowArray(StoredArray):
    """Numbers or text, from row `start` of a column in the first of `files`.

    A row may be stored flat, or as a list of one where `shape` has a scalar.
    """

    __slots__ = ("_column", "_start")

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype,
        files: tuple[File, ...],
        column: ColumnName,
        start: int = 0,
    ) -> None:
        super().__init__(shape, dtype, files)
        self._column = column
        self._start = start
        if (nbytes := math.prod(shape) * dtype.itemsize) > MAX_UNBACKED_BYTES:
            require_backing(nbytes, shape, files[0].size)

    def arguments(self) -> tuple[Any, ...]:
        return self.shape, self.dtype, self.files, self._column, self._start

    def byte_spans(self, start: int, stop: int) -> Sequence[Span]:
        return _byte_spans(self.files[0], self._column, self._start + start, self._start + stop)

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        file, row_shape = self.files[0], self.shape[1:]
        items = math.prod(row_shape)
        size = max(1, BLOCK_BYTES // max(1, items * self.dtype.itemsize))
        layout, done = _layout(file), 0
        for group, within in _by_group(file, layout, rows + self._start):
            for block, local in _by_block(file, layout, self._column, group, size, within):
                first, last = int(local[0]), int(local[-1])
                values = to_numpy(block.slice(first, last - first + 1))
                found = values.shape[1:]
                if values.dtype != self.dtype or found not in (
                    row_shape,
                    (*row_shape, 1),
                    (items,),
                ):
                    raise FormatError(
                        f"{file.path} holds {values.dtype} of shape {found}, where {self.dtype} "
                        f"of shape {row_shape} was expected. {LEAVE_OUT}"
                    )
                target = out[done : done + len(local)].reshape(len(local), *found)
                values.take(local - first, axis=0, out=target, mode="clip")
                done += len(local)


class ArrowBytes(ByteStrings):
    """Byte strings, from row `start` of a column of bytes or of structs with a field `bytes`."""

    __slots__ = ("_column", "_start")

    def __init__(self, rows: int, file: File, column: ColumnName, start: int = 0) -> None:
        super().__init__((rows,), (file,))
        self._column = column
        self._start = start

    def arguments(self) -> tuple[Any, ...]:
        return self.shape[0], self.files[0], self._column, self._start

    def byte_spans(self, start: int, stop: int) -> Sequence[Span]:
        names = _bytes_field(_layout(self.files[0]).schema, self._column)
        return _byte_spans(self.files[0], names, self._start + start, self._start + stop)

    def fetch(self, rows: np.ndarray) -> Sequence[Any]:
        file = self.files[0]
        layout = _layout(file)
        names = _bytes_field(layout.schema, self._column)
        strings: list[Any] = []
        for group, within in _by_group(file, layout, rows + self._start):
            if (found := _by_index(file, layout, names, group, within)) is not None:
                strings += found
                continue
            for block, local in _by_block(file, layout, names, group, BLOCK_STRINGS, within):
                strings += [block[row].as_py() for row in local.tolist()]
        if any(data is None for data in strings):
            raise _no_bytes()
        return strings


def _bytes_field(schema: Schema, column: ColumnName) -> Names:
    names = (column,) if isinstance(column, str) else tuple(column)
    field = schema.fields.get(names) or schema.fields.get((*names, "bytes"))
    if field is None or not field.is_bytes:
        raise _no_bytes()
    return field.names


def _no_bytes() -> FormatError:
    return FormatError(
        "a row holds no image, or only its path. Save the dataset with its images embedded, or "
        "leave the key out with `exclude`."
    )


def _layout(file: File) -> _Layout:
    def read() -> tuple[_Layout, int]:
        with open_table(file) as table:
            footer = table.footer if isinstance(table, ParquetTable) else None
            layout = _Layout(table.schema, footer, np.cumsum([0, *table.group_rows()]))
        return layout, 0 if footer is None else 4 * footer.serialized_size

    file.check()  # What is kept would hide a change.
    return LRU_CACHE.get((_Layout, file), read)


def _byte_spans(file: File, column: ColumnName, start: int, stop: int) -> list[Span]:
    """Whole row groups, since only unpacking one tells where its rows lie."""
    layout = _layout(file)
    if layout.footer is None:
        return []
    first, last = layout.edges.searchsorted([start, stop - 1], side="right").tolist()
    numbers = layout.schema.numbers.get(column, [])
    return chunk_spans(file, layout.footer, slice(first - 1, last), numbers)


def _by_group(file: File, layout: _Layout, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each row group that holds some of the rising `rows`, and those rows, counted within it."""
    if rows[-1] >= layout.edges[-1]:
        raise too_short(file)
    groups = layout.edges.searchsorted(rows, side="right") - 1
    for group, begin, end in equal_runs(groups):
        yield group, rows[begin:end] - layout.edges[group]


def _by_index(
    file: File, layout: _Layout, names: Names, group: int, rows: np.ndarray
) -> list[Any] | None:
    """Byte strings of a row group, each by a read of its own; `None` if only Arrow can."""
    numbers = layout.schema.numbers.get(names, [])
    if layout.footer is None or len(numbers) != 1:
        return None
    column = numbers[0]

    def make() -> tuple[StringIndex, int]:
        index = StringIndex(file, layout.footer, group, column)
        return index, index.nbytes

    return LRU_CACHE.get((StringIndex, file, column, group), make).fetch(rows)


def _by_block(
    file: File, layout: _Layout, column: ColumnName, group: int, size: int, rows: np.ndarray
) -> Iterator[tuple[Any, np.ndarray]]:
    """Each block of a group that holds some of the rising `rows`, and those, counted within it."""
    total = int(layout.edges[group + 1] - layout.edges[group])
    if layout.footer is None:  # An IPC file's column is read whole in any case.
        size = total
    sizes = [min(size, total - first) for first in range(0, total, size)]

    def check_sizes() -> tuple[None, int]:
        with _open_blocks(file, layout, column, group, size) as blocks:
            if list(map(len, blocks)) != sizes:
                raise too_short(file)
        return None, 0

    def read(number: int) -> tuple[Any, int]:
        with _open_blocks(file, layout, column, group, size) as blocks:
            block = next(itertools.islice(blocks, number, None), None)
        if block is None or len(block) != sizes[number]:
            raise too_short(file)
        # A view into an IPC file keeps all that was read with it.
        return block, file.size if layout.footer is None else block.get_total_buffer_size()

    # Arrow passes over a page whose header is damaged, which moves all later rows. Only the
    # group's last block shows it.
    if len(sizes) > 1:
        LRU_CACHE.get((file, column, group), check_sizes)
    for number, begin, end in equal_runs(rows // size):
        block = LRU_CACHE.get((file, column, group, size, number), functools.partial(read, number))
        yield block, rows[begin:end] - number * size


@contextlib.contextmanager
def _open_blocks(
    file: File, layout: _Layout, column: ColumnName, group: int, size: int
) -> Iterator[Iterator[Any]]:
    with (
        open_table(file, footer=layout.footer) as table,
        contextlib.closing(table.blocks(column, group, size)) as blocks,
    ):
        yield blocks
    if file.size > _RELEASE_BYTES:  # Arrow would keep several row groups for each thread.
        arrow().default_memory_pool().release_unused()
