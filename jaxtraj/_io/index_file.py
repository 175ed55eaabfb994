"""The bytes of an index file: checksummed sections, and a header that says what they are.

    signature, 16 bytes
    version, and the `Section` of the header, as four little-endian uint64
    sections, each followed by a uint32 CRC-32 for every 64 KiB of it

A section is known by its offset, its size and the CRC of its CRCs, so every byte is vouched for
by the file's start. The blocks let a section of 200 GB be checked piece by piece, as it is used.
"""

import array
import contextlib
import os
import struct
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

import deflate
import numpy as np

from jaxtraj._base.errors import CacheError, JaxtrajError
from jaxtraj._base.threads import for_each
from jaxtraj._io.atomic import replacing_file
from jaxtraj._io.disk import mode_like
from jaxtraj._io.evidence import Outdated
from jaxtraj._io.faults import retrying
from jaxtraj._io.files import bytes_of
from jaxtraj._io.locations import Location
from jaxtraj._io.own_files import OpenFile

# Raise this whenever the layout, a `Storable`'s arguments or the values of a load change.
INDEX_VERSION = 2

_SIGNATURE = b"\x89jaxtraj index\r\n"
_START = struct.Struct("<16s4Q")
_BLOCK_BYTES = 1 << 16
_PIECE_BYTES = 64 * _BLOCK_BYTES


class Section(NamedTuple):
    offset: int
    nbytes: int
    checksum: int


class DamagedIndex(CacheError):
    """The index fails a checksum. At `load` it is rebuilt; in a batch this is raised."""


class IndexWriter:
    """Appends sections. Get one from `new_index`."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._begin()

    def write(self, data: Any) -> None:
        """Adds bytes to the present section."""
        self._stream.write(view := memoryview(data))
        while view:
            if not (used := self._nbytes % _BLOCK_BYTES):
                self._checksums.append(0)
            part, view = view[: _BLOCK_BYTES - used], view[_BLOCK_BYTES - used :]
            self._checksums[-1] = deflate.crc32(part, self._checksums[-1])
            self._nbytes += len(part)

    def end_section(self, last_bytes: Any = b"") -> Section:
        self.write(last_bytes)
        self._stream.write(table := np.array(self._checksums, "<u4").tobytes())
        section = Section(self._offset, self._nbytes, deflate.crc32(table))
        self._begin()
        return section

    def finish(self, header: bytes) -> bytes:
        """Returns the file's start, which tells it from every other index."""
        section = self.end_section(header)
        start = _START.pack(_SIGNATURE, INDEX_VERSION, *section)
        self._stream.seek(0)
        self._stream.write(start)
        return start

    def _begin(self) -> None:
        self._offset, self._nbytes, self._checksums = self._stream.tell(), 0, array.array("L")


@contextlib.contextmanager
def new_index(path: str, sources: Iterable[str]) -> Iterator[IndexWriter]:
    """The file appears, or replaces the old index, when the block ends well.

    It holds values of the files `sources`, so it is no more readable than they are.
    """
    try:
        with replacing_file(os.path.realpath(path), mode_like(sources, path)) as file:
            stream = file.stream
            stream.write(bytes(_START.size))
            yield IndexWriter(stream)
            open_index(path)  # Building took time, and something else may be there now.
    except JaxtrajError:  # About the dataset, not the index.
        raise
    except OSError as error:
        raise CacheError(
            f"Cannot write the index {path}: {error.strerror}. Give `index` another path."
        ) from error


def open_index(path: str) -> "IndexFile | None":
    """The index at this path, if there is one. Anything else there is an error."""
    if (kind := Location(path).kind()) == "absent":
        with contextlib.suppress(OSError):  # Now, since it may lie in the dataset's own folder.
            os.makedirs(os.path.dirname(path), exist_ok=True)
        return None
    file = retrying(path, lambda: IndexFile(path)) if kind == "file" else None
    if file is None or file.read(0, min(file.size, len(_SIGNATURE))) != _SIGNATURE:
        raise CacheError(
            f"{path} is not an index of jaxtraj's, so it is left as it is. Give `index` another "
            "path, or remove what is there."
        )
    return file


class IndexFile(OpenFile):
    """An open index. It stays as it is when another process replaces the file."""

    def header(self) -> np.ndarray:
        if self.size < _START.size:
            raise self.damaged()
        _, version, *section = _START.unpack(self.read(0, _START.size))
        if version != INDEX_VERSION:
            raise Outdated(f"it has version {version}, and this jaxtraj's is {INDEX_VERSION}")
        if not (header := self.load(Section(*section))).size:
            raise self.damaged()  # Zeros describe an empty section, with its right checksum.
        return header

    def load(self, section: Section) -> np.ndarray:
        """The section's bytes, checked."""
        checksums, data = self.checksums(section), np.empty(section.nbytes, np.uint8)

        def read_piece(start: int) -> None:
            piece = bytes_of(data[start : start + _PIECE_BYTES])
            self.read_into(piece, section.offset + start)
            found = [
                deflate.crc32(piece[at : at + _BLOCK_BYTES])
                for at in range(0, len(piece), _BLOCK_BYTES)
            ]
            if found != checksums[start // _BLOCK_BYTES :][: len(found)].tolist():
                raise self.damaged()

        for_each(read_piece, range(0, section.nbytes, _PIECE_BYTES))
        return data

    def checksums(self, section: Section) -> np.ndarray:
        stop, count = section.offset + section.nbytes, -(-section.nbytes // _BLOCK_BYTES)
        if stop + 4 * count > self.size:
            raise self.damaged()
        if deflate.crc32(table := self.read(stop, 4 * count)) != section.checksum:
            raise self.damaged()
        return np.frombuffer(table, "<u4")

    def damaged(self) -> DamagedIndex:
        return DamagedIndex(
            f"The index {self.path} is damaged, or was overwritten while in use. Remove it, and "
            "load the dataset again to rebuild it."
        )


class SectionRows:
    """Gathers rows from a section that stays on disk. Each block is checked when first used."""

    def __init__(self, file: IndexFile, section: Section) -> None:
        self.file, self.section = file, section
        self._checksums = file.checksums(section)
        self._checked = file.stamp, np.zeros(len(self._checksums), bool)

    def gather(self, offsets: np.ndarray, out: np.ndarray, targets: np.ndarray | None) -> None:
        # Small rows are under a block long, so their two ends tell all the blocks.
        blocks = np.concatenate([offsets, offsets + (out[0:1].nbytes - 1)]) // _BLOCK_BYTES
        while True:
            stamp, is_checked = self._checked
            for block in np.unique(blocks[~is_checked[blocks]]).tolist():
                start = block * _BLOCK_BYTES
                count = min(_BLOCK_BYTES, self.section.nbytes - start)
                data = self.file.read(self.section.offset + start, count)
                if deflate.crc32(data) != self._checksums[block]:
                    raise self.file.damaged()
                is_checked[block] = True
            self.file.gather(offsets + self.section.offset, out, targets)
            if (now := self.file.current_stamp()) == stamp:
                return
            self._checked = now, np.zeros_like(is_checked)  # Touched, so nothing is known.
