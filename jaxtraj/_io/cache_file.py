"""The one kind of file that holds what can be made again: an index, or an entry of the disk cache.

    signature, 16 bytes
    version, and the `Section` of the header, as four little-endian uint64
    sections, each followed by a uint32 CRC-32 for every 64 KiB of it

The header is a JSON object, in a section, that says what the others are. A section is known by its
offset, its size and the CRC of its CRCs, so every byte is vouched for by the file's start. The
blocks let a section of 200 GB be checked piece by piece, as it is used.
"""

import abc
import array
import json
import struct
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import deflate
import numpy as np

from jaxtraj._base.errors import CacheError
from jaxtraj._base.threads import for_each
from jaxtraj._io.atomic import AtomicFile
from jaxtraj._io.faults import Outdated
from jaxtraj._io.files import bytes_of
from jaxtraj._io.open_file import OpenFile

BLOCK_BYTES = 64 << 10
_PIECE_BYTES = 64 * BLOCK_BYTES
_PAGE_BYTES = 4096
_START = struct.Struct("<16s4Q")

# Writes bytes at an offset in a section. Several threads may call it at once.
WriteAt = Callable[[int, Any], None]


class Section(NamedTuple):
    offset: int
    nbytes: int
    checksum: int


class DamagedCacheFile(CacheError):
    """A checksum fails. At `load` the file is rebuilt; in a batch this is raised."""


def block_checksums(data: memoryview) -> np.ndarray:
    """The CRC-32 of each block. The last block may be short."""
    starts = range(0, len(data), BLOCK_BYTES)
    return np.array([deflate.crc32(data[at : at + BLOCK_BYTES]) for at in starts], "<u4")


