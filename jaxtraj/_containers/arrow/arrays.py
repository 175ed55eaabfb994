"""Rows of one column as arrays: numbers, text, or byte strings.

Arrow cannot give one row without unpacking those before it in its row group. So rows are read in
blocks, and the recent ones are kept. Byte strings in Parquet take a shorter way where they can.
"""

import bisect
import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtraj._arrays.array import OPAQUE, Chunk, Chunks, Numbers, as_array, listed, shifted
from jaxtraj._arrays.chunk_cache import ChunkCache
from jaxtraj._arrays.chunked import MAX_UNBACKED_BYTES, ChunkedArray, compact, require_backing
from jaxtraj._arrays.images import BUFFERS, ByteStrings, put_strings
from jaxtraj._base.errors import LEAVE_OUT, FormatError
from jaxtraj._base.lru import LRU_CACHE
from jaxtraj._base.segments import equal_runs
from jaxtraj._base.storable import storable
from jaxtraj._containers.arrow.pages import NULL, StringIndex, unpack_blocks
from jaxtraj._containers.arrow.table import ColumnName, ParquetTable, Schema, open_table, too_short
from jaxtraj._containers.arrow.thrift import UnknownLayout, chunk_ranges
from jaxtraj._containers.arrow.values import Names, arrow, to_numpy
from jaxtraj._io.files import File

BLOCK_BYTES = 64 << 20
# A footer cannot tell the size of byte strings, since a dictionary may repeat a large one.
BLOCK_STRINGS = 256
_RELEASE_BYTES = 8 << 20


class _RowGroups(NamedTuple):
    """What reading needs of a file. `edges` are the first row of each group, and then the end."""

    schema: Schema
    footer: Any
    edges: list[int]


