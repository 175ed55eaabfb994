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
import contextlib
import ctypes
import json
import mmap
import os
import struct
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import deflate
import numpy as np

from jaxtraj._base.errors import CacheError
from jaxtraj._base.segments import adjacent_runs
from jaxtraj._base.threads import for_each
from jaxtraj._io.atomic import AtomicFile
from jaxtraj._io.faults import Outdated, retrying
from jaxtraj._io.files import READ_ONLY, bytes_of, read_at

_MAX_VECTORS = 1024  # Linux's IOV_MAX.
BLOCK_BYTES = 64 << 10
_PIECE_BYTES = 64 * BLOCK_BYTES
_PAGE_BYTES = 4096
_START = struct.Struct("<16s4Q")

# Writes bytes at an offset in a section. Several threads may call it at once.
WriteAt = Callable[[int, Any], None]


class OpenFile:
    """A file of ours, held open so that it outlives its name. Safe to read from several threads.

    Someone may still overwrite it in place, as `cp` does. Touching a mapping of it would then
    kill the process, and a system call for each row is slow. So on Linux the kernel copies the
    rows out of the mapping, a thousand to a call, and reports a missing page as an error. Rows
    that are not in RAM are read instead, since a mapping would fetch them page by page, or with
    ten times as much around them.

    Attributes:
        stamp: The size and times that it had when it was opened.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        self._descriptor = os.open(path, READ_ONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.stamp = self.current_stamp()
        self.size = self.stamp[0]
        self._mapping: np.ndarray | None = None
        self._is_cold = False
        # Without `preadv`, a read moves the position that all threads share.
        self._position: Any = (
            contextlib.nullcontext() if hasattr(os, "preadv") else threading.Lock()
        )

    def current_stamp(self) -> list[int]:
        status = retrying(self.path, lambda: os.fstat(self._descriptor))
        return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]

    def read_into(self, buffer: memoryview, offset: int) -> None:
        def read_some() -> int:
            with self._position:
                return read_at(self._descriptor, buffer, offset)

        while buffer:
            if not (count := retrying(self.path, read_some)):
                raise CacheError(f"{self.path} was truncated while in use. Load the dataset again.")
            buffer, offset = buffer[count:], offset + count

    def read(self, offset: int, count: int) -> bytearray:
        self.read_into(memoryview(data := bytearray(count)), offset)
        return data

    def gather(self, offsets: np.ndarray, out: np.ndarray, targets: np.ndarray | None) -> None:
        """Fills `out[targets]`, or all of `out`, with the rows at these byte offsets."""
        row_bytes = out[0].size * out.itemsize
        into = (np.arange(len(out)) if targets is None else targets) * row_bytes
        begins, ends = adjacent_runs(row_bytes, offsets, into)
        sources, into, sizes = offsets[begins], into[begins], (ends - begins) * row_bytes
        disk_reads = _disk_reads()
        if self._is_cold or not self._copy_from_mapping(sources, out.ctypes.data + into, sizes):
            buffer, runs = bytes_of(out), np.stack([sources, into, sizes], axis=1).tolist()
            if self._is_cold:
                for source, _, size in runs:  # So that the disk works on all of them at once.
                    os.posix_fadvise(self._descriptor, source, size, os.POSIX_FADV_WILLNEED)
            for source, at, size in runs:
                self.read_into(buffer[at : at + size], source)
        self._is_cold = _disk_reads() != disk_reads

    def mapped(self) -> np.ndarray:
        """All its bytes. Touching them kills the process if the file has been truncated."""
        if self._mapping is None:
            try:
                mapping = mmap.mmap(self._descriptor, self.size, access=mmap.ACCESS_READ)
            except ValueError as error:
                raise CacheError(
                    f"{self.path} was truncated while in use. Load the dataset again."
                ) from error
            if sys.platform == "linux":  # No reading ahead: the next row is somewhere else.
                mapping.madvise(mmap.MADV_RANDOM)
                os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_RANDOM)
            self._mapping = np.frombuffer(mapping, np.uint8)
        return self._mapping

    def _copy_from_mapping(self, offsets: np.ndarray, into: np.ndarray, sizes: np.ndarray) -> bool:
        """False where the system does not allow it, or if a page is missing."""
        if _kernel_copy is None:
            return False
        try:
            base = self.mapped().ctypes.data
        except OSError:  # No room in the address space, or a file system that cannot map.
            return False
        sources = np.stack([base + offsets, sizes], axis=1).astype(np.uintp)
        # The kernel pins each target range separately, so neighbours are given as one.
        for first in range(0, len(sizes), _MAX_VECTORS):
            part = slice(first, first + _MAX_VECTORS)
            nbytes, at = int(sizes[part].sum()), into[part]
            is_one = np.array_equal(at[1:], (at + sizes[part])[:-1])
            ranges = [[at[0], nbytes]] if is_one else np.stack([at, sizes[part]], axis=1)
            targets = np.asarray(ranges, np.uintp)
            vectors = sources[part].ctypes.data, len(at), targets.ctypes.data, len(targets)
            if _kernel_copy(os.getpid(), *vectors, 0) != nbytes:
                return False
        return True


def _find_kernel_copy() -> Callable[..., int] | None:
    """`process_vm_writev`, which copies between ranges of addresses, here within one process."""
    function = (
        getattr(ctypes.CDLL(None), "process_vm_writev", None) if sys.platform == "linux" else None
    )
    if function is not None:
        vectors = [ctypes.c_void_p, ctypes.c_ulong]
        function.argtypes = [ctypes.c_int, *vectors, *vectors, ctypes.c_ulong]
        function.restype = ctypes.c_ssize_t
    return function


_kernel_copy = _find_kernel_copy()


def _disk_reads() -> int:
    """A count that rises whenever this thread has to wait for the disk."""
    if sys.platform != "linux":
        return 0
    import resource

    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_inblock + usage.ru_majflt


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
        # Of the present section.
        self._offset, self._nbytes = _START.size, 0
        self._checksums: array.array[int] = array.array("L")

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
        self._offset, self._nbytes, self._checksums = self._stream.tell(), 0, array.array("L")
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
