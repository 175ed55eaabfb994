"""A TFRecord file: records end to end, each with its length and two checksums, and no index.

A record can be megabytes of images with a few small lists among them. So it is learnt in two
stages. `open_record` steps over the lists and notes where each lies, which reads a few pages. The
scan reads every byte once: it verifies the record's one checksum, and makes the index of its large
strings, after which each of those is a single read.
"""

import array
import contextlib
import functools
import itertools
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxtraj._arrays.chunk_cache import NO_CACHE, ByteRange, ChunkCache, cache_of
from jaxtraj._base.errors import FormatError
from jaxtraj._base.lru import LRU_CACHE
from jaxtraj._base.storable import storable
from jaxtraj._containers.tfrecord.features import Feature, Features
from jaxtraj._containers.tfrecord.wire import FIELD_HEAD_BYTES, STRINGS, Wire
from jaxtraj._io.files import File, Handle
from jaxtraj._io.metadata import wrong_content

MAX_RECORD_BYTES = 2**31  # The limit of protocol buffers.
PIECE_BYTES = 256 << 10  # It is still in the processor's cache when its checksum is taken.

# A record is its length, a checksum of that, its data and a checksum of that.
_HEADER = struct.Struct("<QI")
CHECKSUM_BYTES = 4
_FRAMING_BYTES = _HEADER.size + CHECKSUM_BYTES
_REMEDY = "Download this shard again, or leave out what is lost with on_error='skip'."
_WRONG_CHECKSUM = f"its data fails the checksum. {_REMEDY}"

# Of a list: its kind (0 if absent), start and stop, and the start of its numbers if they are
# packed in one run (else 0).
_SPAN = struct.Struct("<4I")
_POSITION = struct.Struct("<4Q")
_WINDOW_BYTES = 1024
_SMALL_SCALAR_BYTES = 64


class RecordFile:
    """Finds a file's records by stepping from header to header, as far as they are asked for."""

    def __init__(self, file: File) -> None:
        self.file = file
        self._starts = [0]

    def data_bytes(self, count: int) -> int:
        """The size of the records without their framing, if there are `count` of them."""
        return self.file.size - _FRAMING_BYTES * count

    def locate(self, handle: Handle, number: int) -> tuple[int, int]:
        """The offset and size of a record's data."""
        while len(self._starts) <= number + 1:
            self._step(handle)
        start, stop = self._starts[number : number + 2]
        return start + _HEADER.size, stop - start - _FRAMING_BYTES

    def count(self, expected: int, most: int) -> int:
        """The number of records, up to `most`.

        Where damage hides the rest, it is at least `expected` and includes the damaged record, so
        that what is lost gets reported.
        """
        if not self.file.size:
            return expected
        try:
            with self.file.open() as handle:
                while self._starts[-1] < self.file.size and len(self._starts) <= most:
                    self._step(handle)
        except FormatError:
            return max(expected, len(self._starts))
        return len(self._starts) - 1

    def _step(self, handle: Handle) -> None:
        size, number, start = self.file.size, len(self._starts) - 1, self._starts[-1]
        header = handle.read(start, min(_HEADER.size, size - start))
        needed = start + _FRAMING_BYTES
        if len(header) == _HEADER.size:
            length, checksum = _HEADER.unpack(header)
            if checksum != _masked(_crc32c(header[:8])):
                raise self._damaged(
                    f"the header of record {number}, at byte {start}, fails its checksum, so no "
                    "record from there on can be found"
                )
            if length > MAX_RECORD_BYTES:
                raise self._damaged(f"record {number} claims {length} bytes; the limit is 2 GiB")
            needed += length
        if needed > size:
            raise self._damaged(
                f"the shard is cut off: it has {size} bytes, but record {number} needs at least "
                f"{needed}"
            )
        self._starts.append(needed)

    def _damaged(self, what: str) -> FormatError:
        head = self.file.head()
        if len(self._starts) == 1 and head.startswith(b"\x1f\x8b\x08"):
            return FormatError("this shard is compressed. Unpack it with gunzip, under this name.")
        return FormatError(wrong_content(head) or f"{what}. {_REMEDY}")


