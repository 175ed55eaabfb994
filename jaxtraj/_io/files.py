"""One version of one file: byte ranges of it, or a stream for a library."""

import array
import contextlib
import io
import mmap
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import deflate
import numpy as np

from jaxtraj._base.errors import FormatError
from jaxtraj._base.threads import give_up_at_exit
from jaxtraj._io.faults import FileChanged, StorageError, retrying

READ_ONLY = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_CHECKSUM_BLOCK_BYTES = 2 << 20
_OWN_PAGES_BYTES = 1 << 16
_MAX_READ_BYTES = 1 << 30  # macOS refuses a read of 2 GiB or more.

_Result = TypeVar("_Result")
# Fills a byte buffer from an offset, or raises.
ReadInto = Callable[[memoryview, int], None]


class ReadLog:
    """Which bytes of its files a load reads, between `start` and `stop`. An index checks those.

    Attributes:
        ranges: Of each file, the start and stop of each read, end to end.
        opaque: The files that a library has read by their path, so that `ranges` are not all.
        elsewhere: The files that workers have read, of which nothing is known.
        fetches: Of each streamed file, the same of each request, and the CRC-32 of all that came.
    """

    def __init__(self) -> None:
        self.stop()

    def start(self) -> None:
        self._lock: Any = threading.Lock()
        self.is_recording = True

    def stop(self) -> None:
        """Forgets all."""
        self.is_recording, self._lock = False, None
        self.ranges: dict[File, array.array[int]] = {}
        self.opaque: set[File] = set()
        self.elsewhere: set[File] = set()
        self.fetches: dict[File, tuple[list[int], int]] = {}

    def note_read(self, file: "File", start: int, stop: int) -> None:
        if self.is_recording:
            if file not in self.ranges:
                self.ranges.setdefault(file, array.array("q"))
            self.ranges[file].extend((start, stop))

    def note_opaque(self, file: "File") -> None:
        if self.is_recording:
            self.opaque.add(file)

    def note_elsewhere(self, file: "File") -> None:
        if self.is_recording:
            self.elsewhere.add(file)

    def note_fetch(self, file: "File", start: int, data: memoryview) -> None:
        if self.is_recording:
            with self._lock:
                edges, checksum = self.fetches.get(file, ([], 0))
                edges += start, start + len(data)
                self.fetches[file] = edges, deflate.crc32(data, checksum)

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadLog, ()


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
        log: Where its reads are noted, if it belongs to a load that may make an index.
    """

    __slots__ = ("_checksum", "_inode", "growing", "log", "path", "size", "status_time", "version")

    def __init__(
        self,
        path: str | os.PathLike[str],
        status: os.stat_result | None = None,
        log: ReadLog | None = None,
    ) -> None:
        self.path = os.fspath(path) if status else os.path.abspath(path)
        status = status or retrying(self.path, lambda: os.stat(self.path))
        self.size = status.st_size
        self.version: tuple[int, ...] = (self.size, status.st_mtime_ns)
        self.status_time = status.st_ctime_ns
        self.growing = False
        self.log = log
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
        give_up_at_exit()  # HDF5 frees its memory then, which crashes a thread that is inside it.
        if self.log:
            self.log.note_opaque(self)
        try:
            return retrying(self.path, lambda: work(self.path))
        finally:
            self.check()

    def check(self) -> None:
        """Raises unless the file is still there, in this version."""
        self._require_same(self._patiently(lambda: os.stat(self.path)))

    def checksum_of(self, spans: list[list[int]]) -> int:
        """The CRC-32 of what the file has between these starts and stops. That of all is kept."""
        is_whole = spans == [[0, self.size]]
        if is_whole and self._checksum is not None:
            return self._checksum
        with self.open() as handle:
            checksum = crc32_of(handle.read_into, ((a, min(b, self.size)) for a, b in spans))
        if is_whole:
            self._checksum = checksum
        return checksum

    @property
    def is_unsaved(self) -> bool:
        return len(self.version) > 2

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
        if self._file.log:
            self._file.log.note_read(self._file, offset, offset + len(buffer))
        while buffer:
            try:
                count = self._read_some(buffer, offset)
            except OSError:
                count = self._read_again(buffer, offset)
            if count == len(buffer):
                return
            if not count:
                raise ends_early(offset + len(buffer))
            buffer, offset = buffer[count:], offset + count

    def read(self, offset: int, count: int) -> memoryview:
        data = np.empty(count, np.uint8).data
        self.read_into(data, offset)
        return data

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
    """A `Handle` as libraries take it. `handle` may be swapped for another of the same file."""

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


def ends_early(stop: int, remedy: str = "fetch it again") -> FormatError:
    return FormatError(
        f"the file ends before byte {stop}, where its data should be. It is damaged or cut off; "
        f"{remedy}."
    )


def crc32_of(read_into: ReadInto, spans: Iterable[tuple[int, int]], checksum: int = 0) -> int:
    """Of what lies between these starts and stops, going on from `checksum`."""
    for start, stop in spans:
        block = memoryview(bytearray(max(0, min(_CHECKSUM_BLOCK_BYTES, stop - start))))
        for offset in range(start, stop, _CHECKSUM_BLOCK_BYTES):
            read_into(part := block[: stop - offset], offset)
            checksum = deflate.crc32(part, checksum)
    return checksum


def bytes_of(values: Any) -> memoryview:
    """The bytes of a C-contiguous array."""
    return memoryview(values.reshape(-1).view("u1"))


def new_buffer(nbytes: int) -> memoryview:
    """Pages of its own go back to the system. An allocator would keep them, for each thread."""
    if nbytes < _OWN_PAGES_BYTES or not hasattr(mmap, "MAP_PRIVATE"):
        return memoryview(bytearray(nbytes))
    pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    # Faulting in small pages costs more than the transfer, and would do so under the GIL.
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    np.frombuffer(pages, np.uint8)[:: mmap.PAGESIZE] = 0
    return memoryview(pages)
