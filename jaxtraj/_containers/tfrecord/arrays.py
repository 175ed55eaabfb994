"""A list of one record as an array.

No value is given from a record whose checksum is not verified, with one exception. A caller that
must not read all the large strings just to get the small lists passes `is_checked=False`.
"""

import abc
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.array import (
    OPAQUE,
    Array,
    Chunk,
    ChunkKind,
    Chunks,
    Numbers,
    StoredForm,
    listed,
)
from jaxtraj._arrays.chunk_cache import NO_CACHE, ChunkCache
from jaxtraj._arrays.chunked import ChunkedArray, fetch
from jaxtraj._arrays.images import BUFFERS, ByteStrings, put_strings
from jaxtraj._base.errors import FormatError
from jaxtraj._base.lru import LRU_CACHE
from jaxtraj._base.storable import storable
from jaxtraj._containers.tfrecord.features import Feature
from jaxtraj._containers.tfrecord.records import PIECE_BYTES, Record
from jaxtraj._containers.tfrecord.wire import FLOATS, STRINGS, Wire, string_in
from jaxtraj._io.files import File


def list_array(
    record: Record, feature: Feature, files: tuple[File, ...], is_checked: bool
) -> Array:
    """The values of a list of anything but images, which are a `StringList`."""
    if feature.kind == STRINGS:
        return DecodedStrings(record, feature, files, is_checked)
    return NumberList(record, feature, files, is_checked)


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class _FeatureList(ChunkedArray):
    record: Record
    feature: Feature
    files: tuple[File, ...]
    is_checked: bool

    def __post_init__(self) -> None:
        shape = (self.record.rows, *self.feature.shape)
        Array.__init__(self, shape, self.feature.dtype, self.files)

    def stored_form(self, rows: range) -> StoredForm:
        """The record, and the second of `files`, which describes its features."""
        file, start, stop, _ = self.record.byte_range()
        described = [(own, 0, own.size) for own in self.files[1:2]]
        return StoredForm((self.feature.number, rows), [(file, start, stop), *described])

    def _whole_record(self) -> Chunks:
        """What to fetch ahead, since one checksum covers all its lists."""
        file, start, stop, check = self.record.byte_range()
        return Chunks("opaque", (), [file], [start], [stop - start], check=check)

    def _verify(self, cache: ChunkCache) -> None:
        if self.is_checked:
            self.record.verify(cache)

    def _between(
        self, edges: np.ndarray, numbers: Sequence[int]
    ) -> tuple[list[File], list[int], list[int]]:
        """For each number, the file, offset and size of the bytes from that edge to the next."""
        record = self.record
        starts = [edges.item(number) for number in numbers]
        sizes = [edges.item(number + 1) - start for number, start in zip(numbers, starts)]
        return [record.file] * len(starts), [record.start + start for start in starts], sizes


class _ListOfStrings(_FeatureList):
    """Large strings are found by the record's index. Small ones mostly are all read at once."""

    __slots__ = ()

    def chunks(self, rows: Numbers, cache: ChunkCache | None = None) -> Chunks:
        if cache is None:
            return self._whole_record()
        if self._is_read_at_once(rows):
            return OPAQUE
        first_rows = numbers = listed(rows)
        count = self.feature.per_row
        if count != 1:
            numbers = [row * count + n for row in first_rows for n in range(count)]
        ranges = self._between(self._edges(cache), numbers)
        kind: ChunkKind = "rowwise" if len(self.shape) == 1 else "encoded"
        return Chunks(kind, first_rows, *ranges, self.decode)

    def decode(self, chunk: Chunk, out: np.ndarray) -> None:
        self._fill(list(map(string_in, chunk.data)), out)

    def read_rising(self, rows: np.ndarray, out: np.ndarray, cache: ChunkCache) -> None:
        if not self._is_read_at_once(rows):
            super().read_rising(rows, out, cache)
            return
        self._verify(cache)
        with self.record.open(cache=cache) as opened:
            strings = self.feature.strings(opened.data(self.feature, len(rows)), len(rows))
        self._fill(strings, out)

    def prepare(self) -> None:
        self._edges(NO_CACHE)

    @abc.abstractmethod
    def _fill(self, strings: Sequence[Any], out: np.ndarray) -> None: ...

    def _is_read_at_once(self, rows: Numbers) -> bool:
        return len(rows) == self.shape[0] and not self.feature.is_large

    def _edges(self, cache: ChunkCache) -> np.ndarray:
        """The start of the list, and the end of each string."""
        record, feature = self.record, self.feature
        if feature.is_large:
            edges = record.string_edges(feature, cache)
        else:
            edges = LRU_CACHE.get((record, feature.number), lambda: self._find_edges(cache))
        feature.require_count(len(edges) - 1, self.shape[0])
        return edges

    def _find_edges(self, cache: ChunkCache) -> tuple[np.ndarray, int]:
        self._verify(cache)
        record, feature, rows = self.record, self.feature, self.shape[0]
        with record.open(cache=cache) as opened:
            wire = Wire.of(opened.data(feature, rows))
            spans = itertools.islice(wire.strings(0, wire.size), rows * feature.per_row + 1)
            edges = np.array([0, *(stop for _, stop in spans)], np.uint32)
        return edges + record.span(feature)[1], edges.nbytes


