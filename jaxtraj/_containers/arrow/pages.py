"""The way to one byte string of a Parquet column, without unpacking the others.

Parquet compresses a page as a whole, and a page of images may hold a hundred megabytes. But
Snappy's compressors work on 64 KiB of input at a time and never refer back to an earlier block.
The format does not mark those blocks, so `PageReader` finds them by adding up the lengths in the
stream's tags. Any run of whole blocks is then a Snappy stream of its own. Nothing rests on that
habit: the codec refuses a block that does refer back.
"""

import bisect
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import deflate
import numpy as np

from jaxtraj._base.varint import read_varint
from jaxtraj._containers.arrow import thrift
from jaxtraj._containers.arrow.thrift import Page, UnknownLayout, column_chunks, expect
from jaxtraj._containers.arrow.values import arrow
from jaxtraj._io.buffered import BufferedReader
from jaxtraj._io.files import File, Handle

_BLOCK_BYTES = 64 << 10
_MAX_PACKED_BLOCK_BYTES = 80 << 10  # Snappy adds a sixth at worst.
_READ_BYTES = 2 << 20

# Of a column chunk or its dictionary. An index then takes 80 MiB at most.
MAX_STRINGS = 1 << 20
_SPAN_NUMBERS = 5
_PAGE_BYTES = 400
NULL = -1


def _expect_varint(data: Any, at: int) -> tuple[int, int]:
    try:
        return read_varint(data, at)
    except (IndexError, OverflowError) as error:
        raise UnknownLayout from error


def run_length_values(data: bytes, bits: int, count: int) -> np.ndarray:
    """`count` levels or dictionary indices, from their repeated and bit-packed runs."""
    expect(bits < 32)
    values, at, done = np.empty(count, np.int64), 0, 0
    while done < count:
        header, at = _expect_varint(data, at)
        length = header >> 1
        expect(0 < length < 1 << 28)
        if header & 1:  # In groups of eight.
            taken, size = min(8 * length, count - done), length * bits
            expect(at + size <= len(data))
            packed = np.frombuffer(data[at : at + size], np.uint8)
            digits = np.unpackbits(packed, count=taken * bits, bitorder="little")
            values[done : done + taken] = digits.reshape(taken, bits) @ (1 << np.arange(bits))
        else:
            taken, size = min(length, count - done), (bits + 7) // 8
            expect(at + size <= len(data))
            values[done : done + taken] = int.from_bytes(data[at : at + size], "little")
        at, done = at + size, done + taken
    expect(at == len(data))
    return values


