"""A TFRecord file: records end to end, each with its length and two checksums, and no index."""

import struct
from typing import Any

import numpy as np

from jaxtraj._base.errors import FormatError
from jaxtraj._io.files import File, Handle
from jaxtraj._io.metadata import wrong_content

MAX_RECORD_BYTES = 2**31  # The limit of protocol buffers.
PIECE_BYTES = 256 << 10  # It is still in the processor's cache when its checksum is taken.

# A record is its length, a checksum of that, its data and a checksum of that.
_HEADER = struct.Struct("<QI")
CHECKSUM_BYTES = 4
_FRAMING_BYTES = _HEADER.size + CHECKSUM_BYTES
_REMEDY = "Download this shard again, or leave out what is lost with on_error='skip'."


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
            raise FormatError(f"its data fails the checksum. {_REMEDY}")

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
