"""One record, which can be megabytes of images with a few small lists among them.

So it is learnt in two stages. `open_record` steps over the lists and notes where each lies, which
reads a few pages. The scan reads every byte once: it verifies the record's one checksum, and makes
the index of its large strings, after which each of those is a single read.
"""

import array
import contextlib
import functools
import itertools
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxtraj._arrays.chunk_cache import NO_CACHE, ByteRange, ChunkCache
from jaxtraj._base.errors import FormatError
from jaxtraj._base.lru import LRU_CACHE
from jaxtraj._base.storable import storable
from jaxtraj._containers.tfrecord.features import Feature, Features
from jaxtraj._containers.tfrecord.framing import (
    CHECKSUM_BYTES,
    PIECE_BYTES,
    ChecksumPass,
    RecordFile,
    is_intact,
)
from jaxtraj._containers.tfrecord.wire import FIELD_HEAD_BYTES, STRINGS, Wire
from jaxtraj._io.files import File, Handle

# Of a list: its kind (0 if absent), start and stop, and the start of its numbers if they are
# packed in one run (else 0).
_SPAN = struct.Struct("<4I")
_POSITION = struct.Struct("<4Q")
_WINDOW_BYTES = 1024
_SMALL_SCALAR_BYTES = 64


@storable("tfrecord_record")
class Record:
    """Where a record and its lists lie. Offsets other than `start` count from `start`.

    Attributes:
        number: Its place in the file.
        rows: How many its arrays have. Whoever opens the record sets it.
        is_verified: Whether its checksum has been found right.
        index: Set by `scan`. Without it, it is made when needed and kept only in `LRU_CACHE`.
    """

    file: File
    features: Features
    number: int
    start: int
    size: int
    rows: int
    spans: bytes
    is_verified: bool = False
    index: np.ndarray | None = None

    def to_bytes(self) -> bytes:
        index = b"" if self.index is None else self.index.astype("<u4").tobytes()
        return _POSITION.pack(self.number, self.start, self.size, self.rows) + self.spans + index

    @classmethod
    def from_bytes(cls, file: File, features: Features, data: bytes) -> "Record":
        end = _POSITION.size + _SPAN.size * len(features.members)
        number, start, size, rows = _POSITION.unpack_from(data)
        spans = data[_POSITION.size : end]
        index = np.frombuffer(data[end:], "<u4") if len(data) > end else None
        return cls(file, features, number, start, size, rows, spans, index is not None, index)

    def byte_range(self) -> ByteRange:
        """Its data and their checksum."""
        return ByteRange(
            self.file, self.start, self.start + self.size + CHECKSUM_BYTES, self._receive
        )

    def span(self, feature: Feature) -> tuple[int, ...]:
        return _SPAN.unpack_from(self.spans, _SPAN.size * feature.number)

    def has(self, feature: Feature) -> bool:
        return bool(self.span(feature)[0])

    def mismatch(self, feature: Feature, rows: int) -> FormatError | None:
        """What shows, without reading it, that a list cannot hold that many rows."""
        kind, start, stop, _ = self.span(feature)
        if kind != feature.kind and start < stop:
            return feature.mismatch(f"is not stored as {feature.dtype} would be")
        if stop - start < feature.least_bytes(rows):
            return feature.mismatch(
                f"has {stop - start} bytes, too few for {rows} row(s) of {feature.dtype} of "
                f"shape {feature.shape}"
            )
        return None

    def scan(self) -> None:
        """Verifies the checksum, and keeps the index for good."""
        if self.index is None:
            self.index = self._scan(NO_CACHE)[0]

    def verify(self, cache: ChunkCache = NO_CACHE) -> None:
        if not self.is_verified:
            self._indexed(cache)

    def verify_through(self, handle: Handle) -> None:
        """`verify`, from a handle that has most of the record's bytes already."""
        if not self.is_verified:
            try:
                ChecksumPass(handle, self.start, self.size).finish()
            except FormatError as error:
                raise _naming(self, error) from error
            self.is_verified = True

    def string_edges(self, feature: Feature, cache: ChunkCache) -> np.ndarray:
        """Of a list of large strings: its start, and the end of each string. It verifies too."""
        index = self.index if self.index is not None else self._indexed(cache)
        return index[index.item(feature.number) : index.item(feature.number + 1)]

    @contextlib.contextmanager
    def open(self, through: Handle | None = None) -> Iterator["OpenRecord"]:
        with through or self.file.open() as handle, OpenRecord(self, handle) as opened:
            yield opened

    def prefetch(self, handle: Handle) -> None:
        """For a pass over all of it, which would cost a remote file a request for each piece."""
        whole = self.start, self.start + self.size + CHECKSUM_BYTES
        for _ in range(2):  # What is wrong twice is damage, which the pass will report.
            if all(map(self._receive, handle.prefetch([whole]))):
                break

    def _receive(self, data: memoryview) -> bool:
        """Each time that it is fetched, it is verified anew."""
        self.is_verified = is_right = is_intact(data)
        if not is_right:
            self.index = None
            LRU_CACHE.pop(self)
        return is_right

    def _indexed(self, cache: ChunkCache) -> np.ndarray:
        return LRU_CACHE.get(self, lambda: self._scan(cache))

    def _scan(self, cache: ChunkCache) -> tuple[np.ndarray, int]:
        with cache.view(self.file).open() as handle:
            self.prefetch(handle)
            try:
                if self.is_verified:  # The index was dropped, and the strings' heads are enough.
                    index = self._make_index(_wire(self, handle, FIELD_HEAD_BYTES))
                else:
                    index = self._index_while_verifying(ChecksumPass(handle, self.start, self.size))
            except FormatError as error:
                raise _naming(self, error) from error
        self.is_verified = True
        return index, index.nbytes

    def _index_while_verifying(self, checksum: ChecksumPass) -> np.ndarray:
        try:
            index = self._make_index(Wire(checksum.fetch, self.size, PIECE_BYTES))
        except FormatError:
            checksum.finish()
            raise
        checksum.finish()
        return index

    def _make_index(self, wire: Wire) -> np.ndarray:
        """For each feature and one more, where its edges begin in the rest."""
        edges = {}
        for feature in sorted(self.features.indexed, key=lambda feature: self.span(feature)[1]):
            kind, start, stop, _ = self.span(feature)
            # One more than is right is enough to tell that there are too many.
            most = min(self.rows * feature.per_row + 1, stop - start) * (kind == STRINGS)
            stops = (end for _, end in itertools.islice(wire.strings(start, stop), most))
            edges[feature.number] = array.array("I", itertools.chain([start], stops))
        count = len(self.features.members)
        index = array.array("I", [0] * (count + 1))
        for number in range(count):
            index[number] = len(index)
            index.extend(edges.get(number, ()))
        index[count] = len(index)
        return np.array(index, np.uint32)


