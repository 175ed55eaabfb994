"""One pass over a bag's files, which gives each message with the place where it lies.

The libraries parse the records, but tell no offsets, and stop at a file without an index. So the
step from one record to the next is taken here.
"""

import collections
import contextlib
import functools
import io
import sqlite3
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import deflate
import numpy as np

from jaxtraj._base.errors import FormatError
from jaxtraj._base.progress import Advance
from jaxtraj._containers.bags.arrays import (
    MAX_RECORD_BYTES,
    ZSTD_MAGIC,
    BagStrings,
    Packing,
    damaged,
    library,
    query,
    unpack,
)
from jaxtraj._io.buffered import BufferedReader
from jaxtraj._io.files import File
from jaxtraj._io.metadata import wrong_content

MCAP_MAGIC, ROS1_MAGIC, SQLITE_MAGIC = b"\x89MCAP0\r\n", b"#ROSBAG V2.0\n", b"SQLite format 3\0"

_PACKINGS = {"": 0, "none": 0, "zstd": Packing.ZSTD, "lz4": Packing.LZ4, "bz2": Packing.BZ2}
_BUFFER_BYTES = 1 << 20
_PAGE_BYTES = 8 << 20
_MCAP_RECORD, _MCAP_MESSAGE = struct.Struct("<BQ"), struct.Struct("<H4xq8x")
_FOOTER, _SCHEMA, _CHANNEL, _MESSAGE, _CHUNK, _METADATA = 2, 3, 4, 5, 6, 12


class Channel(NamedTuple):
    """A topic, and how its messages are serialised.

    Attributes:
        encoding: Of the messages: "cdr", "ros1" or "protobuf".
        language: Of the definition, which is empty if the recorder stored none.
    """

    topic: str
    type: str
    encoding: str
    language: str
    definition: bytes


# Its channel's number, when it was received, its bytes, and its block and start in there.
Message = tuple[int, int, Any, int, int]


