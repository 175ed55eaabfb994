"""Parquet's own metadata: where column chunks lie, and the headers of their pages.

A column chunk is one column's part of one row group.

pyarrow does not give page headers, and its accessor for a column chunk aborts the process if the
footer is damaged. Both are structs in Thrift's compact protocol. The numbers that index them here
are those of their fields in the format's `parquet.thrift`.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtraj._base.lru import LRU_CACHE
from jaxtraj._base.varint import read_varint
from jaxtraj._io.files import File, Handle
from jaxtraj._io.ranges import join_spans
from jaxtraj._io.remote.files import AHEAD_BYTES

DATA_PAGE, DICTIONARY_PAGE, DATA_PAGE_V2 = 0, 2, 3
PLAIN, PLAIN_DICTIONARY, RLE, RLE_DICTIONARY = 0, 2, 3, 8
UNCOMPRESSED, SNAPPY = 0, 1

# `levels` is the number of definition levels that its statistics count, or 0 if it has none.
CHUNK = np.dtype([(name, np.int64) for name in ("begin", "end", "codec", "values", "levels")])

_MAX_FOOTER_BYTES = 16 << 20
_MAX_HEADER_BYTES = 16 << 10  # Writers leave out statistics of over 4 KiB.
_MAX_DEPTH = 16
_TRUE, _FALSE, _BYTE, _INTEGERS, _DOUBLE, _BINARY, _LIST, _STRUCT = 1, 2, 3, (4, 5, 6), 7, 8, 9, 12
# What a struct raises that ends early, lacks a field, or has one of another type.
_MALFORMED = (LookupError, TypeError, AttributeError, ValueError, OverflowError)


class UnknownLayout(Exception):
    """The file is not laid out in a known way, or is damaged. Arrow then has the last word."""


def expect(condition: object) -> None:
    if not condition:
        raise UnknownLayout


class Page(NamedTuple):
    """What a page's header says.

    Attributes:
        begin: Where the bytes after the header lie in the file, up to `end`.
        size: Of those bytes, once unpacked.
        values: Their number, with the nulls.
        level_bytes: In a version 2 page, the size of the levels, which come first and unpacked.
    """

    kind: int
    begin: int
    end: int
    size: int
    values: int
    encoding: int
    is_packed: bool
    level_bytes: int
    checksum: int | None


def read_chunks(file: File, footer_bytes: int) -> np.ndarray:
    """A `CHUNK` for each row group and stored column. It has no bytes if another file holds it."""
    expect(footer_bytes <= min(_MAX_FOOTER_BYTES, file.size - 8))
    data = bytes(file.read(file.size - 8 - footer_bytes, footer_bytes + 4))
    expect(int.from_bytes(data[-4:], "little") == footer_bytes)
    try:
        groups = _struct(data, 0)[0][4]
        return np.array([[_chunk(column) for column in group[1]] for group in groups], CHUNK)
    except _MALFORMED as error:
        raise UnknownLayout from error


def _chunk(column: dict[int, Any]) -> tuple[int, ...]:
    about = column[3]
    begin = about[11] if 0 < about.get(11, 0) < about[9] else about[9]  # A dictionary comes first.
    end = begin if column.get(1) else begin + about[7]
    return begin, end, about[4], about[5], len(about.get(16, {}).get(3, ()))


def read_pages(handle: Handle, begin: int, end: int, is_packed: bool) -> Iterator[Page]:
    """The headers of the pages that lie end to end between two offsets."""
    while begin < end:
        data = bytearray(min(_MAX_HEADER_BYTES, end - begin))
        handle.read_into(memoryview(data), begin)
        try:
            header, header_bytes = _struct(data, 0)
            page = _page(header, begin + header_bytes, is_packed)
        except _MALFORMED as error:
            raise UnknownLayout from error
        expect(page.values >= 0 and 0 <= page.level_bytes <= page.end - page.begin)
        expect(page.end <= end and (page.is_packed or page.size == page.end - page.begin))
        yield page
        begin = page.end


def _page(header: dict[int, Any], begin: int, is_packed: bool) -> Page:
    kind, level_bytes = header[1], 0
    if kind == DATA_PAGE:
        values, encoding = header[5][1], header[5][2]
        expect(header[5][3] == RLE)
    elif kind == DICTIONARY_PAGE:
        values, encoding = header[7][1], header[7][2]
    else:
        expect(kind == DATA_PAGE_V2 and header[8][6] == 0)
        values, encoding, level_bytes = header[8][1], header[8][4], header[8][5]
        is_packed = is_packed and header[8].get(7, True) and level_bytes < header[3]
    checksum = header[4] & 0xFFFFFFFF if 4 in header else None
    size, end = header[2], begin + header[3]
    expect(type(size) is type(values) is type(level_bytes) is int)
    return Page(kind, begin, end, size, values, encoding, is_packed, level_bytes, checksum)


def _struct(data: bytes | bytearray, at: int, depth: int = 0) -> tuple[dict[int, Any], int]:
    """Its fields by number, and where it ends."""
    expect(depth < _MAX_DEPTH)
    fields: dict[int, Any] = {}
    number = 0
    while byte := data[at]:
        at, kind = at + 1, byte & 15
        if byte >> 4:
            number += byte >> 4
        else:
            number, at = _value(data, at, _INTEGERS[0], depth)
        if kind in (_TRUE, _FALSE):
            fields[number] = kind == _TRUE
        else:
            fields[number], at = _value(data, at, kind, depth)
    return fields, at + 1


def _value(data: bytes | bytearray, at: int, kind: int, depth: int) -> tuple[Any, int]:
    if kind in _INTEGERS:
        value, at = (data[at], at + 1) if data[at] < 128 else read_varint(data, at)
        return (value >> 1) ^ -(value & 1), at
    if kind == _STRUCT:
        return _struct(data, at, depth + 1)
    if kind == _BINARY:
        size, at = read_varint(data, at)
        return data[at : at + size], at + size
    if kind in (_BYTE, _DOUBLE):  # No field that matters here.
        return None, at + (1 if kind == _BYTE else 8)
    expect(kind == _LIST and depth < _MAX_DEPTH)
    count, kind, at = data[at] >> 4, data[at] & 15, at + 1
    if count == 15:
        count, at = read_varint(data, at)
    expect(count <= len(data) - at)
    items = []
    for _ in range(count):
        item, at = _value(data, at, kind, depth + 1)
        items.append(item)
    return items, at


def column_chunks(file: File, footer: Any) -> np.ndarray:
    """`read_chunks`, kept for a while; empty if the footer is not understood."""

    def read() -> tuple[np.ndarray, int]:
        try:
            chunks = read_chunks(file, footer.serialized_size)
        except UnknownLayout:
            chunks = np.empty(0, CHUNK)
        return chunks, chunks.nbytes

    return LRU_CACHE.get((column_chunks, file), read)


def chunk_ranges(
    file: File, footer: Any, groups: slice, columns: Sequence[int]
) -> list[tuple[int, int]]:
    """The starts and stops of these chunks, close ones joined. None that a damaged footer gives."""
    chunks = column_chunks(file, footer)
    if chunks.shape != (footer.num_row_groups, footer.num_columns):
        return []
    own = chunks[groups, list(columns)].ravel()
    own = own[(own["begin"] > 0) & (own["begin"] < own["end"]) & (own["end"] <= file.size)]
    return join_spans(file, own["begin"], own["end"], AHEAD_BYTES)