class ChecksumPass:
    """One pass over a record's data, in which a parser may look at any parts, in rising order.

    What it steps over is read too. So verifying and indexing together read each byte once.
    """

    def __init__(self, handle: Handle, start: int, size: int) -> None:
        self._handle, self._start, self._size = handle, start, size
        self._done = self._crc = 0
        self._buffer = np.empty(min(size, PIECE_BYTES), np.uint8).data

    def fetch(self, offset: int, count: int) -> memoryview:
        """Up to `PIECE_BYTES`, which the next call overwrites."""
        self._advance(offset)
        self._handle.read_into(data := self._buffer[:count], self._start + offset)
        if unseen := data[self._done - offset :]:
            self._crc, self._done = _crc32c(unseen, self._crc), offset + count
        return data

    def finish(self) -> None:
        """Reads the rest. Raises unless all of it has the stored checksum."""
        self._advance(self._size)
        stored = self._handle.read(self._start + self._size, CHECKSUM_BYTES)
        if _masked(self._crc) != int.from_bytes(stored, "little"):
            raise FormatError(_WRONG_CHECKSUM)

    def _advance(self, offset: int) -> None:
        while self._done < offset:
            self.fetch(self._done, min(PIECE_BYTES, offset - self._done))


def is_intact(data: memoryview) -> bool:
    """Whether a record's data have the checksum that follows them."""
    stored = int.from_bytes(data[-CHECKSUM_BYTES:], "little")
    return _masked(_crc32c(data[:-CHECKSUM_BYTES])) == stored


def _crc32c(data: Any, previous: int = 0) -> int:
    import google_crc32c  # Optional; the caller knows which extra brings it.

    # Its older versions take an array, but no memoryview.
    return int(google_crc32c.extend(previous, np.frombuffer(data, np.uint8)))


def _masked(crc: int) -> int:
    """A checksum as TFRecord stores it."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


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
    def open(
        self, through: Handle | None = None, cache: ChunkCache = NO_CACHE
    ) -> Iterator["OpenRecord"]:
        with (
            through or cache.view(self.file).open() as handle,
            OpenRecord(self, handle, cache) as opened,
        ):
            yield opened

    def open_whole(self, cache: ChunkCache) -> Handle:
        """For a pass over all of it, which would cost a remote file a request for each piece.

        Raises if the bytes that were fetched for it failed their checksum.
        """
        whole = self.byte_range()
        if self.file.is_remote and cache.pinned(self.file, whole.start, whole.stop) is None:
            cache = cache_of([whole])
        cache.pinned(self.file, whole.start, whole.stop)  # Even if the pass should read nothing.
        return cache.view(self.file).open()

    def _receive(self, data: memoryview) -> FormatError | None:
        """Each time that it is fetched, it is verified anew. Gives the error, if it is wrong."""
        self.is_verified = is_right = is_intact(data)
        if is_right:
            return None
        self.index = None
        LRU_CACHE.discard(self)
        return _naming(self, FormatError(_WRONG_CHECKSUM))

    def _indexed(self, cache: ChunkCache) -> np.ndarray:
        return LRU_CACHE.get(self, lambda: self._scan(cache))

    def _scan(self, cache: ChunkCache) -> tuple[np.ndarray, int]:
        with self.open_whole(cache) as handle:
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

    def __init__(self, record: Record, handle: Handle, cache: ChunkCache = NO_CACHE) -> None:
        self.record = record
        self.wire = _wire(record, handle, _WINDOW_BYTES)
        self._cache = cache

    def __enter__(self) -> "OpenRecord":
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, FormatError) and not self.record.is_verified:
            try:
                with self.record.open_whole(self._cache) as handle:
                    ChecksumPass(handle, self.record.start, self.record.size).finish()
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
    name = f"record {record.number}: "
    return FormatError(name + str(error).removeprefix(name))  # One from a cache has it already.


def _values(feature: Feature, data: Any, rows: int) -> np.ndarray:
    values = np.empty((rows, *feature.shape), feature.dtype)
    feature.decode(data, values)
    values.flags.writeable = False
    return values


# Flags and small numbers repeat, and decoding them would be half the cost of opening a record.
_remembered_values = functools.lru_cache(maxsize=1024)(_values)