class PageReader:
    """Goes once through a page's unpacked bytes, in bounded memory, and notes where blocks lie.

    Attributes:
        position: In the unpacked bytes, which begin after the `levels` of a version 2 page.
        size: Of the unpacked bytes.
    """

    def __init__(self, handle: Handle, page: Page) -> None:
        self._page = page
        self._reader = BufferedReader(handle.read, page.end, _READ_BYTES)
        if page.checksum is not None:
            checksum = 0
            for offset in range(page.begin, page.end, _READ_BYTES):
                checksum = deflate.crc32(self._stored(offset, _READ_BYTES), checksum)
            expect(checksum == page.checksum)
        expect(page.level_bytes <= _READ_BYTES)
        self.levels = bytes(self._stored(page.begin, page.level_bytes))
        self.position, self.size = 0, page.size - page.level_bytes
        begin = page.begin + page.level_bytes
        if page.is_packed:
            size, length = _expect_varint(self._stored(begin, 5), 0)
            expect(size == self.size)
            begin += length
        # Where each block so far begins, and the last one ends: in the file, and unpacked.
        self._offsets, self._positions = [begin], [0]
        self._block: Any = b""

    def read(self, count: int) -> bytes:
        stop, parts = self.position + count, []
        expect(stop <= self.size)
        while self.position < stop:
            while self.position >= self._positions[-1]:
                self._next_block()
            first = self.position - self._positions[-2]
            parts.append(bytes(self._block[first : first + stop - self.position]))
            self.position += len(parts[-1])
        return b"".join(parts)

    def spans(self, count: int) -> np.ndarray:
        """Where each of `count` plain byte strings lies. They must end the page.

        A span is the two file offsets between which its blocks lie, their unpacked size (0 if they
        are not packed), and the two positions in them between which the string lies.
        """
        expect(4 * count <= self.size - self.position)
        edges = np.empty((count, 2), np.int64)
        for edge in edges:
            length = int.from_bytes(self.read(4), "little")
            edge[:] = self.position, self.position + length
            self.position += length
        expect(self.position == self.size)
        starts, stops = edges.T
        if not self._page.is_packed:
            offset, zeros = self._offsets[0], np.zeros_like(starts)
            return np.stack([offset + starts, offset + stops, zeros, zeros, stops - starts], 1)
        while self._positions[-1] < self.size:
            self._next_block()
        expect(self._positions[-1] == self.size and self._offsets[-1] == self._page.end)
        offsets, positions = np.array(self._offsets), np.array(self._positions)
        first, last = positions.searchsorted(starts, "right") - 1, positions.searchsorted(stops)
        base = positions[first]
        columns = offsets[first], offsets[last], positions[last] - base, starts - base, stops - base
        return np.stack(columns, 1)

    def _next_block(self) -> None:
        self._block = b""  # It may be a view of all that was read ahead.
        data = self._stored(self._offsets[-1], _MAX_PACKED_BLOCK_BYTES)
        expect(data)
        if self._page.is_packed:
            stored, size = _measure_block(data)
            self._block = _unpack(_snappy_header(size) + data[:stored], size)
        else:
            self._block, stored, size = data, len(data), len(data)
        self._offsets.append(self._offsets[-1] + stored)
        self._positions.append(self._positions[-1] + size)

    def _stored(self, offset: int, count: int) -> memoryview:
        """Bytes of the file, or fewer at the page's end."""
        return self._reader.read(offset, max(0, min(count, self._page.end - offset)))


def unpack_blocks(data: memoryview, size: int) -> memoryview:
    """The contents of a span's blocks, from their bytes in the file."""
    return memoryview(_unpack(b"".join([_snappy_header(size), data]), size)) if size else data


def _measure_block(data: memoryview) -> tuple[int, int]:
    """The packed and unpacked size of the Snappy elements that make up the next block."""
    at = size = 0
    end = len(data)
    while size < _BLOCK_BYTES and at < end:
        tag = data[at]
        kind, length = tag & 3, (tag >> 2) + 1
        if kind == 0:  # A literal. A long one has its length in the next one to four bytes.
            if length > 60:
                extra = length - 60
                length = int.from_bytes(data[at + 1 : at + 1 + extra], "little") + 1
                at += extra
            at += 1 + length
        elif kind == 1:  # A copy, with an offset of one, two or four more bytes.
            length = (tag >> 2 & 7) + 4
            at += 2
        else:
            at += 3 if kind == 2 else 5
        size += length
    expect(at <= end)
    return at, size


def _snappy_header(size: int) -> bytes:
    header = bytearray()
    while size > 127:
        header.append(size & 127 | 128)
        size >>= 7
    return bytes(header) + bytes([size])


def _unpack(stream: Any, size: int) -> bytes:
    codec = _snappy()
    try:
        return codec.decompress(stream, size, asbytes=True)
    except (OSError, ValueError) as error:  # Arrow's own, about bytes that are already in memory.
        raise UnknownLayout from error


@functools.cache
def _snappy() -> Any:
    return arrow().Codec("snappy")


