"""A list of one record as a stored array.

No value is given from a record whose checksum is not verified, with one exception. A caller that
must not read all the large strings just to get the small lists passes `is_checked=False`.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.encoded import ByteStrings, StringPlaces
from jaxtraj._arrays.stored import Extents, StoredArray
from jaxtraj._base.errors import FormatError
from jaxtraj._base.lru import LRU_CACHE
from jaxtraj._containers.tfrecord.features import Feature
from jaxtraj._containers.tfrecord.framing import PIECE_BYTES
from jaxtraj._containers.tfrecord.records import Record
from jaxtraj._containers.tfrecord.wire import FLOATS, STRINGS, Wire, string_in
from jaxtraj._io.files import File
from jaxtraj._io.held import Span


def list_array(
    record: Record, feature: Feature, files: tuple[File, ...], is_checked: bool
) -> StoredArray:
    """The values of a list of anything but images, which are a `StringList`."""
    if feature.kind == STRINGS:
        return DecodedStrings(record, feature, files, is_checked)
    return NumberList(record, feature, files, is_checked)


class _List(StoredArray):
    __slots__ = ("_feature", "_is_checked", "_record")

    def __init__(
        self, record: Record, feature: Feature, files: tuple[File, ...], is_checked: bool
    ) -> None:
        self.shape, self.dtype, self.files = (record.rows, *feature.shape), feature.dtype, files
        self._record, self._feature, self._is_checked = record, feature, is_checked

    def arguments(self) -> tuple[Any, ...]:
        return self._record, self._feature, self.files, self._is_checked

    def byte_spans(self, start: int, stop: int) -> Sequence[Span]:
        return [self._record.byte_span()]  # One checksum covers all its lists.

    def _verify(self) -> None:
        if self._is_checked:
            self._record.verify()

    def _read_between(self, edges: np.ndarray, numbers: list[int]) -> list[memoryview]:
        """For each number, the bytes from that edge to the next. Mostly there is only one."""
        pieces, offsets = [], []
        for number in numbers:
            start = edges.item(number)
            pieces.append(memoryview(bytearray(edges.item(number + 1) - start)))
            offsets.append(self._record.start + start)
        self._record.file.read_ranges(pieces, offsets)
        return pieces


class _Strings(_List):
    """Large strings are found by the record's index. Small ones mostly are all read at once."""

    __slots__ = ()

    def fetch(self, rows: np.ndarray) -> Sequence[Any]:
        feature, count = self._feature, self._feature.per_row
        if len(rows) == self.shape[0] and not feature.is_large:
            self._verify()
            with self._record.open() as opened:
                return feature.strings(opened.data(feature, len(rows)), len(rows))
        numbers = rows if count == 1 else (rows[:, None] * count + np.arange(count)).ravel()
        return list(map(string_in, self._read_between(self._edges(), numbers.tolist())))

    def prepare(self) -> None:
        self._edges()

    def _edges(self) -> np.ndarray:
        """The start of the list, and the end of each string."""
        if self._feature.is_large:
            edges = self._record.string_edges(self._feature)
        else:
            edges = LRU_CACHE.get((self._record, self._feature.number), self._find_edges)
        self._feature.require_count(len(edges) - 1, self.shape[0])
        return edges

    def _find_edges(self) -> tuple[np.ndarray, int]:
        self._verify()
        feature, rows = self._feature, self.shape[0]
        with self._record.open() as opened:
            wire = Wire.of(opened.data(feature, rows))
            spans = itertools.islice(wire.strings(0, wire.size), rows * feature.per_row + 1)
            edges = np.array([0, *(stop for _, stop in spans)], np.uint32)
        return edges + self._record.span(feature)[1], edges.nbytes


class StringList(_Strings, ByteStrings):
    """The strings as they are stored."""

    __slots__ = ()

    def __init__(
        self, record: Record, feature: Feature, files: tuple[File, ...], is_checked: bool
    ) -> None:
        super().__init__(record, feature, files, is_checked)
        self.shape, self.dtype = (record.rows, *feature.outer), np.dtype(object)

    def places(self) -> StringPlaces | None:
        record = self._record
        if record.index is None or not self._feature.is_large:
            return None
        return StringPlaces(record.file, record.start, self._edges(), string_in)


class DecodedStrings(_Strings):
    """Text, and tensors that are stored as their bytes."""

    __slots__ = ()

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        self._feature.decode_strings(self.fetch(rows), out)


class NumberList(_List):
    """A list of float32 or of varints, all rows end to end."""

    __slots__ = ("_varint_edges",)

    def __init__(
        self,
        record: Record,
        feature: Feature,
        files: tuple[File, ...],
        is_checked: bool,
        varint_edges: np.ndarray | None = None,
    ) -> None:
        super().__init__(record, feature, files, is_checked)
        self._varint_edges = varint_edges

    def arguments(self) -> tuple[Any, ...]:
        return *super().arguments(), self._varint_edges

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        self._verify()
        record, feature = self._record, self._feature
        _, _, stop, packed = record.span(feature)
        if not (packed and out.size):
            with record.open() as opened:
                out[...] = opened.values(feature, self.shape[0])[rows]
            return
        try:
            if len(rows) == self.shape[0]:
                data: Any = record.file.read(record.start + packed, stop - packed)
            else:
                data = b"".join(self._read_between(self._edges(), rows.tolist()))
            feature.decode_numbers(data, out)
        except FormatError:
            record.verify()  # If it is damage, that is the cause to report.
            raise

    def extents(self) -> Extents | None:
        record = self._record
        _, _, stop, packed = record.span(self._feature)
        is_plain = self.dtype == "<f4" and stop - packed == self.shape[0] * self._feature.row_bytes
        if not (is_plain and packed) or (self._is_checked and not record.is_verified):
            return None
        return Extents(record.file, [0], [record.start + packed])

    def prepare(self) -> None:
        self._verify()
        if self._record.span(self._feature)[3] and self._feature.per_row:
            edges = self._edges()
            if self._feature.kind != FLOATS:
                self._varint_edges = edges

    def _edges(self) -> np.ndarray:
        """Where each row of a packed list begins, and the last one ends."""
        feature, rows = self._feature, self.shape[0]
        _, _, stop, packed = self._record.span(feature)
        if feature.kind == FLOATS:
            feature.require_count((stop - packed) // 4, rows)
            return packed + 4 * feature.per_row * np.arange(rows + 1)
        if self._varint_edges is not None:
            return self._varint_edges
        return LRU_CACHE.get((self._record, feature.number), self._find_varint_edges)

    def _find_varint_edges(self) -> tuple[np.ndarray, int]:
        _, _, stop, start = self._record.span(self._feature)
        per_row, count, parts = self._feature.per_row, 0, [np.array([start])]
        for begin in range(start, stop, PIECE_BYTES):
            piece = self._record.file.read(
                self._record.start + begin, min(stop - begin, PIECE_BYTES)
            )
            ends = np.flatnonzero(np.frombuffer(piece, np.uint8) < 128)
            parts.append(begin + 1 + ends[(-count - 1) % per_row :: per_row])
            count += len(ends)
        self._feature.require_count(count, self.shape[0])
        edges = np.concatenate(parts).astype(np.uint32)
        return edges, edges.nbytes