class CacheFileWriter:
    """Appends sections to a new file. It is whole after `finish`."""

    def __init__(self, file: AtomicFile) -> None:
        self._path, self._stream = file.path, file.stream
        self._stream.write(bytes(_START.size))
        self._begin()

    def write(self, data: Any) -> None:
        """Adds bytes to the present section."""
        view = memoryview(data)
        self._stream.write(view)
        while view:
            used = self._nbytes % BLOCK_BYTES
            if not used:
                self._checksums.append(0)
            part, view = view[: BLOCK_BYTES - used], view[BLOCK_BYTES - used :]
            self._checksums[-1] = deflate.crc32(part, self._checksums[-1])
            self._nbytes += len(part)

    def end_section(self, last_bytes: Any = b"") -> Section:
        self.write(last_bytes)
        table = np.array(self._checksums, "<u4").tobytes()
        self._stream.write(table)
        section = Section(self._offset, self._nbytes, deflate.crc32(table))
        self._begin()
        return section

    def fill_section(self, nbytes: int, fill: Callable[[WriteAt], object]) -> Section:
        """A whole section, which `fill` writes in any order. It begins on a page, for mapping.

        Pieces do not end where blocks do, so the checksums are taken afterwards, by reading it.
        """
        stream = self._stream
        start = -(-self._offset // _PAGE_BYTES) * _PAGE_BYTES

        def write_at(offset: int, data: Any) -> None:
            with open(self._path, "r+b") as own:  # Unlike a mapping, it reports a full disk.
                own.seek(start + offset)
                own.write(data)

        fill(write_at)
        self._offset, self._nbytes = stream.seek(start), nbytes
        piece = np.empty(min(nbytes, _PIECE_BYTES), np.uint8).data
        for at in range(0, nbytes, _PIECE_BYTES):
            count = stream.readinto(piece[: nbytes - at])
            self._checksums.extend(block_checksums(piece[:count]).tolist())
        stream.seek(start + nbytes)
        return self.end_section()

    def finish(self, signature: bytes, version: int, header: dict[str, Any]) -> bytes:
        """Returns the file's `start`."""
        start = _START.pack(signature, version, *self.end_section(json.dumps(header).encode()))
        self._stream.seek(0)
        self._stream.write(start)
        return start

    def _begin(self) -> None:
        self._offset, self._nbytes, self._checksums = self._stream.tell(), 0, array.array("L")


class CacheFile(OpenFile, abc.ABC):
    """An open cache file. It stays as it is when another process replaces it."""

    signature: ClassVar[bytes]

    @abc.abstractmethod
    def damaged(self) -> DamagedCacheFile:
        """The error for a checksum that fails, with the remedy for this use of a cache file."""

    def start(self) -> bytes:
        """Its first bytes, which tell it from a file with any other content."""
        return bytes(self.read(0, min(self.size, _START.size)))

    def header(self, version: int) -> dict[str, Any]:
        """Raises `Outdated` unless the file has this version."""
        start = self.start()
        if len(start) < _START.size or not start.startswith(self.signature):
            raise self.damaged()
        _, found, *section = _START.unpack(start)
        if found != version:
            raise Outdated(f"it has version {found}, and this jaxtraj's is {version}")
        header = self.load(Section(*section))
        if not header.size:
            raise self.damaged()  # Zeros describe an empty section, with its right checksum.
        return json.loads(header.tobytes())

    def load(self, section: Section) -> np.ndarray:
        """The section's bytes, checked."""
        checksums, data = self.checksums(section), np.empty(section.nbytes, np.uint8)

        def read_piece(start: int) -> None:
            self.read_blocks(section, checksums, start, bytes_of(data[start:][:_PIECE_BYTES]))

        for_each(read_piece, range(0, section.nbytes, _PIECE_BYTES))
        return data

    def verify(self, section: Section) -> None:
        """Checks all of a section, in little memory."""
        checksums = self.checksums(section)
        piece = np.empty(min(section.nbytes, _PIECE_BYTES), np.uint8).data
        for start in range(0, section.nbytes, _PIECE_BYTES):
            self.read_blocks(section, checksums, start, piece[: section.nbytes - start])

    def read_blocks(
        self, section: Section, checksums: np.ndarray, start: int, into: memoryview
    ) -> None:
        """Fills the buffer with whole blocks of a section, and checks them."""
        self.read_into(into, section.offset + start)
        found = block_checksums(into)
        if not np.array_equal(found, checksums[start // BLOCK_BYTES :][: len(found)]):
            raise self.damaged()

    def checksums(self, section: Section) -> np.ndarray:
        stop, count = section.offset + section.nbytes, -(-section.nbytes // BLOCK_BYTES)
        if stop + 4 * count > self.size:
            raise self.damaged()
        table = self.read(stop, 4 * count)
        if deflate.crc32(table) != section.checksum:
            raise self.damaged()
        return np.frombuffer(table, "<u4")


class SectionRows:
    """Gathers rows from a section that stays on disk.

    A checksum for every batch would cost more than the gather. So a block is checked once, when it
    is first used, and is then trusted for as long as the file keeps its size and times. These are
    asked after each gather. If they have moved, nothing is known, and the gather is made again.

    Args:
        is_verified: Whether the whole section is known to be right, as the file was opened.
    """

    def __init__(self, file: CacheFile, section: Section, is_verified: bool = False) -> None:
        self.file, self.section = file, section
        self._checksums = file.checksums(section)
        # The stamp, and which blocks were right while the file had it; `None` for all.
        self._known = file.stamp, None if is_verified else self._no_blocks()

    def gather(self, offsets: np.ndarray, out: np.ndarray, targets: np.ndarray | None) -> None:
        """As `OpenFile.gather`, with offsets in the section."""
        while True:
            stamp, is_checked = self._known
            if is_checked is not None:
                self._check_rows(offsets, out[0:1].nbytes, is_checked)
            self.file.gather(offsets + self.section.offset, out, targets)
            now = self.file.current_stamp()
            if now == stamp:
                return
            self._known = now, self._no_blocks()

    def mapped(self) -> np.ndarray:
        """All its bytes, checked. Touching them kills the process if the file is truncated."""
        (stamp, is_checked), now = self._known, self.file.current_stamp()
        if now != stamp or is_checked is not None:
            self.file.verify(self.section)
            self._known = now, None
        return self.file.mapped()[self.section.offset :][: self.section.nbytes]

    def _no_blocks(self) -> np.ndarray:
        return np.zeros(len(self._checksums), bool)

    def _check_rows(self, offsets: np.ndarray, row_bytes: int, is_checked: np.ndarray) -> None:
        # A byte in each block that a row touches.
        steps = [*range(0, row_bytes - 1, BLOCK_BYTES), row_bytes - 1]
        blocks = np.concatenate([offsets + step for step in steps]) // BLOCK_BYTES
        for block in np.unique(blocks[~is_checked[blocks]]).tolist():
            start = block * BLOCK_BYTES
            data = np.empty(min(BLOCK_BYTES, self.section.nbytes - start), np.uint8).data
            self.file.read_blocks(self.section, self._checksums, start, data)
            is_checked[block] = True