class OpenRecord:
    """Reads whole lists of a record, verified or not, within a `with` block.

    Whatever looks wrong in an unverified record may be damage. So after a `FormatError` in the
    block the checksum is verified, and is the cause that is reported if it fails.
    """

    def __init__(self, record: Record, handle: Handle) -> None:
        self.record = record
        self.wire = _wire(record, handle, _WINDOW_BYTES)
        self._handle = handle

    def __enter__(self) -> "OpenRecord":
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, FormatError) and not self.record.is_verified:
            try:
                self.record.prefetch(self._handle)
                ChecksumPass(self._handle, self.record.start, self.record.size).finish()
            except FormatError as damage:
                error = damage
        if isinstance(error, FormatError):
            raise _naming(self.record, error) from error

    def holds(self, feature: Feature) -> bool:
        """Whether the list is there, and of the declared kind."""
        return self.record.span(feature)[0] == feature.kind

    def stored_bytes(self, feature: Feature) -> int:
        _, start, stop, _ = self.record.span(feature)
        return stop - start

    def count_rows(self, feature: Feature) -> int:
        self._require_room(feature, 0)
        return feature.count_rows(self.wire, *self.record.span(feature)[1:3])

    def data(self, feature: Feature, rows: int) -> memoryview:
        self._require_room(feature, rows)
        return self.wire.bytes(*self.record.span(feature)[1:3])

    def values(self, feature: Feature, rows: int) -> np.ndarray:
        """An array that must not be written to."""
        data = self.data(feature, rows)
        if rows == 1 and not feature.shape and len(data) <= _SMALL_SCALAR_BYTES:
            return _remembered_values(feature, data.tobytes(), rows)
        return _values(feature, data, rows)

    def strings_or_repeated(self, feature: Feature, rows: int) -> list[memoryview]:
        """The list's strings, a row each; only the first if all are the same."""
        data = self.data(feature, rows).tobytes()
        first = data[: len(data) // max(1, rows)]
        wire = Wire.of(first if first * rows == data else data)
        return [wire.bytes(*span) for span in itertools.islice(wire.strings(0, wire.size), rows)]

    def first_string(self, feature: Feature, most: int) -> memoryview:
        """Up to `most` bytes of it; none if the list is empty."""
        start, stop = next(self.wire.strings(*self.record.span(feature)[1:3]), (0, 0))
        return self.wire.bytes(start, min(stop, start + most))

    def _require_room(self, feature: Feature, rows: int) -> None:
        if error := self.record.mismatch(feature, rows):
            raise error


@contextlib.contextmanager
def open_record(
    records: RecordFile, number: int, features: Features, through: Handle | None = None
) -> Iterator[OpenRecord]:
    """Finds a record and its declared lists, without reading their values."""
    with through or records.file.open() as handle:
        record = Record(records.file, features, number, *records.locate(handle, number), 0, b"")
        with OpenRecord(record, handle) as opened:
            wire, spans = opened.wire, bytearray(_SPAN.size * len(features.members))
            for key, kind, start, stop in wire.features():
                if feature := features.by_key.get(key):
                    run = None if kind == STRINGS else wire.packed(start, stop)
                    at = _SPAN.size * feature.number
                    _SPAN.pack_into(spans, at, kind, start, stop, run[0] if run else 0)
            record.spans = bytes(spans)
            yield opened


def _wire(record: Record, handle: Handle, window: int) -> Wire:
    return Wire(lambda at, count: handle.read(record.start + at, count), record.size, window)


def _naming(record: Record, error: FormatError) -> FormatError:
    return FormatError(f"record {record.number}: {error}")


def _values(feature: Feature, data: Any, rows: int) -> np.ndarray:
    values = np.empty((rows, *feature.shape), feature.dtype)
    feature.decode(data, values)
    values.flags.writeable = False
    return values


# Flags and small numbers repeat, and decoding them would be half the cost of opening a record.
_remembered_values = functools.lru_cache(maxsize=1024)(_values)