class StringIndex:
    """Where each row of one column chunk lies, in 40 to 80 bytes a row.

    At first only the pages' headers are read. A page is gone through when one of its rows is first
    wanted; from then on a row costs one read, of its own bytes and 64 KiB more on average.
    Threads share an index without a lock: two that index the same page write the same numbers.

    Args:
        source: What to read `file` through, which may be a view of it.
        footer: Arrow's `FileMetaData`.
        column: The number of the column, among those that the file stores.
    """

    def __init__(self, file: File, source: File, footer: Any, group: int, column: int) -> None:
        self._file = file
        self._pages: list[Page] = []
        self._dictionary: Page | None = None
        self._dictionary_spans: np.ndarray | None = None
        self.is_usable = True
        try:
            self._list_pages(source, footer, group, column)
        except UnknownLayout:
            self._pages, self._dictionary, self.is_usable = [], None, False
        self._edges = [0, *itertools.accumulate(page.values for page in self._pages)]
        self._spans = np.empty((self._edges[-1], _SPAN_NUMBERS), np.int64)
        self._is_indexed = [False] * len(self._pages)

    @property
    def nbytes(self) -> int:
        """Once every page is indexed."""
        strings = self._edges[-1] + (self._dictionary.values if self._dictionary else 0)
        return strings * _SPAN_NUMBERS * 8 + len(self._pages) * _PAGE_BYTES

    def spans(self, source: File, rows: Sequence[int]) -> list[list[int]] | None:
        """Each row's, as `PageReader.spans` gives them. `None` if Arrow has to read this chunk."""
        if not self.is_usable:
            return None
        spans = []
        for row in rows:
            number = bisect.bisect_right(self._edges, row) - 1
            if not self._is_indexed[number]:
                try:
                    with source.open() as handle:
                        found = self._page_spans(handle, self._pages[number])
                except UnknownLayout:
                    self.is_usable = False
                    return None
                self._spans[self._edges[number] : self._edges[number + 1]] = found
                self._is_indexed[number] = True
            spans.append(self._spans[row].tolist())
        return spans

    def _list_pages(self, source: File, footer: Any, group: int, column: int) -> None:
        rows, schema = footer.row_group(group).num_rows, footer.schema.column(column)
        expect(schema.physical_type == "BYTE_ARRAY" and schema.max_repetition_level == 0)
        self._defined: int = schema.max_definition_level
        chunks = column_chunks(self._file, footer)
        expect(chunks.shape == (footer.num_row_groups, footer.num_columns))
        begin, end, codec, values, levels = chunks[group, column].item()
        expect(0 < begin < end <= self._file.size and values == rows <= MAX_STRINGS)
        expect(codec in (thrift.SNAPPY, thrift.UNCOMPRESSED) and levels in (0, self._defined + 1))
        with source.open() as handle:
            found = thrift.read_pages(handle, begin, end, codec == thrift.SNAPPY)
            self._pages = list(itertools.islice(found, rows + 1))
        if self._pages[0].kind == thrift.DICTIONARY_PAGE:
            self._dictionary = dictionary = self._pages.pop(0)
            expect(dictionary.encoding in (thrift.PLAIN, thrift.PLAIN_DICTIONARY))
            expect(dictionary.values <= MAX_STRINGS)
        expect(all(page.kind != thrift.DICTIONARY_PAGE for page in self._pages))
        expect(sum(page.values for page in self._pages) == rows)

    def _page_spans(self, handle: Handle, page: Page) -> np.ndarray:
        reader = PageReader(handle, page)
        is_present = self._present(reader, page)
        count = int(is_present.sum())
        spans = np.full((page.values, _SPAN_NUMBERS), NULL)
        if page.encoding == thrift.PLAIN:
            spans[is_present] = reader.spans(count)
        elif count:
            expect(page.encoding in (thrift.PLAIN_DICTIONARY, thrift.RLE_DICTIONARY))
            expect(reader.size <= 16 * MAX_STRINGS)
            bits, runs = reader.read(1)[0], reader.read(reader.size - reader.position)
            numbers = run_length_values(runs, bits, count)
            dictionary = self._read_dictionary(handle)
            expect(numbers.max() < len(dictionary))
            spans[is_present] = dictionary[numbers]
        return spans

    def _present(self, reader: PageReader, page: Page) -> np.ndarray:
        """Which rows are not null: those whose definition level is the highest."""
        if not self._defined:
            return np.ones(page.values, bool)
        runs = reader.levels
        if page.kind == thrift.DATA_PAGE:
            size = int.from_bytes(reader.read(4), "little")
            expect(size <= 16 * MAX_STRINGS)
            runs = reader.read(size)
        levels = run_length_values(runs, self._defined.bit_length(), page.values)
        expect(levels.max(initial=0) <= self._defined)
        return levels == self._defined

    def _read_dictionary(self, handle: Handle) -> np.ndarray:
        if self._dictionary is None:
            raise UnknownLayout
        if self._dictionary_spans is None:
            reader = PageReader(handle, self._dictionary)
            self._dictionary_spans = reader.spans(self._dictionary.values)
        return self._dictionary_spans