@storable("tfrecord_strings")
class StringList(_ListOfStrings, ByteStrings):
    """The strings as they are stored."""

    def __post_init__(self) -> None:
        self.shape, self.dtype = (self.record.rows, *self.feature.outer), BUFFERS

    @property
    def knows_chunks(self) -> bool:
        return self.record.index is not None and self.feature.is_large and len(self.shape) == 1

    def _fill(self, strings: Sequence[Any], out: np.ndarray) -> None:
        put_strings(strings, out)


@storable("tfrecord_values")
class DecodedStrings(_ListOfStrings):
    """Text, and tensors that are stored as their bytes."""

    def _fill(self, strings: Sequence[Any], out: np.ndarray) -> None:
        self.feature.decode_strings(strings, out)


@storable("tfrecord_numbers")
class NumberList(_FeatureList):
    """A list of float32 or of varints, all rows end to end. Packed floats are plain rows."""

    varint_edges: np.ndarray | None = None

    @property
    def knows_chunks(self) -> bool:
        _, _, stop, packed = self.record.span(self.feature)
        is_plain = self.dtype == "<f4" and stop - packed == self.shape[0] * self.feature.row_bytes
        return bool(is_plain and packed) and (self.record.is_verified or not self.is_checked)

    def chunks(self, rows: Numbers, cache: ChunkCache | None = None) -> Chunks:
        if cache is None:
            return self._whole_record()
        if not self.knows_chunks:
            return OPAQUE
        record = self.record
        return Chunks("plain", [0], [record.file], [record.start + record.span(self.feature)[3]])

    def read_rising(self, rows: np.ndarray, out: np.ndarray, cache: ChunkCache) -> None:
        self._verify(cache)
        record, feature, file = self.record, self.feature, cache.view(self.record.file)
        _, _, stop, packed = record.span(feature)
        if not (packed and out.size):
            with record.open(cache=cache) as opened:
                out[...] = opened.values(feature, self.shape[0])[rows]
            return
        try:
            if len(rows) == self.shape[0]:
                data: Any = file.read(record.start + packed, stop - packed)
            elif rows[-1] - rows[0] < len(rows):
                start, stop = self._edges(file)[[rows[0], rows[-1] + 1]].tolist()
                data = file.read(record.start + start, stop - start)
            else:
                data = b"".join(fetch(*self._between(self._edges(file), rows.tolist()), cache))
            feature.decode_numbers(data, out)
        except FormatError:
            record.verify(cache)  # If it is damage, that is the cause to report.
            raise

    def prepare(self) -> None:
        self._verify(NO_CACHE)
        if self.record.span(self.feature)[3] and self.feature.per_row:
            edges = self._edges(self.record.file)
            if self.feature.kind != FLOATS:
                self.varint_edges = edges

    def _edges(self, file: File) -> np.ndarray:
        """Where each row of a packed list begins, and the last one ends."""
        feature, rows = self.feature, self.shape[0]
        _, _, stop, packed = self.record.span(feature)
        if feature.kind == FLOATS:
            feature.require_count((stop - packed) // 4, rows)
            return packed + 4 * feature.per_row * np.arange(rows + 1)
        if self.varint_edges is not None:
            return self.varint_edges
        return LRU_CACHE.get((self.record, feature.number), lambda: self._find_varint_edges(file))

    def _find_varint_edges(self, file: File) -> tuple[np.ndarray, int]:
        _, _, stop, start = self.record.span(self.feature)
        per_row, count, parts = self.feature.per_row, 0, [np.array([start])]
        for begin in range(start, stop, PIECE_BYTES):
            piece = file.read(self.record.start + begin, min(stop - begin, PIECE_BYTES))
            ends = np.flatnonzero(np.frombuffer(piece, np.uint8) < 128)
            parts.append(begin + 1 + ends[(-count - 1) % per_row :: per_row])
            count += len(ends)
        self.feature.require_count(count, self.shape[0])
        edges = np.concatenate(parts).astype(np.uint32)
        return edges, edges.nbytes