class BagScan:
    """The files of one bag, in order.

    Attributes:
        channels: Those that have been met, also without a message.
        metadata: What the recorder noted of the whole.
        cut_off: With `salvages`, the errors that were passed over.
    """

    def __init__(self, salvages: bool) -> None:
        self.files: list[File] = []
        self.channels: list[Channel] = []
        self.metadata: dict[str, str] = {}
        self.cut_off: list[FormatError] = []
        self._salvages = salvages
        self._blocks: list[tuple[int, int, int, int]] = []
        self._numbers: dict[Channel, int] = {}
        self._has_parts = False

    def messages(
        self, path: str, file: File, log: File | None, advance: Advance
    ) -> Iterator[Message]:
        """Of the next file, which errors call `path`. `log` is a database's write-ahead log."""
        self._path, self._file, self._advance = path, len(self.files), advance
        self.files += [file] if log is None else [file, log]
        self._ids: dict[int, int] = {}  # The file's own, for channels.
        self._schemas: dict[int, Any] = {}
        self._is_unfinished = False
        head = file.head()
        faults = (library("mcap.exceptions").McapError, library("rosbags.rosbag1").ReaderError)
        try:
            with file.open() as handle:
                read = BufferedReader(handle.read, file.size, _BUFFER_BYTES).read
                if head.startswith(MCAP_MAGIC):
                    if read(file.size - len(MCAP_MAGIC), len(MCAP_MAGIC)) != MCAP_MAGIC:
                        self.unfinished(path, "it has no index and no end")
                    yield from self._mcap(read, len(MCAP_MAGIC), file.size, self._block())
                elif head.startswith(ROS1_MAGIC):
                    yield from self._ros1(read, len(ROS1_MAGIC), file.size, self._block())
                elif head.startswith(SQLITE_MAGIC):
                    yield from self._sqlite(file, head, has_log=log is not None)
                else:
                    cause = wrong_content(head)
                    raise FormatError(cause) if cause else damaged(f"it begins {head[:16]!r}")
        except (ValueError, KeyError, OverflowError, struct.error, *faults) as error:
            if not self._is_unfinished:
                found = error if isinstance(error, FormatError) else damaged(repr(error))
                raise found.within(path) from None

    def unfinished(self, path: str, cause: str) -> None:
        """Raises, unless what is whole is to be read. The first fault then ends the file."""
        error = FormatError(
            f"the recording was not finished: {cause}. Its recorder crashed or still runs, or the "
            "copy is cut off. Copy it again; with on_error='skip', its whole messages load.",
            file=path,
        )
        if not self._salvages:
            raise error
        self._is_unfinished = True
        self.cut_off.append(error)

    def unwrapped(self, channel: int, data: Any) -> bytes:
        """A message of ROS 2 without the compression that it may have of its own."""
        data = bytes(data)
        if not (data.startswith(ZSTD_MAGIC) and self.channels[channel].encoding == "cdr"):
            return data
        self._has_parts = True
        return unpack(Packing.ZSTD, data)

    def strings(self, places: np.ndarray, parts: np.ndarray | None = None) -> BagStrings:
        """The messages with this block, start and size; or of each, a part of a start and size."""
        if parts is None:
            parts = np.tile([0, MAX_RECORD_BYTES], (len(places), 1)) if self._has_parts else None
        elif not self._has_parts:
            places = np.stack([places[:, 0], places[:, 1] + parts[:, 0], parts[:, 1]], axis=1)
            parts = None
        return BagStrings(tuple(self.files), np.array(self._blocks, np.int64), places, parts)

    def _block(self, packing: int = Packing.NONE, offset: int = 0, size: int = 0) -> int:
        self._blocks.append((self._file, packing, offset, size))
        return len(self._blocks) - 1

    def _declare(self, own_id: int, channel: Channel) -> None:
        if channel not in self._numbers:
            self._numbers[channel] = len(self.channels)
            self.channels.append(channel)
        self._ids[own_id] = self._numbers[channel]

    def _chunk(
        self, compression: str, data: Any, offset: int, size: int, block: int
    ) -> tuple[Any, int, int, int]:
        """What to walk for a chunk at this offset: its `read`, start, stop and block."""
        if compression not in _PACKINGS:
            raise damaged(f"a chunk has the unknown compression {compression!r}")
        if packing := _PACKINGS[compression]:
            block, offset = self._block(packing, offset, len(data)), 0
            data = memoryview(unpack(packing, data, size))
        if len(data) != size and not self._is_unfinished:
            raise damaged(f"a chunk holds {len(data)} bytes, not {size}")

        def read(at: int, count: int) -> Any:
            return data[at - offset : at - offset + count]

        return read, offset, offset + len(data), block

    def _mcap(self, read: Any, at: int, stop: int, block: int, is_top: bool = True) -> Iterator:
        records, stream = library("mcap.records"), library("mcap.data_stream").ReadDataStream
        ids = self._ids
        while at < stop:
            opcode, size = _MCAP_RECORD.unpack(read(at, min(9, stop - at)))
            start, at = at + 9, at + 9 + size
            is_chunk = opcode == _CHUNK and is_top
            if not opcode or (at > stop and not (is_chunk and self._is_unfinished)):
                raise damaged(f"no whole record is at byte {start - 9}")
            if opcode == _MESSAGE:
                body = read(start, size)
                channel, time = _MCAP_MESSAGE.unpack_from(body)
                yield ids[channel], time, body[22:], block, start + 22
            elif is_chunk:
                source = stream(_Slices(read(start, min(at, stop) - start)))
                chunk = records.Chunk.read(source)
                offset = start + source.count - len(chunk.data)
                inner = self._chunk(
                    chunk.compression, chunk.data, offset, chunk.uncompressed_size, block
                )
                content = inner[0](inner[1], inner[2] - inner[1])
                if at <= stop and chunk.uncompressed_crc not in (0, deflate.crc32(content)):
                    raise damaged(f"the chunk at byte {start - 9} fails its checksum")
                yield from self._mcap(*inner, is_top=False)
            elif opcode == _SCHEMA:
                schema = records.Schema.read(stream(_Slices(read(start, size))))
                self._schemas[schema.id] = schema.name, schema.encoding, bytes(schema.data)
            elif opcode == _CHANNEL:
                own = records.Channel.read(stream(_Slices(read(start, size))))
                name, *definition = self._schemas[own.schema_id] if own.schema_id else ("", "", b"")
                self._declare(own.id, Channel(own.topic, name, own.message_encoding, *definition))
            elif opcode == _METADATA:
                noted = records.Metadata.read(stream(_Slices(read(start, size))))
                self.metadata |= {} if noted.name == "rosbag2" else noted.metadata
            elif opcode == _FOOTER and is_top:
                return
            if is_top:
                self._advance(size + 9)

    def _ros1(self, read: Any, at: int, stop: int, block: int, is_top: bool = True) -> Iterator:
        reader = library("rosbags.rosbag1.reader")
        kinds, index, unread_chunks, unlisted_chunks = reader.RecordType, 0, 0, 0
        while at < stop:
            first, size = at, int.from_bytes(read(at, min(4, stop - at)), "little")
            source = io.BytesIO(read(at, min(size + 8, stop - at)))
            header, size = reader.Header.read(source), reader.read_uint32(source)
            kind, start = header.get_uint8("op"), at + source.tell()
            is_chunk = kind == kinds.CHUNK and is_top
            # The sizes of a chunk are filled in when it is closed.
            is_open = is_chunk and self._is_unfinished and not size
            at = stop if is_open else start + size
            if at > stop and not (is_chunk and self._is_unfinished):
                if not is_top:
                    raise damaged(f"no whole record is at byte {first}")
                unlisted_chunks = 1
                break
            if kind == kinds.MSGDATA:
                channel = self._ids[header.get_uint32("conn")]
                yield channel, header.get_time("time"), read(start, size), block, start
            elif is_chunk:
                data, size = read(start, min(at, stop) - start), header.get_uint32("size")
                compression = header.get_string("compression")
                inner = self._chunk(compression, data, start, 1 << 28 if is_open else size, block)
                yield from self._ros1(*inner, is_top=False)
                unread_chunks -= 1
                if not (unread_chunks or self._is_unfinished):  # Anything may lie in between.
                    at = max(at, index)
            elif kind == kinds.CONNECTION:
                fields = reader.Header.read(io.BytesIO(read(start - 4, size + 4)))
                topic, name = header.get_string("topic"), fields.get_string("type")
                declared = Channel(topic, name, "ros1", "ros1msg", fields["message_definition"])
                self._declare(header.get_uint32("conn"), declared)
            elif kind == kinds.BAGHEADER:
                unread_chunks = unlisted_chunks = header.get_uint32("chunk_count")
                if not 0 < (index := header.get_uint64("index_pos")) <= stop:
                    self.unfinished(self._path, "it has no index")
            elif kind == kinds.CHUNK_INFO:
                unlisted_chunks -= 1
            if is_top:
                self._advance(at - first)
        if unlisted_chunks > 0 and not self._is_unfinished:
            self.unfinished(self._path, "its index is cut off")

    def _sqlite(self, file: File, head: bytes, has_log: bool) -> Iterator[Message]:
        packing = Packing.SQLITE_WITH_LOG if has_log else Packing.SQLITE
        block, self._has_parts = self._block(packing), True
        page, pages = struct.unpack_from(">H10xI", head, 16)
        page, stop = page if page > 1 else 1 << 16, 2**63 - 1
        if file.size < pages * page:
            self.unfinished(self._path, "its database has no end")
            if file.size % page:
                stop = query(file, packing, functools.partial(_first_doubtful, page))
        for own_id, channel in query(file, packing, _topics):
            self._declare(own_id, channel)
        rows: list[Any] = []
        after = -1
        while True:
            fault = None
            try:
                query(file, packing, functools.partial(_read_page, after, stop, rows))
            except FormatError as error:
                fault = error
            for after, own_id, time, data in rows:
                if not (isinstance(time, int) and isinstance(data, bytes)):
                    raise damaged(f"record {after} is no message")
                yield self._ids[own_id], time, data, block, after
            self._advance(sum(len(row[3]) for row in rows))
            if fault:
                raise fault
            if not rows:
                return


