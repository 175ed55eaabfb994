"""Messages of a bag, or a part of each, as byte strings that are read in place."""

import bz2
import contextlib
import enum
import errno
import pathlib
import sqlite3
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from jaxtraj._arrays.array import OPAQUE, Chunk, Chunks, Numbers, as_array, listed
from jaxtraj._arrays.chunk_cache import ChunkCache
from jaxtraj._arrays.chunked import ChunkedArray
from jaxtraj._arrays.images import BUFFERS, ByteStrings, put_strings
from jaxtraj._base.errors import FormatError, require
from jaxtraj._base.storable import storable
from jaxtraj._io.files import File

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
# Of a chunk or a message, once it is decompressed.
MAX_RECORD_BYTES = 1 << 30

_Result = TypeVar("_Result")


class Packing(enum.IntEnum):
    """How a block holds its messages. Indexes store these numbers."""

    NONE = 0
    ZSTD = 1
    LZ4 = 2
    BZ2 = 3
    SQLITE = 4
    SQLITE_WITH_LOG = 5


def library(module: str) -> ModuleType:
    return require(module, "rosbag", "Reading MCAP files and ROS bags")


def damaged(cause: object) -> FormatError:
    return FormatError(
        f"the bag is damaged ({cause}). Copy it again, or leave it out with on_error='skip'."
    )


def unpack(packing: int, data: Any, most: int = MAX_RECORD_BYTES) -> Any:
    """The first `most` bytes of what the data holds; fewer if it is cut off."""
    most = min(most, MAX_RECORD_BYTES)
    zstandard = library("zstandard")
    try:
        if packing == Packing.ZSTD:
            declared = zstandard.frame_content_size(data) if most == MAX_RECORD_BYTES else -1
            reader = zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True)
            return reader.read(declared if 0 <= declared < most else most)
        if packing == Packing.LZ4:
            return library("lz4.frame").LZ4FrameDecompressor().decompress(bytes(data), most)
        if packing == Packing.BZ2:
            return bz2.BZ2Decompressor().decompress(data, most)
    except (zstandard.ZstdError, RuntimeError, OSError) as error:
        raise damaged(f"a chunk does not decompress: {error}") from None
    return data


def query(file: File, packing: int, work: Callable[[sqlite3.Connection], _Result]) -> _Result:
    """Works on a database without writing to it, and also on one that is cut off."""

    def opened(path: str) -> _Result:
        mode = "mode=ro" if packing == Packing.SQLITE_WITH_LOG else "immutable=1"
        try:
            uri = f"{pathlib.Path(path).as_uri()}?{mode}"
            with contextlib.closing(sqlite3.connect(uri, uri=True)) as database:
                database.executescript("PRAGMA trusted_schema = OFF; PRAGMA writable_schema = ON")
                return work(database)
        except (sqlite3.Error, UnicodeDecodeError, MemoryError) as error:  # A size may be absurd.
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN):
                raise OSError(errno.EIO, str(error), path) from None
            raise damaged(repr(error)) from None

    return file.by_path(opened)


@storable("bag_strings")
class BagStrings(ChunkedArray, ByteStrings):
    """A chunk is one string if it lies in the file as it is, and else its compressed block.

    Attributes:
        blocks: Of each: its number in `files`, its `Packing`, its offset and its size. All that is
            not compressed in a file is one block.
        places: Of each row: its block, and its start and size in there. In a database, the start
            is the id of its record.
        parts: Set if a row is what remains of that after decompressing a message that is
            compressed on its own, and cutting it to this start and size.
    """

    files: tuple[File, ...]
    blocks: np.ndarray
    places: np.ndarray
    parts: np.ndarray | None = None

    def __post_init__(self) -> None:
        self.shape, self.dtype = (len(self.places),), BUFFERS

    def only(self, rows: Any) -> "BagStrings":
        """Some rows, which keep nothing of the others."""
        places = self.places[rows].copy()
        used, places[:, 0] = np.unique(places[:, 0], return_inverse=True)
        parts = None if self.parts is None else self.parts[rows].copy()
        return BagStrings(self.files, self.blocks[used], places, parts)

    @property
    def is_in_database(self) -> bool:
        return bool(self.blocks[0, 1] >= Packing.SQLITE)

    @property
    def knows_chunks(self) -> bool:
        return self.parts is None and len(self.blocks) == 1 and self.blocks[0, 1] == Packing.NONE

    def chunks(self, rows: Numbers, cache: ChunkCache | None = None) -> Chunks:
        if self.is_in_database:
            return OPAQUE
        index = as_array(rows)
        places = self.places[index]
        blocks = self.blocks[places[:, 0]]
        is_plain = blocks[:, 1] == Packing.NONE
        is_first = is_plain | (np.diff(places[:, 0], prepend=-1) != 0)
        offsets, sizes = np.where(is_plain[:, None], places[:, 1:], blocks[:, 2:])[is_first].T
        files = [self.files[number] for number in blocks[is_first, 0].tolist()]
        ranges = index[is_first].tolist(), files, offsets.tolist(), sizes.tolist()
        if self.parts is None and is_plain.all():
            return Chunks("rowwise", *ranges, _as_they_are)
        return Chunks("encoded", *ranges, self._decode)

    def read_rising(self, rows: np.ndarray, out: np.ndarray, cache: ChunkCache) -> None:
        if not self.is_in_database:
            ChunkedArray.read_rising(self, rows, out, cache)
            return
        strings = np.empty(len(rows), BUFFERS)
        places = self.places[rows]
        for block in np.unique(places[:, 0]).tolist():
            number, packing = self.blocks[block, :2].tolist()
            own = np.flatnonzero(places[:, 0] == block)
            strings[own] = _records(self.files[number], packing, places[own, 1].tolist())
        put_strings(self._cut(listed(rows), strings.tolist()), out)

    def strings_in(self, rows: Sequence[int], data: Sequence[Any]) -> list[Any]:
        """From the bytes of the chunks that hold these rising rows, in order."""
        places = self.places[as_array(rows)].tolist()
        stops: dict[int, int] = {}
        for block, start, size in places:
            stops[block] = max(start + size, stops.get(block, 0))
        strings, remaining, latest, content = [], iter(data), None, b""
        for block, start, size in places:
            packing = self.blocks.item(block, 1)
            if packing == Packing.NONE:
                strings.append(next(remaining))
            else:
                if block != latest:
                    content = unpack(packing, next(remaining), stops[block])
                strings.append(content[start : start + size])
            latest = block
        return self._cut(rows, strings)

    def _decode(self, chunk: Chunk, out: np.ndarray) -> None:
        put_strings(self.strings_in(chunk.rows, chunk.data), out)

    def _cut(self, rows: Sequence[int], strings: list[Any]) -> list[Any]:
        if self.parts is None:
            return strings
        parts = []
        for data, (start, size) in zip(strings, self.parts[as_array(rows)].tolist()):
            if data[:4] == ZSTD_MAGIC:
                data = unpack(Packing.ZSTD, data, start + size)
            parts.append(memoryview(data)[start : start + size])
        return parts


def _as_they_are(chunk: Chunk, out: np.ndarray) -> None:
    put_strings(chunk.data, out)


def _records(file: File, packing: int, ids: list[int]) -> np.ndarray:
    def work(database: sqlite3.Connection) -> np.ndarray:
        select = "SELECT data FROM messages WHERE rowid = ?"
        found = (database.execute(select, (number,)).fetchone() or [b""] for number in ids)
        return np.fromiter((row[0] for row in found), BUFFERS, len(ids))

    return query(file, packing, work)
