"""A dataset's file, read by offset and checked for change on every use."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from jaxtraj._base.errors import FormatError

_READ_ONLY = os.O_RDONLY | getattr(os, "O_BINARY", 0)


class File:
    """A file as it was when the dataset was loaded.

    It holds no descriptor between reads, so any number of files can be shared by threads and
    by forked or spawned workers. It is never mapped: touching a mapped file that someone has
    truncated kills the process.
    """

    __slots__ = ("_inode", "_modified", "growing", "path", "size", "stamp")

    def __init__(self, path: str | os.PathLike[str], *, growing: bool = False) -> None:
        """`growing` marks a file that a live writer appends to, leaving old data as it is."""
        self.path = os.path.abspath(path)
        status = os.stat(self.path)
        self.size = status.st_size
        self.growing = growing
        self._inode = status.st_ino
        self._modified = status.st_mtime_ns
        # For caches. Unlike the modification time, the change time cannot be set back.
        self.stamp: tuple[int, ...] = (self.size, self._modified, status.st_ctime_ns)

    @contextlib.contextmanager
    def open(self) -> Iterator[int]:
        """A descriptor of this thread's own. Leaving the block vouches for what was read."""
        try:
            descriptor = os.open(self.path, _READ_ONLY)
        except FileNotFoundError as error:
            raise self._changed("was removed") from error
        try:
            yield descriptor
        finally:
            status = os.fstat(descriptor)
            os.close(descriptor)
            self._compare(status)

    def check(self) -> None:
        """Vouches for what another library has just read from this file."""
        try:
            self._compare(os.stat(self.path))
        except FileNotFoundError as error:
            raise self._changed("was removed") from error

    def read(self, offset: int, count: int) -> bytearray:
        if offset < 0 or count < 0 or offset + count > self.size:
            raise FormatError(
                f"bytes {offset} to {offset + count} lie outside the {self.size} bytes of "
                f"{self.path}. The file is damaged or cut off; fetch it again."
            )
        data = bytearray(count)
        with self.open() as descriptor:
            read_into(descriptor, memoryview(data), offset)
        return data

    def _compare(self, status: os.stat_result) -> None:
        if status.st_size < self.size:
            raise self._changed(f"was truncated from {self.size} to {status.st_size} bytes")
        if status.st_ino != self._inode:
            raise self._changed("was replaced")
        if not self.growing and (status.st_size, status.st_mtime_ns) != (self.size, self._modified):
            raise self._changed("was changed")

    def _changed(self, how: str) -> FormatError:
        return FormatError(f"{self.path} {how} after it was loaded. Load the dataset again.")


def read_into(descriptor: int, buffer: memoryview, offset: int) -> None:
    """Fills a byte buffer from the file, without the GIL."""
    while buffer:
        count = _read_some(descriptor, buffer, offset)
        if count == len(buffer):
            return
        if not count:
            raise FormatError(
                f"the file ends before byte {offset + len(buffer)}, where its data should be. "
                "It is damaged or cut off; fetch it again."
            )
        buffer, offset = buffer[count:], offset + count


def _read_some(descriptor: int, buffer: memoryview, offset: int) -> int:
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, [buffer], offset)
    with open(descriptor, "rb", buffering=0, closefd=False) as stream:
        stream.seek(offset)
        return stream.readinto(buffer)


def bytes_of(array: Any) -> memoryview:
    """The bytes of a C-contiguous array."""
    return memoryview(array.reshape(-1).view("u1"))