@storable("arrow")
class ArrowArray(ChunkedArray):
    """Numbers or text, from row `start` of a column in the first of `files`.

    A row may be stored flat, or as a list of one where `shape` has a scalar.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    files: tuple[File, ...]
    column: ColumnName
    start: int = 0

    def __post_init__(self) -> None:
        if self.nbytes > MAX_UNBACKED_BYTES:
            require_backing(self.nbytes, self.shape, self.files[0].size)

    def chunks(self, rows: Numbers, cache: ChunkCache | None = None) -> Chunks:
        if cache is not None:
            return OPAQUE
        return _row_groups(self.files[0], self.column, self.start + rows[0], self.start + rows[-1])

    def read_rising(self, rows: np.ndarray, out: np.ndarray, cache: ChunkCache) -> None:
        file, row_shape = self.files[0], self.shape[1:]
        items = math.prod(row_shape)
        size = max(1, BLOCK_BYTES // max(1, items * self.dtype.itemsize))
        layout, done = _layout(file), 0
        for group, within in _by_group(file, layout, listed(compact(rows)), self.start):
            for block, local in _by_block(file, layout, self.column, group, size, within, cache):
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


@storable("arrow_strings")
class ArrowBytes(ChunkedArray, ByteStrings):
    """Byte strings, from row `start` of a column of bytes or of structs with a field `bytes`.

    A chunk is the blocks of a Parquet page in which a string lies. Small ones share them.
    """

    count: int
    file: File
    column: ColumnName
    start: int = 0
    other_files: tuple[File, ...] = ()

    def __post_init__(self) -> None:
        self.shape, self.dtype, self.files = (self.count,), BUFFERS, (self.file, *self.other_files)

    def chunks(self, rows: Numbers, cache: ChunkCache | None = None) -> Chunks:
        file, layout = self.file, _layout(self.file)
        names = _bytes_field(layout.schema, self.column)
        if cache is None:
            return _row_groups(file, names, self.start + rows[0], self.start + rows[-1])
        numbers = layout.schema.numbers.get(names, [])
        if layout.footer is None or len(numbers) != 1:
            return OPAQUE
        source, own = cache.view(file), listed(rows)
        spans: list[list[int]] = []
        for group, within in _by_group(file, layout, own, self.start):
            found = _string_index(file, source, layout, numbers[0], group).spans(source, within)
            if found is None:
                return OPAQUE
            spans += found
        if any(span[0] == NULL for span in spans):
            raise _no_bytes()
        offsets, sizes = [span[0] for span in spans], [span[1] - span[0] for span in spans]
        decode = functools.partial(self.decode, dict(zip(own, spans)))
        return Chunks("rowwise", own, [file] * len(offsets), offsets, sizes, decode)

    def decode(self, spans: dict[int, list[int]], chunk: Chunk, out: np.ndarray) -> None:
        strings = []
        unpacked: dict[tuple[int, int], memoryview] = {}
        try:
            for row, data in zip(chunk.rows, chunk.data):
                begin, end, size, start, stop = spans[row]
                if (begin, end) not in unpacked:
                    unpacked[begin, end] = unpack_blocks(data, size)
                strings.append(unpacked[begin, end][start:stop])
        except UnknownLayout:
            self._read_with_arrow(as_array(chunk.rows), out, chunk.cache)
        else:
            put_strings(strings, out)

    def read_rising(self, rows: np.ndarray, out: np.ndarray, cache: ChunkCache) -> None:
        if self.chunks(rows, cache).kind == "opaque":
            self._read_with_arrow(rows, out, cache)
        else:
            ChunkedArray.read_rising(self, rows, out, cache)

    def _read_with_arrow(self, rows: np.ndarray, out: np.ndarray, cache: ChunkCache) -> None:
        file, layout = self.file, _layout(self.file)
        names = _bytes_field(layout.schema, self.column)
        strings: list[Any] = []
        for group, within in _by_group(file, layout, listed(compact(rows)), self.start):
            for block, local in _by_block(file, layout, names, group, BLOCK_STRINGS, within, cache):
                strings += [block[row].as_py() for row in local.tolist()]
        if any(data is None for data in strings):
            raise _no_bytes()
        put_strings(strings, out)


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


def _layout(file: File) -> _RowGroups:
    def read() -> tuple[_RowGroups, int]:
        with open_table(file) as table:
            footer = table.footer if isinstance(table, ParquetTable) else None
            layout = _RowGroups(
                table.schema, footer, [0, *itertools.accumulate(table.group_rows())]
            )
        return layout, 0 if footer is None else 4 * footer.serialized_size

    file.check()  # What is kept would hide a change.
    return LRU_CACHE.get((_RowGroups, file), read)


def _row_groups(file: File, column: ColumnName, first_row: int, last_row: int) -> Chunks:
    """What to fetch ahead: whole row groups, since only unpacking one tells where its rows lie."""
    layout = _layout(file)
    if layout.footer is None:
        return OPAQUE
    first, last = (bisect.bisect_right(layout.edges, row) for row in (first_row, last_row))
    numbers = layout.schema.numbers.get(column, [])
    ranges = chunk_ranges(file, layout.footer, slice(first - 1, last), numbers)
    starts, sizes = [start for start, _ in ranges], [stop - start for start, stop in ranges]
    return Chunks("opaque", (), [file] * len(ranges), starts, sizes)


def _by_group(
    file: File, layout: _RowGroups, rows: Sequence[int], start: int
) -> Iterator[tuple[int, Sequence[int]]]:
    """Each row group that holds some of the rising `rows`, and those rows, counted within it.

    `rows` count from row `start` of the file.
    """
    if start + rows[-1] >= layout.edges[-1]:
        raise too_short(file)
    begin = 0
    while begin < len(rows):
        group = bisect.bisect_right(layout.edges, start + rows[begin]) - 1
        end = bisect.bisect_left(rows, layout.edges[group + 1] - start, begin)
        yield group, listed(shifted(rows[begin:end], start - layout.edges[group]))
        begin = end


def _string_index(
    file: File, source: File, layout: _RowGroups, column: int, group: int
) -> StringIndex:
    def make() -> tuple[StringIndex, int]:
        index = StringIndex(file, source, layout.footer, group, column)
        return index, index.nbytes

    return LRU_CACHE.get((StringIndex, file, column, group), make)


def _by_block(
    file: File,
    layout: _RowGroups,
    column: ColumnName,
    group: int,
    size: int,
    within: Sequence[int],
    cache: ChunkCache,
) -> Iterator[tuple[Any, np.ndarray]]:
    """Each block that holds some of these rising rows of a group, and those, counted within it."""
    rows, total = as_array(within), layout.edges[group + 1] - layout.edges[group]
    if layout.footer is None:  # An IPC file's column is read whole in any case.
        size = total
    sizes = [min(size, total - first) for first in range(0, total, size)]

    def check_sizes() -> tuple[None, int]:
        with _open_blocks(cache.view(file), layout, column, group, size) as blocks:
            if list(map(len, blocks)) != sizes:
                raise too_short(file)
        return None, 0

    def read(number: int) -> tuple[Any, int]:
        with _open_blocks(cache.view(file), layout, column, group, size) as blocks:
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
    file: File, layout: _RowGroups, column: ColumnName, group: int, size: int
) -> Iterator[Iterator[Any]]:
    with (
        open_table(file, footer=layout.footer) as table,
        contextlib.closing(table.blocks(column, group, size)) as blocks,
    ):
        yield blocks
    if file.size > _RELEASE_BYTES:  # Arrow would keep several row groups for each thread.
        arrow().default_memory_pool().release_unused()