def ros1_span(file: File) -> tuple[int, int] | None:
    """When a ROS 1 bag begins and ends, by its index. `None` if that is missing or damaged."""
    reader = library("rosbags.rosbag1.reader")
    times: list[int] = []
    try:
        at = reader.Header.read(io.BytesIO(file.head()[len(ROS1_MAGIC) :])).get_uint64("index_pos")
        if not 0 < at < file.size < at + MAX_RECORD_BYTES:
            return None
        index = io.BytesIO(file.read(at, file.size - at))
        while index.tell() < file.size - at:
            header = reader.Header.read(index)
            index.seek(reader.read_uint32(index), io.SEEK_CUR)
            if header.get_uint8("op") == reader.RecordType.CHUNK_INFO:
                times += header.get_time("start_time"), header.get_time("end_time")
    except (reader.ReaderError, ValueError, struct.error):
        return None
    return (min(times), max(times)) if times else None


class _Slices:
    """A stream that copies nothing."""

    def __init__(self, data: Any) -> None:
        self._data = data

    def read(self, count: int) -> Any:
        part, self._data = self._data[:count], self._data[count:]
        return part


def _topics(database: sqlite3.Connection) -> Sequence[tuple[int, Channel]]:
    """Only tables are read, since a view is a query that the file brings along."""
    select = "SELECT name FROM sqlite_master WHERE type = 'table' AND sql LIKE 'CREATE TABLE%'"
    tables = {name for (name,) in database.execute(select)}
    if not {"topics", "messages"} <= tables:
        raise damaged("its database has no topics or no messages")
    definitions = {}
    if "message_definitions" in tables:  # Since ROS 2 Iron.
        select = "SELECT topic_type, encoding, encoded_message_definition FROM message_definitions"
        for name, language, text in database.execute(select):
            definitions[name] = str(language), str(text).encode()
    rows = database.execute("SELECT id, name, type, serialization_format FROM topics")
    return [
        (own_id, Channel(str(topic), str(name), str(encoding), *definitions.get(name, ("", b""))))
        for own_id, topic, name, encoding in rows
    ]


def _first_doubtful(page: int, database: sqlite3.Connection) -> int:
    """SQLite fills a page that is cut off with zeros, so the last page's worth may be wrong."""
    latest: collections.deque[tuple[int, int]] = collections.deque(maxlen=page)
    select = "SELECT rowid, length(substr(data, 1)) FROM messages ORDER BY rowid"
    with contextlib.suppress(sqlite3.DatabaseError):
        latest.extend(database.execute(select))
    first, room = 0, page
    while latest and room > 0:
        first, size = latest.pop()
        room -= size or 0
    return first


def _read_page(after: int, stop: int, rows: list[Any], database: sqlite3.Connection) -> None:
    """Fills `rows` with the next records, which then outlast an error."""
    rows.clear()
    select = "SELECT rowid, topic_id, timestamp, data FROM messages WHERE rowid > ? AND rowid < ?"
    room = _PAGE_BYTES
    for row in database.execute(f"{select} ORDER BY rowid", (after, stop)):
        if row[0] <= after:
            raise damaged("its records are out of order")
        rows.append(row)
        after, room = row[0], room - 256 - (len(row[3]) if isinstance(row[3], bytes) else 0)
        if room < 0:
            return
