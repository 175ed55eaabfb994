"""One version of one file: byte ranges of it, or a stream for a library."""

import array
import contextlib
import io
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import deflate
import numpy as np

from jaxtraj._base.errors import FormatError
from jaxtraj._io.faults import FileChanged, StorageError, retrying
from jaxtraj._io.held import read_held

READ_ONLY = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_CHECKSUM_BLOCK_BYTES = 2 << 20
_MAX_READ_BYTES = 1 << 30  # macOS refuses a read of 2 GiB or more.

_Result = TypeVar("_Result")


class File:
    """A file as it was when the dataset was loaded. Get one from `Location.file`.

    Every way of reading it gives bytes of that version, or raises: `StorageError` if the storage
    fails or the file has changed, `FormatError` for bytes that lie beyond its end.

    It holds no descriptor between reads, so any number of files can be shared by threads and
    by forked or spawned workers. It is never mapped: touching a mapped file that someone has
    truncated kills the process.

    Attributes:
        version: Its size and modification time.
        status_time: The `ctime`. Unlike the modification time it cannot be set back, but `chmod`
            or a new link moves it too, so a change only says that the content may differ.
        growing: Set for a file that a live writer appends to, leaving old data as it is.
        reads: While a journal records: the start and stop of each range that was read.
        is_opaque: Whether a library has read it by its path, so that `reads` are not all.
    """

    __slots__ = (
        *("_checksum", "_inode", "growing", "is_opaque"),
        *("path", "reads", "size", "status_time", "version"),
    )

    def __init__(self, path: str | os.PathLike[str], status: os.stat_result | None = None) -> None:
        self.path = os.fspath(path) if status else os.path.abspath(path)
        status = status or retrying(self.path, lambda: os.stat(self.path))
        self.size = status.st_size
        self.version: tuple[int, ...] = (self.size, status.st_mtime_ns)
        self.status_time = status.st_ctime_ns
        self.growing = self.is_opaque = False
        self.reads: array.array[int] | None = None
        self._inode = status.st_ino
        self._checksum: int | None = None

    @property
    def is_remote(self) -> bool:
        """Whether each read may cost a request, so that few and large ones are best."""
        return False

    def read(self, offset: int, count: int) -> bytearray:
        if offset < 0 or count < 0 or offset + count > self.size:
            raise FormatError(
                f"bytes {offset} to {offset + count} lie outside the {self.size} bytes of "
                f"{self.path}. The file is damaged or cut off; fetch it again."
            )
        data = bytearray(count)
        with self.open() as handle:
            handle.read_into(memoryview(data), offset)
        return data

    def head(self, count: int = 1024) -> bytes:
        """The first bytes; fewer if the file is shorter."""
        return bytes(self.read(0, min(count, self.size)))

    def read_ranges(self, buffers: Iterable[memoryview], offsets: Iterable[int]) -> None:
        """Fills each byte buffer from its offset. Prefer this where all ranges are known."""
        with self.open() as handle:
            for buffer, offset in zip(buffers, offsets):
                handle.read_into(buffer, offset)

    def open(self) -> "Handle":
        """For a `with` block in which each read tells where the next one lies."""
        return Handle(self)

    def open_sequential(self) -> "Handle":
        """`open`, for a pass that goes forwards and comes back for some of what it stepped over.

        Of a remote file, the handle reads ahead and keeps it all until `drop_before`.
        """
        return self.open()

    @contextlib.contextmanager
    def stream(self) -> Iterator["FileObject"]:
        """An unbuffered file object for a library.

        Libraries turn a failed read into an error of their own, or into an early end of the file.
        So a fault inside the block is raised at its end, in place of whatever came of it.
        """
        with self._open_for_library() as handle, FileObject(handle, self.size) as stream:
            try:
                yield stream
            finally:
                if stream.fault is not None:
                    raise stream.fault

    def by_path(self, work: Callable[[str], _Result]) -> _Result:
        """The result of `work(path)`, for a library that has to open the file itself.

        `work` must raise the storage's faults as an `OSError` with an errno; it is then run again.
        """
        self.is_opaque = True
        try:
            return retrying(self.path, lambda: work(self.path))
        finally:
            self.check()

    def check(self) -> None:
        """Raises unless the file is still there, in this version."""
        self._require_same(self._patiently(lambda: os.stat(self.path)))

    def checksum(self) -> int:
        """The CRC-32 of all of it. The file is read once."""
        if self._checksum is None:
            self._checksum = self.checksum_of([(0, self.size)])
        return self._checksum

    def checksum_of(self, spans: Iterable[tuple[int, int]]) -> int:
        """The CRC-32 of what the file has between these starts and stops."""
        with self.open() as handle:
            return crc32_of(handle.read_into, ((a, min(b, self.size)) for a, b in spans))

    def mark_unsaved(self) -> None:
        """For a file that this process has open for writing: no cache of it is ever current."""
        self.version += (time.time_ns(),)

    def _open_for_library(self) -> "Handle":
        return self.open()

    def _patiently(self, work: Callable[[], _Result]) -> _Result:
        try:
            return retrying(self.path, work)
        except StorageError as error:
            folder = os.path.dirname(self.path)  # A mount that is away takes it along.
            if isinstance(error.__cause__, FileNotFoundError) and os.path.isdir(folder):
                raise self._changed("was removed") from error
            raise

    def _require_same(self, status: os.stat_result) -> None:
        if status.st_size < self.size:
            raise self._changed(f"was truncated from {self.size} to {status.st_size} bytes")
        # FUSE mounts renumber inodes and `chmod` moves the ctime, but another file differs in both.
        if status.st_ino != self._inode and status.st_ctime_ns != self.status_time:
            raise self._changed("was replaced")
        if not self.growing and (status.st_size, status.st_mtime_ns) != self.version[:2]:
            raise self._changed("was changed")
        self._inode, self.status_time = status.st_ino, status.st_ctime_ns

    def _changed(self, how: str) -> FileChanged:
        error = FileChanged(f"{self.path} {how} after it was loaded. Load the dataset again.")
        error.filename = self.path
        return error


class Handle:
    """An open file, for one thread. Leaving its `with` block vouches for what was read."""

    __slots__ = ("_descriptor", "_file")

    def __init__(self, file: File) -> None:
        self._file = file
        self._descriptor: int | None = None

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self._descriptor is None:
            return
        try:
            status = os.fstat(self._descriptor)
        except OSError:
            return self._file.check()
        finally:
            self._close()
        self._file._require_same(status)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fills a byte buffer from the file, without the GIL."""
        if (reads := self._file.reads) is not None:
            reads.extend((offset, offset + len(buffer)))
        if read_held(self._file, buffer, offset):
            return
        while buffer:
            try:
                count = self._read_some(buffer, offset)
            except OSError:
                count = self._read_again(buffer, offset)
            if count == len(buffer):
                return
            if not count:
                raise FormatError(
                    f"the file ends before byte {offset + len(buffer)}, where its data should be. "
                    "It is damaged or cut off; fetch it again."
                )
            buffer, offset = buffer[count:], offset + count

    def read(self, offset: int, count: int) -> memoryview:
        data = np.empty(count, np.uint8).data
        self.read_into(data, offset)
        return data

    def prefetch(self, ranges: Sequence[tuple[int, int]]) -> list[memoryview]:
        """If the file is remote, fetches what lies between these starts and stops, all at once.

        Until the next call, reads inside them cost no request. Returns what was fetched.
        """
        return []

    def drop_before(self, offset: int) -> None:
        """Frees what was read ahead, up to an offset."""

    def _read_some(self, buffer: memoryview, offset: int) -> int:
        if self._descriptor is None:
            self._descriptor = os.open(self._file.path, READ_ONLY)
        return read_at(self._descriptor, buffer, offset)

    def _read_again(self, buffer: memoryview, offset: int) -> int:
        def reopened() -> int:
            self._close()  # A descriptor does not outlive its mount.
            return self._read_some(buffer, offset)

        return self._file._patiently(reopened)

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with contextlib.suppress(OSError):  # Nothing was written, so nothing is lost.
                os.close(descriptor)


class FileObject(io.RawIOBase):
    """A `Handle` as libraries take it."""

    def __init__(self, handle: Handle, size: int) -> None:
        self.handle, self._size, self._position = handle, size, 0
        self.fault: StorageError | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        try:
            self.handle.read_into(target, self._position)
        except StorageError as error:
            self.fault = error
            raise
        self._position += len(target)
        return len(target)


def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    """One read, which may be short. Without `preadv`, threads cannot share the descriptor."""
    if len(buffer) > _MAX_READ_BYTES:
        buffer = buffer[:_MAX_READ_BYTES]
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, [buffer], offset)
    with open(descriptor, "rb", buffering=0, closefd=False) as stream:
        stream.seek(offset)
        return stream.readinto(buffer)


def crc32_of(read_into: Callable[[memoryview, int], None], spans: Iterable[tuple[int, int]]) -> int:
    checksum = 0
    for start, stop in spans:
        block = memoryview(bytearray(max(0, min(_CHECKSUM_BLOCK_BYTES, stop - start))))
        for offset in range(start, stop, _CHECKSUM_BLOCK_BYTES):
            read_into(part := block[: stop - offset], offset)
            checksum = deflate.crc32(part, checksum)
    return checksum


def bytes_of(values: Any) -> memoryview:
    """The bytes of a C-contiguous array."""
    return memoryview(values.reshape(-1).view("u1"))
